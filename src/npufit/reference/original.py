"""The original's answers: from its own file, its own framework, or the user's record of them."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import onnx_ir as ir

from npufit.analysis.decoder import max_length_hint
from npufit.errors import NpufitError
from npufit.graph.io import save_model
from npufit.graph.lineage import origins
from npufit.graph.queries import is_random, specs_of
from npufit.graph.session import OriginalFile
from npufit.importing.source import Source
from npufit.tensors.compare import Answer
from npufit.tensors.samples import Inputs, read_samples
from npufit.tensors.spec import Sample


class Original:
    def __init__(self, source: Source) -> None:
        _require_repeatable(source.simplified.graph)
        # Neither the user's file nor a framework can be given the noise.
        self._framework, graph = None if source.noise else source.framework, source.as_given.graph
        self._constants, self.cache_hint = source.constants, max_length_hint(graph)
        self._is_own_file = source.original is not None and not source.noise
        if source.original and self._is_own_file:
            self._file = OriginalFile(source.original, graph)
        else:
            self._scratch = tempfile.TemporaryDirectory(prefix="npufit-")
            file = save_model(source.as_given, Path(self._scratch.name) / "imported.onnx")[-1]
            self._file = OriginalFile(file, graph)
        self.notices = [self._file.notice] if self._file.notice else []
        if source.noise:
            self.notices.append(
                "the reference is the original with inputs for its random nodes, so that both "
                "sides get the same noise"
            )
        self.unverified = [] if source.original else [spec.name for spec in specs_of(graph.outputs)]

    def answer(self, sample: Sample) -> Answer:
        # The import runs in any case, as it tells the scores behind an integer output.
        whole = sample | self._constants
        answer = self._file.answer(whole if self._is_own_file else sample)
        own = self._framework.run(whole) if self._framework else {}
        self.unverified = [name for name in self.unverified if name not in own]
        return replace(
            answer, outputs={name: own.get(name, array) for name, array in answer.outputs.items()}
        )

    def basis(self) -> list[str]:
        """What to say of it, once it has answered."""
        if self.unverified:
            return [
                *self.notices,
                "import unverified: nothing here runs the model as given up to "
                f"{', '.join(self.unverified)}, so the reference is npufit's own import of it; "
                "--expected gives the true outputs",
            ]
        own = [f"the reference is {self._framework.name} itself"] if self._framework else []
        return [*self.notices, *own]


def _require_repeatable(graph: ir.Graph) -> None:
    for node in filter(is_random, graph.all_nodes()):
        raise NpufitError(
            f"node {origins(node)[0]!r} ({node.op_type}) makes new random numbers in each run, so "
            "no two runs can be compared. npufit cannot make it an input in a Scan, nor for an "
            "open shape below opset 11. Export the model with the noise as an input."
        )


def as_expected(
    source: Source, answers: Sequence[Answer], expected: Inputs, places: Sequence[int]
) -> list[Answer]:
    """`places` count the answers' samples among all of the user's, in rising order."""
    count, outputs = 0, []
    try:
        recorded = read_samples(expected, specs_of(source.as_given.graph.outputs))
        for count, sample in enumerate(islice(recorded, places[-1] + 1), 1):
            outputs += [sample] * (count - 1 in places)
    except NpufitError as error:
        message = str(error).replace("--inputs", "--expected").replace("input", "output")
        raise NpufitError(f"--expected: {message}") from None
    if len(outputs) < len(answers):
        raise NpufitError(
            f"--expected holds {count} answers, not {places[-1] + 1}. Give one for each sample."
        )
    return [
        replace(a, outputs={n: np.asarray(v) for n, v in o.items()})
        for a, o in zip(answers, outputs, strict=True)
    ]
