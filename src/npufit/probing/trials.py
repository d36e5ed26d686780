"""Compiling a case, and remembering its verdict so that a probe can resume."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from npufit.backends import cache
from npufit.backends.protocol import Backend, Compilation, Request
from npufit.backends.worker import time_limit, watching_for_stops
from npufit.errors import NpufitError
from npufit.files import whole_file
from npufit.graph.defaults import omitted_attributes
from npufit.graph.io import to_proto
from npufit.graph.lineage import origins
from npufit.graph.opsets.convert import WORKING_OPSET, convert
from npufit.probing.case import PROBED, Case, make_model
from npufit.profiles.schema import Runs
from npufit.runtime.manifest import Settings
from npufit.runtime.onnxruntime_executor import VERSION, open_session
from npufit.tensors.spec import Sample

_SECONDS_A_TRIAL = 20.0
# A probe looks for another function, not for noise: a fifth of the values off by this share of the
# largest. In int8 the noise is larger.
_FAR, _FAR_IN_INT8, _MANY = 0.05, 0.1, 0.2
_VERDICTS: tuple[Runs, ...] = ("wrong", "refused", "cpu", "npu")


class NoVerdict(Exception):
    """The compiler ran out of time or was killed. The message completes "the compiler ..."."""


@dataclass(frozen=True)
class Trial:
    node: ir.Node
    runs: Runs


@dataclass(frozen=True)
class Trials:
    backend: Backend
    settings: Settings
    opset: int | None
    neutral_end: bool = False
    # Whether the probed node's default attributes are written out.
    explicit: bool = False
    # Runs a build on a board, for its outputs. None from it: the board refuses the build.
    on_board: Callable[[Path, Compilation, Sample], Sample | None] | None = None

    def run(self, case: Case) -> Trial:
        model, sample = make_model(case, neutral_end=self.neutral_end)
        node = next(node for node in model.graph if PROBED in origins(node))
        for name, value in omitted_attributes(node).items() if self.explicit else ():
            node.attributes.add(ir.convenience.convert_attribute(name, value))
        model, obstacles = convert(model, self.opset or WORKING_OPSET)
        if obstacles:
            return Trial(node, "refused")
        content = to_proto(model).SerializeToString()
        if self.on_board:  # nothing here tells when a board has changed, so nothing is kept
            return Trial(node, self._compile(model, content, sample))
        # The settings hold the toolkit's version, and onnxruntime gives the right answer.
        key = cache.key_of(
            [], [sample.values()], content, self.backend.toolchain, self.settings, VERSION, _FAR
        )
        record = cache.folder_for("probes") / key
        known = record.read_text(encoding="ascii") if record.exists() else None
        runs = next((verdict for verdict in _VERDICTS if verdict == known), None)
        if runs is None:
            runs = self._compile(model, content, sample)
            # A cache that cannot be written is no fault.
            with suppress(OSError, NpufitError), whole_file(record) as file:
                file.write_text(runs, encoding="ascii")
        return Trial(node, runs)

    def _compile(self, model: ir.Model, content: bytes, sample: Sample) -> Runs:
        seconds = time_limit(_SECONDS_A_TRIAL)
        with tempfile.TemporaryDirectory(prefix="npufit-") as folder, watching_for_stops() as stops:
            built = self.backend.compile(
                Request(model, self.settings, [sample], Path(folder), [sample], seconds)
            )
            # With a workaround, its log shows why it would never end: a rewrite that it repeats.
            if stops and not built.workaround:
                raise NoVerdict(str(stops[0]))
            verdicts = {finding.verdict for finding in built.findings}
            if built.part is None or "refused" in verdicts:
                return "refused"
            got = self.on_board(Path(folder), built, sample) if self.on_board else built.outputs[0]
        if got is None:
            return "refused"
        if differs(content, sample, got, self.settings):
            return "wrong"
        return "cpu" if "cpu" in verdicts else "npu"


def differs(content: bytes, sample: Sample, got: Sample, settings: Settings) -> bool:
    """Whether `got` has another function's answer for the first output of the model `content`."""
    far = _FAR_IN_INT8 if settings.traits.is_coarse else _FAR
    try:
        session = open_session(content, optimise=False, threads=1)
        answers = session.run(None, sample)
    except Exception:  # onnxruntime has no kernel to compare with
        return False
    wanted, result = answers[0].astype(np.float64), got[session.get_outputs()[0].name]
    if result.shape != wanted.shape:
        return True
    near = np.abs(result - wanted) <= far * np.abs(wanted).max()
    return bool(1 - near.mean() > _MANY)
