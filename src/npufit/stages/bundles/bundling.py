"""Completing a bundle, and putting it in place without losing anything."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from npufit.backends.protocol import Compilation
from npufit.errors import NpufitError
from npufit.files import replace_folder, sha256
from npufit.model.graph import specs_of
from npufit.report.c_header import c_header
from npufit.results import BuildResult, Comparison
from npufit.runtime.manifest import (
    COMMANDS,
    HEADER,
    MANIFEST,
    REPORT,
    TUNING,
    Manifest,
    read_manifest,
)
from npufit.runtime.stored_sample import write_sample
from npufit.stages.given.evidence import Evidence
from npufit.stages.given.source import Source
from npufit.stages.given.target import Target
from npufit.tensors.compare import TOLERANCES, compare
from npufit.tensors.guard import guard, worst
from npufit.version import __version__


def require_replaceable(bundle: Path, inputs: Iterable[Path]) -> None:
    if bundle.exists() and not bundle.is_dir():
        raise NpufitError(f"{bundle} is a file, and a bundle is a folder. Choose another -o.")
    if Path.cwd().is_relative_to(bundle.resolve()):
        raise NpufitError(f"{bundle} holds the working folder. Give -o a new folder's name.")
    if not bundle.exists() or not any(bundle.iterdir()):
        return
    try:
        own = {MANIFEST, REPORT, *read_manifest(bundle).files}
    except NpufitError:
        known = " that this npufit can read" * (bundle / MANIFEST).exists()
        raise NpufitError(
            f"{bundle} is not a bundle{known}, so it is not replaced. Choose another -o."
        ) from None
    for path in inputs:
        if path.resolve().is_relative_to(bundle.resolve()):
            raise NpufitError(f"the input {path} lies in {bundle}. Choose another -o.")
    if foreign := sorted(set(_files_in(bundle)) - own):
        raise NpufitError(
            f"{bundle} holds {foreign[0]}, which a new build would delete. Move it, or choose "
            "another -o."
        )


def _files_in(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in files)


def file_hashes(folder: Path) -> dict[str, str]:
    return {name: sha256(folder / name) for name in _files_in(folder) if name != MANIFEST}


def complete_bundle(
    folder: Path,
    built: Compilation,
    source: Source,
    target: Target,
    evidence: Evidence,
    build: BuildResult,
) -> None:
    """Adds the sample, the C header and the manifest to the part's files."""
    assert built.part is not None
    last = build.comparisons[-1]
    index, tolerance = _sample_to_store(built, evidence, last, target.settings.precision)
    write_sample(folder, evidence.samples[index], evidence.answers[index])
    graph = source.as_given.graph
    if built.raw_outputs:
        places = {spec.name: place for place, spec in enumerate(built.part.outputs)}
        text = c_header(Path(source.name).stem, {}, built.raw_outputs, built.tail, places)
        (folder / HEADER).write_text(text, encoding="utf-8")
    if build.commands:
        script = "\n".join(["#!/bin/sh", "set -e", *build.commands, ""])
        (folder / COMMANDS).write_text(script, encoding="utf-8")
    if build.tuning:
        (folder / TUNING).write_text(json.dumps(asdict(build.tuning), indent=2), encoding="utf-8")
    Manifest(
        npufit_version=__version__,
        source={"file": source.name, "sha256": sha256(*source.files)},
        target=target.profile.name,
        toolkit=target.installed if build.compiled else None,
        compiled=build.compiled,
        settings=target.settings,
        inputs=specs_of(graph.inputs),
        outputs=specs_of(graph.outputs),
        parts=(*built.earlier, built.part),
        tolerance=tolerance,
        verification=[asdict(comparison) for comparison in build.comparisons],
        files=file_hashes(folder),
        raw_outputs=dict(built.raw_outputs),
        tail=dict(built.tail),
    ).write(folder)


def _sample_to_store(
    built: Compilation, evidence: Evidence, last: Comparison, precision: str
) -> tuple[int, float]:
    """`verify` has one sample only, so it gets the one that agrees best without the others."""
    judge = guard if precision == "int8" else compare
    errors = [
        worst(judge([answer], [result], last.tolerance, last.engine))
        for answer, result in zip(evidence.answers, built.outputs, strict=False)
    ]
    index = errors.index(min(errors)) if errors else 0
    if evidence.metric is None or not errors:
        return index, last.tolerance
    # The user's budget is in the units of a function that the board does not have.
    return index, max(TOLERANCES[precision], 2 * errors[index])


def publish(folder: Path, bundle: Path) -> None:
    require_replaceable(bundle, ())
    replace_folder(folder, bundle)
