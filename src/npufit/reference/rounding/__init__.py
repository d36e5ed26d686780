"""Rounding the original itself, to measure the floor that a verdict is judged against."""
