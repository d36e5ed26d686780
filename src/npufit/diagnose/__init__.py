"""Finding the first wrong layer, and its cause."""
