"""Reading what rknn-toolkit2 prints."""

import math
import re
from collections import Counter
from dataclasses import dataclass

from npufit.backends.logs import one_line, without_colours

_TABLE_TITLE = "Network Layer Information Table"
_ROW = re.compile(
    r"^D RKNN: \[[^]]*\] +\d+ +(?P<operator>\S+) +\S+ +(?P<device>CPU|NPU|GPU) (?P<shapes>.*?)"
    r" \d+/\d+/(?P<cycles>\d{1,18}) .*?(?P<kilobytes>\d{0,18}) +(?:\w+:)(?P<name>.*?) *$"
)
_SHAPE = re.compile(r"\((\d{1,18}(?:,\d{1,18})*)\)")
_FUSION = re.compile(r"^D +\w+: remove node = \[(.*?)\], add node = \[(.*)\]$", re.MULTILINE)
_REWRITE = re.compile(r"^D +(\w+): remove node = (.*)$", re.MULTILINE)
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")
_ERROR = re.compile(r"^E RKNN: \[[^]]*\] (.*)$", re.MULTILINE)
# Printed in builds that are sound.
_HARMLESS_ERRORS = ("Unkown op target",)
_MATCHED_NODE = re.compile(r"^Op name: (.*)$", re.MULTILINE)
_FAILED_RULE = re.compile(r"You can add disable_rules=\['(\w+)'\]")
_BOUNDARY_LAYERS = ("InputOperator", "OutputOperator")


@dataclass(frozen=True)
class Layer:
    operator: str
    device: str
    name: str
    # Those of its inputs, and then those of its outputs.
    shapes: tuple[tuple[int, ...], ...] = ()
    cycles: int = 0
    kilobytes: int = 0

    @property
    def uncounted_operations(self) -> int:
        """An attention has no cycles. The table lists its queries, its keys and last its result,
        each as [heads, size, 1, rows]."""
        if self.cycles or self.operator != "exSDPAttention" or len(self.shapes) < 3:
            return 0
        queries, keys, *_, result = self.shapes
        return 2 * (math.prod(queries) + math.prod(result)) * keys[-1]


def plain(log: str) -> str:
    """Without colours, and with progress bars on lines of their own."""
    return without_colours(log).replace("\r", "\n")


def layers(log: str) -> list[Layer] | None:
    """The rows of the last layer table, without inputs and outputs. None: there is no table."""
    _, title, table = log.rpartition(_TABLE_TITLE)
    rows = [found for line in table.splitlines() if (found := _ROW.match(line))]
    if not title or not rows:
        return None
    return [_layer(row) for row in rows if row["operator"] not in _BOUNDARY_LAYERS]


def _layer(row: re.Match[str]) -> Layer:
    shapes = tuple(tuple(map(int, shape.split(","))) for shape in _SHAPE.findall(row["shapes"]))
    work = int(row["cycles"]), int(row["kilobytes"] or 0)
    return Layer(row["operator"], row["device"], row["name"], shapes, *work)


def fusions(log: str) -> list[tuple[list[str], list[str]]]:
    """The names that each of the compiler's rewrites removed and added, in order."""
    return [(_names(removed), _names(added)) for removed, added in _FUSION.findall(log)]


def _names(listed: str) -> list[str]:
    return [single or double for single, double in _QUOTED.findall(listed)]


def error_lines(log: str) -> list[str]:
    lines = dict.fromkeys(line.strip() for line in _ERROR.findall(log))
    return [line for line in lines if not line.startswith(_HARMLESS_ERRORS)]


def suspects(log: str, reason: str) -> list[str]:
    """Names that a failure points at: quoted in its reason, or in the rewrite that it broke."""
    _, title, matched = log.rpartition("Show op fuse match nodes")
    return _names(reason) + (_MATCHED_NODE.findall(matched) if title else [])


def failed_rule(log: str) -> str | None:
    """The compiler's own rewrite in which it failed, which it can do without."""
    return next(iter(_FAILED_RULE.findall(log)), None)


def looping_rule(log: str, most_turns: int) -> str | None:
    """Of the compiler's rewrites that undo each other without end, the one that lengthens names."""
    turns = [(len(found[2]), found[1]) for found in _REWRITE.finditer(log)]
    counts = Counter(rule for _, rule in turns)
    return max((turn for turn in turns if counts[turn[1]] > most_turns), default=(0, None))[1]


def last_rule(log: str) -> str | None:
    """The compiler's rewrite after which it printed nothing more."""
    found = _REWRITE.match(log.rstrip().rpartition("\n")[2])
    return found[1] if found else None


def last_words(error: str) -> str:
    """The toolkit's exceptions hold whole tracebacks, whose last entry is the reason."""
    text = plain(error).strip()
    frames = list(re.finditer(r'^  File ".*$(\n    .*$)*', text, re.MULTILINE))
    return one_line(text[frames[-1].end() if frames else 0 :])
