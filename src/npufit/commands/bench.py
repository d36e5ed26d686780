"""`npufit bench`."""

import math
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from npufit import progress
from npufit.analysis.random_samples import seeded_samples
from npufit.arguments import Shapes
from npufit.backends.protocol import get_backend
from npufit.backends.simulating import simulate
from npufit.backends.worker import WorkerDied, WorkerError
from npufit.building.bundle.originals import original_of
from npufit.building.search.engines import UNTOUCHED, EngineBuild, EngineChoice, installed_engines
from npufit.building.speed.stopwatch import SECONDS_A_TURN, Stopwatch, take_turns
from npufit.commands.build import build
from npufit.errors import NpufitError, summary
from npufit.files import StrPath
from npufit.importing.source import open_source
from npufit.job.target import choose_target
from npufit.options import Options
from npufit.profiles.load import load_profile
from npufit.reference.original import Original
from npufit.reference.samples import real_samples
from npufit.remote.boards.board import connected
from npufit.runtime.executor import part_inputs
from npufit.runtime.loaded import LoadedModel, require_threads, runs_here
from npufit.runtime.manifest import MANIFEST, Manifest, read_manifest
from npufit.runtime.stored_sample import read_sample
from npufit.tensors.samples import Inputs, read_samples
from npufit.tensors.spec import Sample
from npufit.timings import Bench, BenchResult, LayerTime
from npufit.transforms.rewrites.fast_forms.slow_layers import SLOW_LAYER

_FEWEST_TURNS, _ANY_ERROR = 2, 1000.0
_OF_ONE_TOKEN = "the time of a bundle with --max-length is that of one token"


