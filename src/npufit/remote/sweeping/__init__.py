"""Many builds: each is a cell, which a worker gets with all its files."""
