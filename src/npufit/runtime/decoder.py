"""What turns a model's outputs into a result: its tail, with a threshold and names."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Optional

import numpy as np

from npufit.compat import zip
from npufit.errors import NpufitError, summary
from npufit.runtime.program import Decoding
from npufit.runtime.typed import from_json
from npufit.tensors.raw import Quantization
from npufit.tensors.rows import Level, run_levels
from npufit.tensors.spec import Array, Sample
from npufit.verdict.reading import Detections, Reader

GRAPH, PROGRAM = "decode.onnx", "decode.json"
# A graph cannot give a tensor the name of one that it takes. Such an output has this before it.
OUTPUT_PREFIX = "decoded_"
_ROUNDING = 1e-3
# A row holds nothing at all if the original's logits are under the first of these. Those of usual
# empty rows are higher, and still show a wrong layer. The other model's must be under the second.
_DEAD_LOGIT, _FAINT_LOGIT = -20.0, -10.0


@dataclass(frozen=True)
class Program:
    """The tail, row by row."""

    levels: Sequence[Level]
    prototypes: Sequence[Level] = ()
    # Of a shortcut: how many of the entry's last steps need not run for it.
    skips: int = 0

    @property
    def tensors(self) -> list[str]:
        return sorted({name for own in (*self.levels, *self.prototypes) for name in own.tensors})


@dataclass(frozen=True)
class Tail:
    """`decode.json`."""

    # Of the classes, or the tokens of a text. It may be empty.
    names: Sequence[str] = ()
    # The model's outputs that it reads, and the height and width of the model's picture.
    inputs: Sequence[str] = ()
    input_size: Sequence[int] = ()
    # Of the scores of a mask, or of a detector's prototypes.
    map_size: Sequence[int] = ()
    # How many numbers a keypoint has.
    point_size: int = 0
    # None: the graph cannot be computed by rows, and onnxruntime runs it.
    program: Optional[Program] = None
    # Where `predict` can begin before the model's end, or from integers.
    shortcut: Optional[Program] = None


@dataclass(frozen=True)
class Decoder:
    decoding: Decoding
    tail: Tail
    # The ONNX file.
    graph: bytes

    @classmethod
    def read(cls, folder: Path, decoding: Decoding) -> Decoder:
        try:
            tail = from_json(json.loads((folder / PROGRAM).read_bytes()), Tail)
        except (ValueError, TypeError) as error:
            raise NpufitError(
                f"cannot read {folder / PROGRAM} ({summary(error)}). Upgrade npufit, or build the "
                "bundle again with this one."
            ) from error
        return cls(decoding, tail, (folder / GRAPH).read_bytes())

    def write(self, folder: Path) -> None:
        (folder / GRAPH).write_bytes(self.graph)
        (folder / PROGRAM).write_text(json.dumps(asdict(self.tail)) + "\n", encoding="utf-8")

    @property
    def threshold(self) -> float:
        return self.decoding.threshold

    @property
    def overlap(self) -> float:
        return self.decoding.overlap

    def rows(
        self, tensors: Sample, least: float = 0.0, raw: Mapping[str, Quantization] | None = None
    ) -> Sample:
        """The tail's outputs as [rows, width], perhaps without the rows that score under `least`.

        With `raw`, the scales of the parts' integers, `tensors` are those for the shortcut.
        """
        program = self.tail.program if raw is None else self.tail.shortcut
        if program is None:
            return {name: as_rows(name, array) for name, array in self._by_graph(tensors).items()}
        rows = run_levels(program.levels, tensors, raw or {}, least)
        if program.prototypes and len(rows["boxes"]):
            rows.update(run_levels(program.prototypes, tensors, raw or {}))
        return rows

    def with_limits(self, threshold: float | None, overlap: float | None) -> Decoder:
        """None keeps its own."""
        threshold = self.threshold if threshold is None else threshold
        overlap = self.overlap if overlap is None else overlap
        return replace(self, decoding=replace(self.decoding, threshold=threshold, overlap=overlap))

    def agrees_with_graph(self, outputs: Sample, shortcut_from: Sample | None = None) -> bool:
        """Whether its program gives what the graph does; or its shortcut, from those tensors."""
        wanted = replace(self, tail=replace(self.tail, program=None)).rows(outputs)
        got = self.rows(outputs) if shortcut_from is None else self.rows(shortcut_from, raw={})
        return all(
            got[name].shape == rows.shape
            and np.allclose(got[name], rows, _ROUNDING, _ROUNDING, equal_nan=True)
            for name, rows in wanted.items()
        )

    @property
    def reader(self) -> Reader | None:
        """For the judge. None: it gives no boxes."""

        def pictures(outputs: Sample) -> list[Detections]:
            return [self.detections(self.rows(outputs, reader.faint), reader.faint)]

        reader = Reader(pictures, self.threshold, self.overlap, self.tail.input_size, self._dead)
        return reader if self.decoding.task == "detections" else None

    def _dead(self, wanted: Sample, got: Sample) -> Sample:
        places: dict[str, list[Array]] = {}
        for level in self.tail.program.levels if self.tail.program else ():
            if level.gate and level.gate.sigmoid:
                gate = level.operations[level.gate.read]
                tops = [
                    gate.read(outputs, np.arange(level.rows)).max(-1) for outputs in (wanted, got)
                ]
                rows = np.flatnonzero((tops[0] < _DEAD_LOGIT) & (tops[1] < _FAINT_LOGIT))
                for step in level.operations:
                    if step.rows:
                        places.setdefault(step.rows.raw, []).append(step.places_of(rows).ravel())
        return {name: np.concatenate(own) for name, own in places.items()}

    def detections(self, rows: Sample, least: float) -> Detections:
        """Each row with its best class, in the pixels of the model's input."""
        scores = np.nan_to_num(rows["scores"])
        classes = np.rint(rows["classes"][:, 0]) if "classes" in rows else scores.argmax(-1)
        points, maps = rows.get("keypoints"), rows.get("prototypes")
        if points is not None:
            size = self.tail.point_size
            points = points.reshape(len(points), points.shape[1] // size, size)
        found = Detections(
            rows["boxes"],
            scores.max(-1),
            classes.astype(np.int64),
            points,
            rows.get("coefficients"),
            None if maps is None else maps.reshape(*self.tail.map_size, -1),
        )
        return found.at(np.flatnonzero((found.scores >= least) & np.isfinite(found.boxes).all(-1)))

    def _by_graph(self, outputs: Sample) -> Sample:
        session = self._session
        names = [output.name for output in session.get_outputs()]
        try:
            arrays = session.run(names, {i.name: outputs[i.name] for i in session.get_inputs()})
        except Exception as error:  # its errors share no base class
            raise NpufitError(
                f"{self.decoding.family} does not run on the model's outputs: {summary(error)}"
            ) from error
        return dict(zip(map(role_of, names), arrays, strict=True))

    @cached_property
    def _session(self) -> Any:
        try:
            from npufit.runtime.onnxruntime_executor import open_session
        except ModuleNotFoundError as error:  # on a board
            raise NpufitError(f"this bundle's {GRAPH} needs onnxruntime. Install it.") from error
        return open_session(self.graph, optimise=True, threads=1)


def role_of(output: str) -> str:
    return output[len(OUTPUT_PREFIX) :] if output.startswith(OUTPUT_PREFIX) else output


def as_rows(name: str, array: Array) -> Array:
    """One of a tail's outputs, whose first axis is a batch of one, as [rows, width]."""
    if array.ndim == 4 and name != "keypoints":  # a map for each class or prototype
        return array.reshape(array.shape[1], -1).T
    if array.ndim == 2:
        return array.T if name == "classes" else array
    return array.reshape(array.shape[1], int(np.prod(array.shape[2:])))
