"""The original's answers: from its own file, its own framework, or the user's record of them."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from npufit.errors import NpufitError
from npufit.model.graph import specs_of
from npufit.model.io import save_model
from npufit.model.reference import OriginalFile
from npufit.stages.job.source import Source
from npufit.tensors.compare import Answer
from npufit.tensors.samples import Inputs, read_samples
from npufit.tensors.spec import Sample


class Original:
    def __init__(self, source: Source) -> None:
        self._framework, graph = source.framework, source.as_given.graph
        self._constants, self._is_own_file = source.constants, source.original is not None
        if source.original:
            self._file = OriginalFile(source.original, graph)
        else:
            self._scratch = tempfile.TemporaryDirectory(prefix="npufit-")
            file = save_model(source.as_given, Path(self._scratch.name) / "imported.onnx")[-1]
            self._file = OriginalFile(file, graph)
        self.notices = [self._file.notice] if self._file.notice else []
        self.unverified = [] if source.original else [each.name for each in specs_of(graph.outputs)]

    def answer(self, sample: Sample) -> Answer:
        # The import runs in any case, as it tells the scores behind an integer output.
        whole = sample | self._constants
        answer = self._file.answer(whole if self._is_own_file else sample)
        own = self._framework.run(whole) if self._framework else {}
        self.unverified = [name for name in self.unverified if name not in own]
        return replace(
            answer, outputs={name: own.get(name, each) for name, each in answer.outputs.items()}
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


def as_expected(source: Source, answers: Sequence[Answer], expected: Inputs) -> list[Answer]:
    try:
        recorded = read_samples(expected, specs_of(source.as_given.graph.outputs))
        outputs = [each for _, each in zip(answers, recorded, strict=False)]
    except NpufitError as error:
        message = str(error).replace("--inputs", "--expected").replace("input", "output")
        raise NpufitError(f"--expected: {message}") from None
    if len(outputs) < len(answers):
        raise NpufitError(
            f"--expected holds {len(outputs)} answers, not {len(answers)}. Give one a sample."
        )
    return [
        replace(a, outputs={n: np.asarray(v) for n, v in o.items()})
        for a, o in zip(answers, outputs, strict=True)
    ]
