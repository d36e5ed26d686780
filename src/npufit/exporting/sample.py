"""sample.bin: the bundle's stored sample with its limits, in the order that verify.c reads it."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import numpy.typing as npt

from npufit.exporting.predicting import Pipeline
from npufit.exporting.program import Program
from npufit.files import files_under
from npufit.runtime.cache import NEW, Cache, CacheStream, axis_of
from npufit.runtime.constants import without_constants
from npufit.runtime.manifest import Manifest
from npufit.runtime.program import Entry
from npufit.runtime.stored_criteria import read_criteria
from npufit.runtime.stored_sample import StoredSample, are_informative, read_streams
from npufit.tensors.camera import framed
from npufit.tensors.sizes import labels
from npufit.tensors.spec import Array, Sample
from npufit.verdict.boxes import BoxLimits
from npufit.verdict.limits_for_c import Limits, box_limits_of, limits_of
from npufit.verdict.samples import SHOWS_LITTLE

SAMPLE = "sample.bin"
_ABSENT = -1
_ONLY_NUMBERS = (
    "only this int8 detector's numbers were compared. That does not verify its detections: "
    "compare them with the original's on a few pictures."
)


@dataclass(frozen=True)
class _Call:
    inputs: Sample
    limits: Mapping[str, Limits]
    kept: Sample
    boxes: BoxLimits | None = None
    # Whether it is of an int8 detector, and has no sure detection to look for.
    is_blind: bool = False


def write_sample(
    bundle: Path, program: Program, pipeline: Pipeline | None, folder: Path, export: str
) -> None:
    """`folder` holds the model's other files. `export` tells this project from any other."""
    manifest = program.manifest
    stored = read_streams(bundle, manifest)
    picture = _picture_of(program, pipeline)
    streams = [_calls(bundle, manifest, place, steps, picture) for place, steps in stored.items()]
    doubts = [SHOWS_LITTLE] * (not are_informative(stored.values()))
    doubts += [_ONLY_NUMBERS] * all(call.is_blind for calls in streams for call in calls)
    files = files_under(folder)
    items: list[object] = [export, "\nnote: ".join(doubts) or None, len(files)]
    for file in files:
        items += [file.relative_to(folder).as_posix(), _checksum(file)]
    names = labels([entry.inputs for entry in manifest.entries]) if len(stored) > 1 else [""]
    items.append(len(stored))
    for label, calls in zip(names, streams, strict=False):
        own = [*_by_token(program, manifest.cache, calls)] if manifest.cache else calls
        items += [f" for {label}" * bool(label), len(own)]
        items += [item for call in own for item in _items(program, call)]
        items += [*map(ascii, program.calls[0].outputs)]
    content = b"".join(map(_packed, items))
    (folder / SAMPLE).write_bytes(_packed(zlib.crc32(content)) + content)


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _packed(item: object) -> bytes:
    if item is None or isinstance(item, int):
        return (_ABSENT if item is None else item).to_bytes(8, "little", signed=True)
    content = f"{item}\0".encode() if isinstance(item, str) else np.asarray(item).tobytes()
    return _packed(len(content)) + content + bytes(-len(content) % 8)


def _picture_of(program: Program, pipeline: Pipeline | None) -> Mapping[str, object]:
    """The inputs' shapes in a call whose detections C can decode. Empty: there is none."""
    if not pipeline or program.state or pipeline.decoder.decoding.task != "detections":
        return {}
    camera = pipeline.camera
    return {camera.input: camera.frame.shape if camera.format else camera.shape}


def _calls(
    bundle: Path,
    manifest: Manifest,
    place: str,
    steps: Sequence[StoredSample],
    picture: Mapping[str, object],
) -> list[_Call]:
    answers = [step.answer for step in steps]
    criteria = read_criteria(bundle, manifest, answers, place)
    limits = {name: limits_of(criteria, name) for name in answers[0].outputs}
    # The sample of a huge output is stored without meanings.
    tasks = [
        manifest.decode and manifest.decode.task,
        *(m.task for m in criteria.meanings.values()),
    ]
    detects, calls = "detections" in tasks, []
    for step, sample in enumerate(steps):
        given = without_constants(sample.inputs, manifest.constants)
        inputs = framed(given, manifest.settings.camera)
        own = {name: by_step[step] for name, by_step in limits.items()}
        decodes = not sample.kept and picture == {name: a.shape for name, a in inputs.items()}
        boxes = box_limits_of(criteria, step) if picture and decodes else None
        is_blind = detects and criteria.traits.is_coarse and not (boxes and len(boxes.sure))
        calls.append(_Call(inputs, own, sample.kept, boxes, is_blind))
    return calls


