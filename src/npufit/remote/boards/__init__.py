"""Commands that run on a board and are given on a PC: `--on`, and the runtime as one file."""
