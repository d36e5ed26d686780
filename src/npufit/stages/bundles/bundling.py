"""Completing a bundle, and putting it in place without losing anything."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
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
from npufit.stages.job.source import Source
from npufit.stages.job.target import Target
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
    build: BuildResult,
) -> Manifest:
    """Adds the C header and the manifest to the part's files, so that the bundle loads."""
    assert built.part is not None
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
    manifest = Manifest(
        npufit_version=__version__,
        source={"file": source.name, "sha256": sha256(*source.files)},
        target=target.profile.name,
        toolkit=target.installed if build.compiled else None,
        compiled=build.compiled,
        settings=target.settings,
        inputs=specs_of(graph.inputs),
        outputs=specs_of(graph.outputs),
        parts=(*built.earlier, built.part),
        tolerance=0.0,
        verification=[],
        files=file_hashes(folder),
        raw_outputs=dict(built.raw_outputs),
        tail=dict(built.tail),
    )
    manifest.write(folder)
    return manifest


def seal(
    folder: Path, manifest: Manifest, tolerance: float, comparisons: Sequence[Comparison]
) -> None:
    """Notes how the bundle was verified, and the files that this has added."""
    added = [name for name in _files_in(folder) if name not in (MANIFEST, *manifest.files)]
    files = dict(sorted((manifest.files | {n: sha256(folder / n) for n in added}).items()))
    verification = [asdict(comparison) for comparison in comparisons]
    replace(manifest, tolerance=tolerance, verification=verification, files=files).write(folder)


def publish(folder: Path, bundle: Path) -> None:
    require_replaceable(bundle, ())
    replace_folder(folder, bundle)
