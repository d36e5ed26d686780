"""What `diff` compares a model with, each as the tensors of one run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from npufit import progress
from npufit.backends.simulating import simulate
from npufit.building.bundle.dumping import record_bundle
from npufit.errors import NpufitError
from npufit.graph.io import load_model
from npufit.graph.queries import is_quantized, name_of, specs_of
from npufit.graph.session import Runner, record_all
from npufit.importing.source import Source
from npufit.kinds import Engine, Ran
from npufit.reference.reference import Reference
from npufit.runtime.loaded import LoadedModel
from npufit.tensors.dump import Dump, Recorded, loose
from npufit.tensors.layouts import arrangements
from npufit.tensors.spec import Array, Sample, TensorSpec, show_shape


@dataclass(frozen=True)
class Counterpart:
    engine: Engine
    ran: Ran
    # Of the sample with this index.
    dump: Dump
    index: int = 0
    # For each sample, the outputs that it shares with the original. A dump has no such list.
    results: Sequence[Sample] = ()
    notices: Sequence[str] = ()
    # Whether its tensors are in the names and layouts of an ONNX file.
    verbatim: bool = False


class _OtherModel:
    """Another ONNX file, run in the original's names."""

    def __init__(self, source: Source, reference: Reference, path: Path) -> None:
        self.graph, own = load_model(path).model.graph, source.as_given.graph
        self._path, self._specs = path, specs_of(self.graph.inputs)
        self._answers = reference.answers[0].outputs
        names = [spec.name for spec in self._specs]
        self._sources = _corresponding(names, [*map(name_of, own.inputs)])
        if len(self._sources) < len(names):
            raise NpufitError(
                f"{path} takes the inputs {', '.join(names)}, and {source.name} takes others. "
                "Give two models of the same inputs."
            )
        wanted, theirs = [*map(name_of, own.outputs)], [*map(name_of, self.graph.outputs)]
        made = {name_of(value) for node in self.graph for value in node.outputs}
        self.outputs = _corresponding(wanted, theirs) or {n: n for n in wanted if n in made}
        with self.blamed():
            self._runner = Runner(path, [*self.outputs.values()] or theirs[:1])

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except NpufitError as error:
            raise NpufitError(f"{self._path} does not run ({error}). Export it again.") from error

    def feed(self, sample: Sample) -> Sample:
        return {s.name: _fitted(sample[self._sources[s.name]], s, self._path) for s in self._specs}

    def run(self, sample: Sample) -> Sample:
        feed = self.feed(sample)
        with self.blamed():
            run = self._runner.run(feed)
        return {
            name: _as_type(run[other], self._answers[name]) for name, other in self.outputs.items()
        }


@contextmanager
def running(
    source: Source, reference: Reference, path: Path
) -> Iterator[Callable[[Sample], Sample]]:
    """A model or a bundle, as a function of the original's samples."""
    if path.is_file():
        yield _OtherModel(source, reference, path).run
    else:
        with LoadedModel(path, simulate, None, None) as model:
            yield model.run


def of_model(source: Source, reference: Reference, path: Path) -> Counterpart:
    progress.step(f"running {path.name}")
    model, own = _OtherModel(source, reference, path), source.as_given.graph
    graph, outputs, wanted = model.graph, model.outputs, [*map(name_of, own.outputs)]
    results = [model.run(sample) for sample in reference.samples]
    index = reference.worst_sample(results, "fp32")
    with model.blamed():
        records = record_all(path, graph, model.feed(reference.samples[index]))
    renamed = {other: name for name, other in outputs.items() if other != name}
    records = [
        replace(record, tensors=(renamed[record.label],)) if record.label in renamed else record
        for record in records
    ]
    notices = [
        f"{name!r} is compared with the other model's {other!r}" for other, name in renamed.items()
    ]
    notices += [f"the other has no output {name!r}" for name in wanted if name not in outputs]
    precision = "int8" if is_quantized(graph) and not is_quantized(own) else None
    return Counterpart(
        "onnxruntime", "binary", Dump(records, precision), index, results, notices, True
    )


def _as_type(array: Array, wanted: Array) -> Array:
    return array.astype(wanted.dtype) if array.dtype.kind == wanted.dtype.kind else array


def _corresponding(names: Sequence[str], others: Sequence[str]) -> dict[str, str]:
    """By name, and the rest in their order if they are as many."""
    ours, theirs = ([n for n in a if n not in b] for a, b in ((names, others), (others, names)))
    rest = dict(zip(ours, theirs, strict=True)) if len(ours) == len(theirs) else {}
    return {name: rest.get(name, name) for name in names if name in others or name in rest}


def _fitted(array: Array, spec: TensorSpec, path: Path) -> Array:
    turns = [np.moveaxis(array, 1, -1), np.moveaxis(array, -1, 1)] if array.ndim > 2 else []
    for turned in (array, *turns):
        if spec.takes(turned.shape):
            return spec.accept(np.asarray(turned, order="C"))
    raise NpufitError(
        f"{path} takes {spec.name!r} as {show_shape(spec.shape)}, and the sample is "
        f"{show_shape(array.shape)}. Give two models of the same inputs, or pin them with --shape."
    )


def of_bundle(reference: Reference, folder: Path) -> Counterpart:
    with LoadedModel(folder, simulate, None, None) as model:
        progress.step("running the bundle")
        wanted = reference.answers[0].outputs
        runs = [model.run(sample) for sample in reference.samples]
        results = [{name: run[name] for name in wanted if name in run} for run in runs]
        index = reference.worst_sample(results, "fp32")
        dump = record_bundle(folder, model, reference.samples[index])
    return Counterpart(model.engine, model.ran, dump, index, results, model.notices)


def dumped_inputs(source: Source, records: Sequence[Recorded], folder: Path) -> Sample:
    sample = {}
    for spec in specs_of(source.simplified.graph.inputs):
        arrays = [
            record.array
            for record in records
            if loose(spec.name) in map(loose, (*record.tensors, *record.nodes))
        ]
        # Integers for a float input are pixels or quantized, and nothing here says how.
        arrays = [a for a in arrays if a.dtype.kind == "f" or np.dtype(spec.dtype).kind != "f"]
        forms = [array for array in arrays if spec.takes(array.shape)]
        if arrays and not forms and spec.static_shape:
            forms = [array for _, array in arrangements(arrays[0], spec.static_shape)]
            forms = forms[:1] if arrays[0].ndim == 1 else forms[-1:]
        if not forms:
            raise NpufitError(
                f"{folder} does not hold the input {spec.name!r} as the model takes it. Give "
                "--inputs the sample that the dump was made from."
            )
        sample[spec.name] = spec.accept(np.asarray(forms[0], order="C"))
    return sample
