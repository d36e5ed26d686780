"""The compiler's figure for some nodes alone, kept by chip, toolkit and shapes."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import onnx_ir as ir

from npufit import budget, progress
from npufit.analysis.random_samples import seeded_samples
from npufit.backends import cache
from npufit.backends.protocol import Request
from npufit.backends.worker import watching_for_stops
from npufit.building.compiler.estimating import estimate_of
from npufit.graph.queries import given, name_of, opset_of, subgraphs
from npufit.job.target import Target
from npufit.tensors.spec import Sample

_FILE = "time.json"


@dataclass(frozen=True)
class Reading:
    seconds: float
    cpu_layers: int
    # Whether the compiler logged an error, though it built the nodes.
    complains: bool


def outline(model: ir.Model) -> str:
    """A hash of all that decides its time: no names, and no values of weights."""
    parts = opset_of(model), _outline(model.graph, {})
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _outline(graph: ir.Graph, numbers: dict[ir.Value, int]) -> list[object]:
    def tensor(value: ir.Value) -> object:
        if value.const_value is not None:
            return _constant(value.const_value)
        return numbers.setdefault(value, len(numbers)), str(value.dtype), str(value.shape)

    def attribute(own: ir.Attr) -> object:
        if own.type == ir.AttributeType.TENSOR:
            return _constant(own.as_tensor())
        return None if own.type == ir.AttributeType.GRAPH else str(own.value)

    nodes = [
        (
            node.op_type,
            [(name, attribute(own)) for name, own in sorted(node.attributes.items())],
            [*map(tensor, given([*node.inputs, *node.outputs]))],
            [_outline(inner, numbers) for inner in subgraphs(node)],
        )
        for node in graph
    ]
    return [*nodes, *map(tensor, graph.outputs)]


def _constant(tensor: ir.TensorProtocol) -> object:
    """Indices decide what a compiler makes of a node, and so do single numbers, as in a Gelu."""
    is_weights = tensor.dtype.is_floating_point() and tensor.size > 1
    return str(tensor.dtype), str(tensor.shape), is_weights or tensor.tobytes()


def plainly(target: Target) -> Target:
    """Without the user's options and the edges, which are for the fitted model and its tensors."""
    settings = replace(target.settings, vendor_options={}, camera=None, raw_outputs=False)
    return replace(target, settings=settings, devices={})


class Clock:
    """It compiles nothing twice, even where the cache cannot be written."""

    def __init__(self, target: Target) -> None:
        self._target = plainly(target)
        self._readings: dict[str, Reading | None] = {}

    def read(
        self,
        what: object,
        make: Callable[[], ir.Model | None],
        requested: Sequence[str] = (),
        samples: Sequence[Sample] = (),
    ) -> Reading | None:
        """`what` stands for the model, which is made only if it is new. None: it was not built."""
        target = self._target
        key = cache.key_of([], [], what, target.settings, target.installed, target.profile.cost)
        if key not in self._readings:
            with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
                kept, reading = Path(scratch, _FILE), None
                if cache.fetch(key, kept.parent):
                    fields = json.loads(kept.read_bytes())
                    reading = fields and Reading(**fields)
                elif (model := make()) is not None:
                    with watching_for_stops() as stops:
                        reading = self._compiled(model, requested, samples)
                    if not stops:  # a later build may have more time
                        kept.write_text(json.dumps(reading and asdict(reading)), encoding="utf-8")
                        cache.store(key, kept.parent)
            self._readings[key] = reading
        return self._readings[key]

    def _compiled(
        self, model: ir.Model, requested: Sequence[str], samples: Sequence[Sample]
    ) -> Reading | None:
        target, samples = self._target, samples or seeded_samples(model.graph, 1)
        own = [name for name in map(name_of, model.graph) if name in requested]
        with tempfile.TemporaryDirectory(prefix="npufit-") as folder, progress.muted():
            request = Request(model, target.settings, samples, Path(folder), samples, requested=own)
            seconds = budget.current().call_seconds
            built = target.backend.compile(replace(request, trial_seconds=seconds, times_only=True))
        if not built.layers or not (estimate := estimate_of(model, built, target)):
            return None
        complains = any(finding.verdict == "refused" for finding in built.findings)
        return Reading(estimate.seconds, built.layers.cpu, complains)
