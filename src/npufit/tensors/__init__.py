"""Samples and their comparison, in NumPy alone."""
