"""`npufit bench`."""

import math
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from npufit import progress
from npufit.analysis.random_samples import seeded_samples
from npufit.arguments import Shapes
from npufit.backends.protocol import get_backend
from npufit.backends.remote import Remote
from npufit.backends.worker import WorkerDied, WorkerError
from npufit.building.bundle.originals import original_of
from npufit.building.bundle.simulating import simulate
from npufit.building.speed.entries import UNTOUCHED, Entry, installed_engines
from npufit.errors import NpufitError, summary
from npufit.files import StrPath
from npufit.importing.source import open_source
from npufit.job.target import choose_target
from npufit.reference.original import Original
from npufit.reference.samples import real_samples
from npufit.remote.boards.board import connected
from npufit.runtime.executor import part_inputs
from npufit.runtime.loaded import LoadedModel, require_threads, runs_here
from npufit.runtime.manifest import MANIFEST, Manifest, read_manifest
from npufit.runtime.stored_sample import read_sample
from npufit.tensors.archive import write_npz
from npufit.tensors.samples import Inputs, read_samples
from npufit.tensors.spec import Sample
from npufit.timings import Bench, BenchResult, LayerTime

_SECONDS_A_TURN, _FEWEST_TURNS = 0.1, 2
_OF_ONE_TOKEN = "the time of a bundle with --max-length is that of one token"


@dataclass
class _Row:
    name: str
    engine: str
    folder: Path
    sample: Sample
    # Why it has no times.
    note: str | None = None
    remote: Remote | None = None
    first: float | None = None
    times: list[float] = field(default_factory=list)


def bench(
    models: StrPath | Sequence[StrPath],
    *,
    inputs: Inputs | None = None,
    shapes: Shapes | None = None,
    engine: str | None = None,
    threads: int | None = None,
    seconds: float = 3.0,
    on: str | None = None,
) -> BenchResult:
    """Times bundles, and models in each installed engine, in turns for about `seconds` each.

    A bundle's original joins it if that lies beside it or in the working folder.
    With `on`, the bundles are timed on that board.
    """
    require_threads(threads)
    if not 0 < seconds < math.inf:
        raise NpufitError(f"--seconds is {seconds}. Give a number such as 3.")
    paths = [Path(each) for each in ([models] if isinstance(models, str | os.PathLike) else models)]
    bundles = [each for each in paths if (each / MANIFEST).exists()]
    originals, notices = [each for each in paths if each not in bundles], []
    rows = [_of_bundle(each, inputs) for each in bundles]
    if bundles and shapes and inputs is None:
        raise NpufitError("--shape is for models. To time a bundle on other sizes, give --inputs.")
    if on is not None:
        if originals or engine:
            raise NpufitError(
                "--on times bundles alone. Build each model first, with its --engine."
            )
        return _on_board(on, rows, threads, seconds)
    for path in originals:
        if not path.is_file() and not (path / "saved_model.pb").exists():
            raise NpufitError(f"{path} is neither a bundle nor a model. Give one of those.")
    if any(read_manifest(each).cache for each in bundles):
        notices.append(_OF_ONE_TOKEN)
    elif bundles and not originals:
        originals = [*dict.fromkeys(filter(None, map(original_of, bundles)))]
        notices += ["give the original model too, to see each engine's time for it"] * (
            not originals
        )
    if bundles and threads is None:
        threads = read_manifest(bundles[0]).settings.threads
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="npufit-")))
        for path in originals:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            rows += _of_model(
                path, inputs, shapes, engine, threads, folder, [e.sample for e in rows]
            )
        for number, row in enumerate(rows):
            _start(row, scratch / f"{number}.npz", threads)
            stack.callback(row.remote.close) if row.remote else None
        _take_turns([each for each in rows if each.remote], seconds)
        results = tuple(map(_result, rows))
        timed = [row for row in rows if row.times]
        layers = _layers(timed[0], threads) if timed else []
    for path in () if timed else originals:  # no engine runs it, and this says why
        Original(open_source(path, choose_target("cpu", None, None).profile, shapes, None))
    if layers:
        notices.append(f"the layers are those of {timed[0].name} in {timed[0].engine}")
    notices.append(f"threads: {threads or 'all'}; the load time includes importing the engine")
    return BenchResult(
        True, results, timed[0].name if timed else None, tuple(layers), tuple(notices)
    )


def _of_bundle(folder: Path, inputs: Inputs | None) -> _Row:
    manifest = read_manifest(folder)
    given = inputs is not None and next(
        read_samples(inputs, manifest.sample_specs, manifest.settings.camera)
    )
    engines = "+".join(dict.fromkeys(part.engine for part in manifest.parts))
    note = None
    if not all(runs_here(part, manifest.settings) for part in manifest.parts):
        note = f"not timed: here it is simulated, which says nothing of {manifest.target}'s speed"
    return _Row(str(folder), engines, folder, given or read_sample(folder).inputs, note)


