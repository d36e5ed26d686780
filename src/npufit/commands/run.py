"""`npufit.load`, `npufit run` and `npufit verify`: all that a board needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from npufit import progress
from npufit.backends.simulating import execute, simulate
from npufit.building.bundle.dumping import record_bundle, require_dump_folder, save_dump
from npufit.errors import NpufitError
from npufit.files import StrPath, require_file_output, whole_file
from npufit.remote.boards.agent import Runs, run_streams
from npufit.results import Comparison, RunResult, VerifyResult
from npufit.runtime.cache import Cache, by_token
from npufit.runtime.loaded import LoadedModel
from npufit.runtime.manifest import MANIFEST, Manifest, read_manifest
from npufit.runtime.stored_criteria import read_criteria
from npufit.runtime.stored_sample import StoredSample, are_informative, read_streams
from npufit.tensors.archive import write_npz
from npufit.tensors.compare import require_tolerance
from npufit.tensors.samples import Inputs, read_samples, sample_files, sample_notices
from npufit.tensors.sizes import labels
from npufit.tensors.spec import Sample
from npufit.verdict.judge import judge
from npufit.verdict.samples import SHOWS_LITTLE


def run(
    bundle: StrPath,
    inputs: Inputs,
    output: StrPath | None = None,
    *,
    core_mask: str | None = None,
    threads: int | None = None,
    raw: bool = False,
    dump: StrPath | None = None,
) -> RunResult:
    """Runs a bundle on samples. With several, each output gains a first axis that counts them.

    For a bundle with state, the samples are the steps of one stream.
    `dump` is a folder for each layer's output on the first sample.
    """
    folder, path = Path(bundle), None if output is None else Path(output)
    manifest = read_manifest(folder)
    if path:
        own = [folder / name for name in (MANIFEST, *manifest.files)]
        require_file_output(path, [*own, *sample_files(inputs)])
    # Reading one sample first finds most mistakes before a simulator's slow start.
    specs, camera = manifest.sample_specs, manifest.settings.camera
    first = next(read_samples(inputs, specs, camera))
    layers = None if dump is None else Path(dump)
    if layers and manifest.cache:
        raise NpufitError("--dump does not work with a bundle of --max-length. Leave it out.")
    if layers:
        require_dump_folder(layers, [folder, *sample_files(inputs), *filter(None, [path])])
    results = []
    # A dump is how the layer behind a NaN is found.
    with LoadedModel(folder, simulate, core_mask, threads, refuses_nan=not layers) as model:
        stream, state = model.stream(), {s.input for s in manifest.state}
        state.update(manifest.cache.pairs if manifest.cache else ())
        for index, sample in enumerate(read_samples(inputs, specs, camera)):
            progress.step(f"running sample {index + 1}")
            # Only the first sample's state counts.
            step = {name: array for name, array in sample.items() if not index or name not in state}
            results.append(model.run(sample, raw=True) if raw else stream.run(step))
        if layers:
            save_dump(layers, record_bundle(folder, model, first), model.engine)
    arrays = results[0] if len(results) == 1 else _stacked(results, manifest.cache)
    if path:
        with whole_file(path) as file:
            write_npz(file, arrays)
    of_the_dump = ["the dump was made from the first sample"] if layers and results[1:] else []
    notices = (*model.notices, *of_the_dump, *sample_notices(inputs, camera))
    return RunResult(True, model.engine, len(results), arrays, path, notices, layers)


def verify(
    bundle: StrPath,
    *,
    tolerance: float | None = None,
    core_mask: str | None = None,
    on: str | None = None,
) -> VerifyResult:
    """Runs the bundle's stored sample, and compares it with the original's stored answer.

    With `on`, such as "ssh://root@board" or "adb://", it runs there. After a difference, the
    board's layers are fetched into the folder BUNDLE.dump, and `first` is the first wrong one.
    """
    require_tolerance(tolerance)
    folder = Path(bundle)
    manifest = read_manifest(folder)
    stored = read_streams(folder, manifest)
    streams = [[step.inputs for step in steps] for steps in stored.values()]
    if on is None:
        with LoadedModel(folder, execute, core_mask, None) as model:
            progress.step("running the stored sample")
            return _judged(folder, manifest, stored, run_streams(model, streams), tolerance)
    # A board itself has neither of these.
    from npufit.remote.boards.board import connected
    from npufit.remote.boards.locating import with_first_fault

    with connected(on) as board:
        board.copy(folder, manifest)
        progress.step(f"running the stored sample on {on}")
        runs = Runs(**board.ask("run", streams=streams, core_mask=core_mask))
        runs = runs if runs.ran == "stand-in" else replace(runs, ran="board")
        result = _judged(folder, manifest, stored, runs, tolerance)
        for comparison, steps in zip(result.comparisons, streams):
            if not comparison.agrees:
                return with_first_fault(result, board, folder, manifest, steps[0], core_mask)
    return result


def _judged(
    folder: Path,
    manifest: Manifest,
    stored: Mapping[str, Sequence[StoredSample]],
    runs: Runs,
    tolerance: float | None,
) -> VerifyResult:
    names = labels([entry.inputs for entry in manifest.entries]) if len(stored) > 1 else [""]
    comparisons = []
    for name, (place, steps), outputs in zip(names, stored.items(), runs.results):
        answers = [step.answer for step in steps]
        results = [step.subset(own) for step, own in zip(steps, outputs)]
        criteria = read_criteria(folder, manifest, answers, place)
        criteria = criteria if tolerance is None else criteria.within(tolerance)
        judged, limit = judge(criteria, results), criteria.tolerance
        agrees = all(output.agrees for output in judged)
        made = Comparison(agrees, "built", runs.engine, limit, len(steps), tuple(judged), runs.ran)
        made = replace(made, bounded=criteria.bounded)
        comparisons.append(replace(made, entry=name or None, streamed=len(steps) > 1))
    ok = all(comparison.agrees for comparison in comparisons)
    informative = are_informative(stored.values())
    notices = (*runs.notices, *(SHOWS_LITTLE,) * (not informative))
    verified = ok and informative and runs.ran != "stand-in"
    return VerifyResult(ok, manifest.target, tuple(comparisons), notices, verified)


def _stacked(results: list[Sample], cache: Cache | None) -> Sample:
    """Of a decoder's calls with different numbers of tokens, the first axis counts tokens."""
    if cache and len({tuple(array.shape for array in result.values()) for result in results}) > 1:
        return by_token(cache, results)
    try:
        return {name: np.stack([result[name] for result in results]) for name in results[0]}
    except ValueError as error:
        raise NpufitError(
            "the samples give outputs of different shapes, which one file cannot stack. "
            "Run them one at a time."
        ) from error
