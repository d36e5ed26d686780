"""Timing builds on this machine."""
