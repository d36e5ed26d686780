"""Where the user, or a TensorFlow graph itself, wants nodes to run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import onnx_ir as ir

from npufit.arguments import Node, Place
from npufit.errors import NpufitError, choices
from npufit.graph.lineage import origins
from npufit.graph.queries import inner_nodes
from npufit.graph.section import live_nodes

CPU, CUDA, NPU, COPY = "cpu", "cuda", "npu", "copy"
# The CPU, in this engine whichever the user chose.
ONNXRUNTIME = "onnxruntime"
# With more of its operations moved to the CPU, it is no model for the NPU.
MOST_MOVED = 0.5


@dataclass(frozen=True)
class Constraint:
    device: str
    # Completes "it is wished on DEVICE by ...".
    source: str


@dataclass(frozen=True)
class Constraints:
    """Nodes go by their names in the user's model."""

    # The target's own device, on which all other nodes are meant to run.
    default_device: str
    devices: Mapping[str, Constraint] = field(default_factory=dict)
    groups: Sequence[Sequence[str]] = ()
    # Why a device cannot be used at all.
    absent: Mapping[str, str] = field(default_factory=dict)
    # Inputs and outputs that belong with the nodes that use them, as a decoder's cache does.
    # Their copies are no reason to move those nodes.
    resident: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.devices or self.groups)

    @property
    def elsewhere(self) -> frozenset[str]:
        return frozenset(
            name for name, wish in self.devices.items() if wish.device != self.default_device
        )


class ConstraintReader:
    def __init__(self, graph: ir.Graph, target: str, default_device: str) -> None:
        # The nodes inside an If or a Loop outlive it, where it is folded or unrolled.
        nodes = [inner for node in live_nodes(graph) for inner in (node, *inner_nodes(node))]
        self._nodes = [Node(origins(node)[0], node.op_type) for node in nodes]
        self._inner = {origins(node)[0]: origins(*inner_nodes(node)) for node in nodes}
        self._default_device = default_device
        self._names = {CPU: CPU, CUDA: CUDA, "gpu": CUDA, target.lower(): default_device}
        self._names |= {NPU: NPU} if default_device == NPU else {}

    def devices(self, place: Place | None, pins: Mapping[str, str]) -> dict[str, Constraint]:
        own = self._own_devices(place, pins)
        return {inner: wish for name, wish in own.items() for inner in self._inner[name]} | own

    def _own_devices(self, place: Place | None, pins: Mapping[str, str]) -> dict[str, Constraint]:
        """A rule outranks a pin. Among rules, the more particular one wins."""
        constraints = {}
        for node in self._nodes:
            if (pin := pins.get(node.name, "").upper()) and ("CPU" in pin or "PU:" in pin):
                accelerator = CUDA if self._default_device == CPU else self._default_device
                constraints[node.name] = Constraint(
                    CPU if "CPU" in pin else accelerator, "the graph's pin"
                )
        if callable(place):
            chosen = ((node.name, place(node)) for node in self._nodes)
            return constraints | {
                n: Constraint(self._device(d), "the function") for n, d in chosen if d is not None
            }
        rules = _rules(place)
        for pattern, device in sorted(rules, key=lambda rule: self._rank(rule[0])):
            if self._device(dict(rules)[pattern]) != self._device(device):
                raise NpufitError(f"--place puts {pattern} on two devices. Leave one rule out.")
            constraint = Constraint(self._device(device), f"the rule {pattern}={device}")
            constraints |= dict.fromkeys(self._matches(pattern, "--place"), constraint)
        return constraints

    def groups(
        self, colocate: Iterable[Sequence[str]], own: Iterable[Sequence[str]]
    ) -> list[list[str]]:
        groups = [list(group) for group in own]
        given = [colocate] if isinstance(colocate, str) else list(colocate)
        # A plain list of names is one group.
        plain = given and all(isinstance(name, str) and "," not in name for name in given)
        for patterns in [[*map(str, given)]] if plain else given:
            listed = patterns.split(",") if isinstance(patterns, str) else patterns
            groups.append([name for p in listed for name in self._matches(p, "--colocate")])
        return groups

    def _rank(self, pattern: str) -> tuple[int, int]:
        is_type = any(node.op_type == pattern for node in self._nodes)
        is_name = any(node.name == pattern for node in self._nodes)
        return (1 if is_type else 3 if is_name else 2 * (pattern != "*")), len(pattern)

    def _matches(self, pattern: str, option: str) -> list[str]:
        found = [
            n.name
            for n in self._nodes
            if pattern in (n.name, n.op_type) or fnmatchcase(n.name, pattern)
        ]
        if not found:
            known = [*sorted({n.op_type for n in self._nodes}), *(n.name for n in self._nodes)]
            raise NpufitError(
                f"{option}: no node or operator matches {pattern!r}. {choices(pattern, known)}"
            )
        return found

    def _device(self, name: object) -> str:
        if (plain := str(name).strip().lower()) not in self._names:
            raise NpufitError(
                f"--place: there is no device {name!r} here. {choices(plain, self._names)}"
            )
        return self._names[plain]


def _rules(place: str | Sequence[str] | Mapping[str, str] | None) -> list[tuple[str, str]]:
    if isinstance(place, Mapping):
        return list(place.items())
    if not isinstance(place, str | Sequence | None):
        raise NpufitError(f"place is {place!r}. Give rules such as 'MatMul=cpu', or a function.")
    rules = []
    for text in [place] if isinstance(place, str) else place or ():
        # One option may hold several rules, and a name may hold a comma.
        pieces = text.split(",")
        for piece in pieces if all("=" in piece for piece in pieces) else [text]:
            pattern, _, device = piece.rpartition("=")
            if not pattern:
                raise NpufitError(
                    f"--place: {piece!r} is not of the form MatMul=cpu or '/head/*=cpu'."
                )
            rules.append((pattern.strip(), device))
    return rules
