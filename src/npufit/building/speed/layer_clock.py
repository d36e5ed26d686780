"""The compiler's figure for a few nodes alone, kept by chip, toolkit and shapes."""

import json
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import onnx_ir as ir

from npufit import budget, progress
from npufit.analysis.random_samples import seeded_samples
from npufit.backends import cache
from npufit.backends.protocol import Request
from npufit.building.compiler.estimating import estimate_of
from npufit.graph.queries import given, is_constant, opset_of
from npufit.job.target import Target

_FILE = "time.json"


@dataclass(frozen=True)
class Reading:
    seconds: float
    cpu_layers: int
    # Whether the compiler logged an error, though it built the nodes.
    complains: bool


def outline(model: ir.Model) -> str:
    """All that decides its time: no names, and no values of weights."""
    nodes = [
        (
            node.op_type,
            sorted((name, str(attribute.value)) for name, attribute in node.attributes.items()),
            [(str(v.dtype), str(v.shape), is_constant(v)) for v in given(node.inputs)],
        )
        for node in model.graph
    ]
    return repr((opset_of(model), nodes))


def plainly(target: Target) -> Target:
    """Without the user's options and the edges, which are for the fitted model and its tensors."""
    settings = replace(target.settings, vendor_options={}, camera=None, raw_outputs=False)
    return replace(target, settings=settings, devices={})


def read_clock(model: ir.Model, target: Target) -> Reading | None:
    """None: it was not built. That is not kept, as the time may just have run out."""
    settings = (target := plainly(target)).settings
    key = cache.key_of([], [], outline(model), settings, target.installed, target.profile.cost)
    with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
        (kept := Path(scratch, "kept")).mkdir()
        if cache.fetch(key, kept):
            return Reading(**json.loads((kept / _FILE).read_bytes()))
        (folder := Path(scratch, "built")).mkdir()
        samples, seconds = seeded_samples(model.graph, 1), budget.current().call_seconds
        with progress.muted():
            built = target.backend.compile(
                Request(model, settings, samples, folder, samples, seconds)
            )
        if not built.layers or not (estimate := estimate_of(model, built, target)):
            return None
        complains = any(finding.verdict == "refused" for finding in built.findings)
        reading = Reading(estimate.seconds, built.layers.cpu, complains)
        (kept / _FILE).write_text(json.dumps(asdict(reading)), encoding="utf-8")
        cache.store(key, kept)
    return reading
