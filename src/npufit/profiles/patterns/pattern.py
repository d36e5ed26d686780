"""What a pattern is. Its function's name, without the underscore, is its name in a profile."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from npufit import codes


@dataclass(frozen=True)
class Match:
    seen: str
    # Other nodes that the finding names, after the one that it is about.
    others: tuple[ir.Node, ...] = ()


Matcher = Callable[[ir.Node], Match | None]


@dataclass(frozen=True)
class Pattern:
    code: str
    summary: str
    match: Matcher
    advice: str | None = None


PATTERNS: dict[str, Pattern] = {}


def pattern(code: str, summary: str, advice: str | None = None) -> Callable[[Matcher], Matcher]:
    def define(match: Matcher) -> Matcher:
        name = match.__name__.removeprefix("_")
        fix = f"To avoid it, {advice}." if advice else "`fix` and `build` write an equal form."
        effect = "Some compilers then refuse the layer, run it on the CPU or get it wrong"
        text = f"{effect}; `check` says which. {fix} Profiles call this pattern `{name}`."
        codes.register(code, summary, text)
        PATTERNS[name] = Pattern(code, summary, match, advice)
        return match

    return define
