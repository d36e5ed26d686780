"""Patch extraction in any spelling, as a strided view of the image."""
