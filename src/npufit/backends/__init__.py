"""One folder a compiler or engine, behind one protocol."""