@dataclass(eq=False)
class _Row:
    name: str
    engine: str
    folder: Path
    sample: Sample
    # Why it has no times.
    note: str | None = None
    stopwatch: Stopwatch | None = None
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
    With `on`, the bundles are timed on that board. A model is then built for the first bundle's
    target, without the forms for speed.
    """
    options = Options.of(locals())
    require_threads(threads)
    if not 0 < seconds < math.inf:
        raise NpufitError(f"--seconds is {seconds}. Give a number such as 3.")
    paths = [Path(g) for g in ([models] if isinstance(models, str | os.PathLike) else models)]
    bundles = [given for given in paths if (given / MANIFEST).exists()]
    originals, notices = [given for given in paths if given not in bundles], []
    rows = [_of_bundle(bundle, inputs) for bundle in bundles]
    if bundles and shapes and inputs is None:
        raise NpufitError("--shape is for models. To time a bundle on other sizes, give --inputs.")
    if on is not None:
        if engine or not bundles:
            raise NpufitError("--on needs a bundle. Build each model first, with its --engine.")
        with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
            for number, path in enumerate(originals):
                rows.append(_in_plain_form(path, rows[0], Path(scratch, str(number))))
            return _on_board(on, rows, threads, seconds)
    for path in originals:
        if not path.is_file() and not (path / "saved_model.pb").exists():
            raise NpufitError(f"{path} is neither a bundle nor a model. Give one of those.")
    if any(read_manifest(bundle).cache for bundle in bundles):
        notices.append(_OF_ONE_TOKEN)
    elif bundles and not originals:
        originals = [*dict.fromkeys(filter(None, map(original_of, bundles)))]
        if not originals:
            notices.append("give the original model too, to see each engine's time for it")
    if bundles and threads is None:
        threads = read_manifest(bundles[0]).settings.threads
    with ExitStack() as stack:
        for path in originals:
            samples = [row.sample for row in rows]
            rows += _of_model(path, options.updated(threads=threads), samples, stack)
        for row in rows:
            _start(row, threads, stack)
        _time_in_turns([row for row in rows if row.stopwatch], seconds)
        results = tuple(map(_result, rows))
        timed = [row for row in rows if row.times]
        layers = _layers(timed[0], threads) if timed else []
    for path in () if timed else originals:  # no engine runs it, and this says why
        Original(open_source(path, load_profile("cpu"), options))
    if layers:
        notices.append(f"the layers are those of {timed[0].name} in {timed[0].engine}")
    notices.append(f"threads: {threads or 'all'}; the load time includes importing the engine")
    profiled = timed[0].name if timed else None
    return BenchResult(True, results, profiled, tuple(layers), tuple(notices))


def _of_bundle(folder: Path, inputs: Inputs | None) -> _Row:
    manifest = read_manifest(folder)
    given = inputs is not None and next(
        read_samples(inputs, manifest.sample_specs, manifest.settings.camera)
    )
    engines = "+".join(dict.fromkeys(part.engine for part in manifest.parts))
    note = None
    if not all(runs_here(part, manifest.settings) for part in manifest.parts):
        note = (
            f"not timed: here it is simulated, which says nothing of {manifest.target}'s speed; "
            "to time it on a board, give --on"
        )
    return _Row(str(folder), engines, folder, given or read_sample(folder).inputs, note)


def _in_plain_form(model: Path, like: _Row, folder: Path) -> _Row:
    """Only its time counts, so one sample gives int8 its scales, and its answers may differ."""
    manifest = read_manifest(like.folder)
    settings, by_hand = (
        manifest.settings,
        f"Build it with --disable-rule {SLOW_LAYER}, and give both",
    )
    wrapped = manifest.state or manifest.cache or manifest.noise or manifest.constants
    if wrapped or settings.compiled_camera or len(manifest.entries) > 1:
        raise NpufitError(f"bench does not know the options of {like.name}. {by_hand} bundles.")
    built = build(
        model,
        manifest.target,
        folder,
        inputs=[like.sample],
        outputs=[spec.name for spec in manifest.outputs],
        precision=settings.precision,
        toolkit=settings.toolkit,
        vendor_options=settings.vendor_options,
        raw_outputs=settings.raw_outputs,
        tolerance=_ANY_ERROR,
        repair=False,
        disable_rules=[SLOW_LAYER],
    )
    if not built.bundle:
        raise NpufitError(f"{model} gets no bundle in its plain form. {by_hand} bundles.")
    return replace(_of_bundle(folder, [like.sample]), name=f"{model}, plain")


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
    path: Path, options: Options, samples: Sequence[Sample], stack: ExitStack
) -> Iterator[_Row]:
    """It runs on the first of `samples` that it takes, if it has no `inputs`."""
    target, inputs = choose_target("cpu", options.target), options.reference.inputs
    target.require_compiler(optional=False)
    source = open_source(path, target.profile, options)
    graph = source.simplified.graph
    fitting = [call for call in samples if {*call} == {value.name for value in graph.inputs}]
    sample = (
        next(real_samples(source, inputs))
        if inputs is not None
        else [*fitting, *seeded_samples(graph, 1)][0]
    )
    for name in installed_engines(target):
        progress.step(f"preparing {source.name} for {name}")
        model = source.as_given
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="npufit-")))
        if get_backend(name).needs_static_shapes:
            pinned = {key: array.shape for key, array in sample.items()}
            model = open_source(path, target.profile, Options().updated(shapes=pinned)).simplified
        own = EngineBuild(model, EngineChoice(name, UNTOUCHED).target(target), folder)
        if (built := own.compile()).part:
            stack.enter_context(own.as_bundle())
        note = None if built.part else built.findings[0].message
        yield _Row(source.name, name, folder, sample, note)


def _start(row: _Row, threads: int | None, stack: ExitStack) -> None:
    if row.note:
        return
    progress.step(f"loading {row.name} ({row.engine})")
    try:
        row.stopwatch = stack.enter_context(closing(Stopwatch(row.folder, row.sample, threads)))
    except (WorkerError, WorkerDied) as error:
        row.note = f"it does not run: {summary(error)}"


def _time_in_turns(rows: Sequence[_Row], seconds: float) -> None:
    def turn(row: _Row) -> None:
        assert row.stopwatch is not None
        times = row.stopwatch.ask("times", seconds=min(SECONDS_A_TURN, seconds))
        row.times += times[1:] or times  # the first finds the caches full of another's data
        row.stopwatch.ask("rest")

    progress.step("timing them in turns")
    end, number = time.monotonic() + seconds * len(rows), 0
    while rows and (number < _FEWEST_TURNS or time.monotonic() < end):
        take_turns(rows, turn, number := number + 1)


def _result(row: _Row) -> Bench:
    if (watch := row.stopwatch) is None:
        return Bench(row.name, row.engine, note=row.note)
    load, peak = watch.ask("load_seconds"), watch.ask("peak_bytes")
    return _timed(row, load, watch.first_seconds, row.times, peak)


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
        for opened, known in entry.parts_with_tensors(tensors):
            part, executor, feeds = opened.part, opened.executor, part_inputs(opened.part, known)
            own = get_backend(part.engine).profile(row.folder, manifest, part, feeds)
            if not own:
                start = time.perf_counter()
                executor.run(feeds)
                own = [LayerTime(part.file, part.engine, time.perf_counter() - start)]
            layers += own
    return sorted((layer for layer in layers if layer.seconds), key=lambda layer: -layer.seconds)
