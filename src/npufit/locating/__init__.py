"""Finding the first layer at which another run leaves the original, and why."""
