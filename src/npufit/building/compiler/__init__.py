"""Asking the real compiler about a model or its parts."""
