"""Faults and limits that depend on a node's neighbours or spelling, not on one quantity."""

from npufit.profiles.patterns import convolutions, others, products  # noqa: F401  # they fill it
from npufit.profiles.patterns.pattern import PATTERNS as PATTERNS
