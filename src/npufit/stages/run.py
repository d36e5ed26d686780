"""`npufit.load`, `npufit run` and `npufit verify`: all that a board needs."""

import warnings
from pathlib import Path

import numpy as np

from npufit import progress
from npufit.errors import NpufitError
from npufit.files import StrPath, require_file_output, whole_file
from npufit.results import Comparison, RunResult, VerifyResult
from npufit.runtime.loaded import LoadedModel
from npufit.runtime.manifest import MANIFEST, read_manifest
from npufit.runtime.stored_sample import read_sample
from npufit.runtime.stored_standard import read_standard
from npufit.stages.bundles.dumping import record_bundle, require_dump_folder, save_dump
from npufit.stages.bundles.simulating import execute, simulate
from npufit.tensors.archive import write_npz
from npufit.tensors.compare import compare, require_tolerance
from npufit.tensors.guard import guard
from npufit.tensors.samples import Inputs, read_samples, sample_files
from npufit.tensors.spec import Sample
from npufit.verdict.judge import judge
from npufit.verdict.samples import is_telling

_SHOWS_LITTLE = "the stored sample or its answer is constant; build again with real --inputs"


def load(
    bundle: StrPath, *, core_mask: str | None = None, threads: int | None = None
) -> LoadedModel:
    """Opens a bundle: on the chip where there is one, else in the simulator, with a warning.

    `core_mask` picks the NPU's cores: "auto", "0", "1", "2", "0_1", "0_1_2" or "all".
    """
    model = LoadedModel(Path(bundle), simulate, core_mask, threads)
    for notice in model.notices:
        warnings.warn(notice, stacklevel=2)
    return model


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

    `dump` is a folder for each layer's output on the first sample.
    """
    folder, path = Path(bundle), None if output is None else Path(output)
    if path:
        own = [folder / name for name in (MANIFEST, *read_manifest(folder).files)]
        require_file_output(path, [*own, *sample_files(inputs)])
    # Reading one sample first finds most mistakes before a simulator's slow start.
    manifest = read_manifest(folder)
    first = next(read_samples(inputs, manifest.inputs, manifest.settings.camera))
    layers = None if dump is None else Path(dump)
    if layers:
        require_dump_folder(layers, [folder, *sample_files(inputs), *filter(None, [path])])
    results = []
    with LoadedModel(folder, simulate, core_mask, threads) as model:
        for index, sample in enumerate(
            read_samples(inputs, model.inputs, manifest.settings.camera)
        ):
            progress.step(f"running sample {index + 1}")
            results.append(model.run(sample, raw=raw))
        if layers:
            save_dump(layers, record_bundle(folder, model, first), model.engine)
    arrays = results[0] if len(results) == 1 else _stacked(results)
    if path:
        with whole_file(path) as file:
            write_npz(file, arrays)
    notices = model.notices + ("the dump is of the first sample",) * bool(layers and results[1:])
    return RunResult(True, model.engine, len(results), arrays, path, notices, layers)


def verify(
    bundle: StrPath, *, tolerance: float | None = None, core_mask: str | None = None
) -> VerifyResult:
    """Runs the bundle's stored sample here, and compares it with the original's stored answer."""
    require_tolerance(tolerance)
    folder = Path(bundle)
    manifest = read_manifest(folder)
    with LoadedModel(folder, execute, core_mask, None) as model:
        stored = read_sample(folder)
        progress.step("running the stored sample")
        results = [stored.subset(model.run(stored.inputs))]
    limit = manifest.tolerance if tolerance is None else tolerance
    if standard := read_standard(folder, manifest, stored.answer):
        outputs = judge(standard if tolerance is None else standard.within(tolerance), results)
    else:
        int8 = manifest.compiled and manifest.settings.precision == "int8"
        measure = guard if int8 else compare
        outputs = list(measure([stored.answer], results, limit, model.engine).outputs)
    ok = all(each.agrees for each in outputs)
    comparison = Comparison(ok, "built", model.engine, limit, 1, tuple(outputs), model.ran)
    telling = is_telling(stored.inputs, stored.answer)
    notices = model.notices + (_SHOWS_LITTLE,) * (not telling)
    verified = ok and telling and model.ran != "stand-in"
    return VerifyResult(ok, manifest.target, (comparison,), notices, verified)


def _stacked(results: list[Sample]) -> Sample:
    try:
        return {name: np.stack([result[name] for result in results]) for name in results[0]}
    except ValueError as error:
        raise NpufitError(
            "the samples give outputs of different shapes, which one file cannot stack. "
            "Run them one at a time."
        ) from error
