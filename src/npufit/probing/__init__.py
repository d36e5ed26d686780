"""Measuring a target: small models, their verdicts, and the limits that explain them."""
