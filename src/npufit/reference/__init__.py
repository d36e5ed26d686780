"""Samples, the original's answers to them, and what rounding alone does to those."""
