"""Faults and limits that depend on a node's neighbours or spelling, not on one quantity."""

from npufit.profiles.patterns import convolutions, others, products

PATTERNS = convolutions.PATTERNS | products.PATTERNS | others.PATTERNS
