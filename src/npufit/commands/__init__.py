"""One file for each command: its keywords in, its result out."""