def _on_board(
    address: str, rows: Sequence[_Row], threads: int | None, seconds: float
) -> BenchResult:
    results, notices = [], [f"timed on {address}, one after the other"]
    with connected(address) as board:
        for row in rows:
            board.copy(row.folder, manifest := read_manifest(row.folder))
            progress.step(f"timing {row.name}")
            said = board.ask("time", seconds, sample=row.sample, threads=threads, seconds=seconds)
            results.append(_timed(row, said["load"], said["first"], said["times"], said["peak"]))
            notices += [*said["notices"], *[_OF_ONE_TOKEN] * bool(manifest.cache)]
    return BenchResult(True, tuple(results), None, (), tuple(dict.fromkeys(notices)))


def _of_model(
    path: Path,
    inputs: Inputs | None,
    shapes: Shapes | None,
    engine: str | None,
    threads: int | None,
    scratch: Path,
    samples: Sequence[Sample],
) -> Iterator[_Row]:
    """It runs on the first of `samples` that it takes, if it has no `inputs`."""
    target = choose_target("cpu", None, None, threads, engine=engine)
    target.require_compiler(optional=False)
    source = open_source(path, target.profile, shapes, None, inputs=inputs)
    graph = source.simplified.graph
    fitting = [each for each in samples if {*each} == {value.name for value in graph.inputs}]
    sample = (
        next(real_samples(source, inputs))
        if inputs is not None
        else [*fitting, *seeded_samples(graph, 1)][0]
    )
    for name in installed_engines(target):
        progress.step(f"preparing {source.name} for {name}")
        model, folder = source.as_given, scratch / name
        if get_backend(name).needs_static_shapes:
            pinned = {key: array.shape for key, array in sample.items()}
            model = open_source(path, target.profile, pinned, None).simplified
        entry = Entry(name, UNTOUCHED, model)
        built = entry.build(target, folder)
        if built.part:
            entry.manifest(target, folder, built).write(folder)
        yield _Row(
            source.name, name, folder, sample, None if built.part else built.findings[0].message
        )


def _start(row: _Row, file: Path, threads: int | None) -> None:
    if row.note:
        return
    progress.step(f"loading {row.name} ({row.engine})")
    write_npz(file, row.sample)
    place = {"folder": str(row.folder.absolute()), "sample": str(file)}
    try:
        row.remote = Remote(
            "npufit.building.speed.candidate", "Candidate", None, **place, threads=threads
        )
        (row.first,) = row.remote.ask("times", seconds=0)
    except (WorkerError, WorkerDied) as error:
        row.note = f"it does not run: {summary(error)}"
        row.remote = row.remote.close() if row.remote else None


def _take_turns(rows: Sequence[_Row], seconds: float) -> None:
    progress.step("timing them in turns")
    end, turns = time.monotonic() + seconds * len(rows), 0
    while rows and (turns < _FEWEST_TURNS or time.monotonic() < end):
        turns += 1
        for row in rows:
            assert row.remote is not None
            times = row.remote.ask("times", seconds=min(_SECONDS_A_TURN, seconds))
            row.times += times[1:] or times  # the first finds the caches full of another's data
            row.remote.ask("rest")


def _result(row: _Row) -> Bench:
    if row.remote is None:
        return Bench(row.name, row.engine, note=row.note)
    load, peak = row.remote.ask("load_seconds"), row.remote.ask("peak_bytes")
    return _timed(row, load, row.first, row.times, peak)


def _timed(row: _Row, load: float, first: float | None, times: list[float], peak: int) -> Bench:
    low, median, high = map(float, np.percentile(times, [10, 50, 90]))
    return Bench(row.name, row.engine, load, first, median, (low, high), len(times), peak)


def _layers(row: _Row, threads: int | None) -> list[LayerTime]:
    """With the threads that it was timed with. A part whose engine tells no more is one layer."""
    progress.step("profiling its layers")
    manifest: Manifest = read_manifest(row.folder)
    settings = replace(manifest.settings, threads=threads or manifest.settings.threads)
    manifest, layers = replace(manifest, settings=settings), []
    with LoadedModel(row.folder, simulate, None, threads) as model:
        entry, tensors = model._accept(row.sample)
        for each, known in entry.parts_with_tensors(tensors):
            part, executor, feeds = each.part, each.executor, part_inputs(each.part, known)
            own = get_backend(part.engine).profile(row.folder, manifest, part, feeds)
            if not own:
                start = time.perf_counter()
                executor.run(feeds)
                own = [LayerTime(part.file, part.engine, time.perf_counter() - start)]
            layers += own
    return sorted((each for each in layers if each.seconds), key=lambda each: -each.seconds)
