"""The bundle format, and one small executor an engine."""
