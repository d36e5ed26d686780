"""Holding another run against the original, layer by layer."""
