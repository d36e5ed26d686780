"""A strided copy in NumPy, for a part that only extracts patches."""
