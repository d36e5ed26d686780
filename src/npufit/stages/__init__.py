"""A file for each command, and a folder for each group of steps that they share."""
