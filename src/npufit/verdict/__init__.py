"""Whether a model is the same function as its original, and precise enough for its task."""
