"""Faults and limits that depend on a node's neighbours or spelling, not on one quantity."""

from npufit import codes
from npufit.profiles.patterns import convolutions, others, products

PATTERNS = convolutions.PATTERNS | products.PATTERNS | others.PATTERNS
for _name, _pattern in PATTERNS.items():
    _advice = f"To avoid it, {_pattern.advice}." if _pattern.advice else "`fix` has a rule for it."
    _text = f"A profile names it as the pattern `{_name}`. {_advice}"
    codes.register(_pattern.code, _pattern.summary, _text)