def _items(program: Program, call: _Call) -> Iterator[object]:
    tensors = {**(program.start.inputs if program.start else {}), **program.calls[0].inputs}
    for name in program.inputs:
        if (array := call.inputs.get(name)) is None:
            yield from (None, None)
        else:
            yield from (array.ndim, *array.shape, np.asarray(array, tensors[name].spec.dtype))
    for name, tensor in program.calls[0].outputs.items():
        yield int(name in call.limits)
        if own := call.limits.get(name):
            yield from _of_limits(own, tensor.spec.dtype, call.kept.get(name))
    yield int(call.boxes is not None)
    if boxes := call.boxes:  # in the order of judge_boxes, in boxes.c
        yield from (boxes.bounds, len(boxes.sure), len(boxes.known), boxes.sure, boxes.known)


def _of_limits(own: Limits, dtype: npt.DTypeLike, kept: Array | None) -> Iterator[object]:
    """In the order of read_limits, in judge.c."""
    classes = own.classes
    yield from (own.low.ndim, own.row_axis, 0 if kept is None else len(kept))
    yield from (classes and classes.axis, len(own.weights))
    yield 0 if own.level_sums is None else len(own.level_sums)
    yield from (np.array(sizes, np.int64) for sizes in (own.low.shape, own.row_counts))
    yield None if kept is None else kept.astype(np.int64)
    yield np.asarray(own.low, dtype)
    yield None if np.array_equal(own.low, own.high) else own.high.astype(dtype)
    yield np.maximum(own.units, np.finfo(np.float32).tiny).astype(np.float32)
    yield own.faints
    yield np.array(own.weights, np.float32)
    yield None if own.levels is None else own.levels.astype(np.int32)
    yield classes and classes.standings
    changes = (classes.most_changed, classes.most_with_ties) if classes else (0, 0)
    yield np.array([own.largest, own.whole, own.absolute, *changes], np.float64)
    yield np.concatenate([np.zeros(0), *own.slices])
    yield own.level_sums


class _Recorder:
    """Stands for an entry, to learn what a decoder's stream gives it."""

    def __init__(self, entry: Entry) -> None:
        self.inputs, self._outputs = entry.inputs, entry.outputs
        self.feeds: list[Sample] = []

    def run(self, tensors: Sample, /) -> Sample:
        self.feeds.append({name: array.copy() for name, array in tensors.items()})
        return {spec.name: np.zeros(spec.static_shape or (), spec.dtype) for spec in self._outputs}


def _by_token(program: Program, cache: Cache, calls: Sequence[_Call]) -> Iterator[_Call]:
    """In C, a decoder takes one token in each call."""
    step, *starts = recorders = [*map(_Recorder, program.manifest.entries)]
    stream, state = CacheStream(cache, recorders), {s.name for s in program.state}
    axes = {spec.name: axis_of(spec, NEW) for spec in cache.outputs}
    for call in calls:
        stream.run(call.inputs)
        given = {*call.inputs} | ({cache.length} if call.inputs.keys() & cache.pairs else set())
        if any(start.feeds for start in starts):  # then the caller's own were placeholders
            given -= {name for name, output in cache.kept.items() if output}
        for index, feeds in enumerate(step.feeds):
            own = {n: a for n, a in feeds.items() if n not in state or (n in given and not index)}
            first = {n: a for s in starts for f in s.feeds for n, a in f.items() if not index}
            last = index == len(step.feeds) - 1
            limits = {
                name: limit if (axis := axes[name]) is None else _one_token(limit, axis, index)
                for name, limit in call.limits.items()
                if last or axes[name] is not None
            }
            yield _Call(first | own, limits, call.kept)
        for recorder in recorders:
            recorder.feeds.clear()


def _one_token(limits: Limits, axis: int, index: int) -> Limits:
    def cut(array: Array) -> Array:
        return array.take([index], axis)

    slices = [
        array[index : index + 1] if n == axis else array for n, array in enumerate(limits.slices)
    ]
    faints, levels = (a if a is None else cut(a) for a in (limits.faints, limits.levels))
    classes = limits.classes and replace(limits.classes, standings=cut(limits.classes.standings))
    low, high, units = map(cut, (limits.low, limits.high, limits.units))
    limits = replace(limits, levels=levels, weights=[*map(cut, limits.weights)], classes=classes)
    return replace(limits, low=low, high=high, units=units, faints=faints, slices=slices)
