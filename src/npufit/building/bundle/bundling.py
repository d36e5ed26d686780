"""Completing a bundle, and putting it in place without losing anything."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from npufit.applications.application import Application
from npufit.building.bundle.decoding import write_decoder
from npufit.building.bundle.index_part import with_index_parts
from npufit.building.bundle.pieces import Piece, domain_of
from npufit.errors import NpufitError
from npufit.files import file_hashes, files_in, replace_folder, sha256
from npufit.graph.queries import specs_of
from npufit.report.c_header import entry_header
from npufit.results import BuildResult, Comparison
from npufit.runtime.executor import is_host_engine
from npufit.runtime.manifest import (
    COMMANDS,
    HEADER,
    MANIFEST,
    REPORT,
    TUNING,
    Manifest,
    Part,
    read_manifest,
)
from npufit.runtime.program import Entry, Step, plain_layout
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
    if foreign := sorted(set(files_in(bundle)) - own):
        raise NpufitError(
            f"{bundle} holds {foreign[0]}, which a new build would delete. Move it, or choose "
            "another -o."
        )


def complete_bundle(
    folder: Path, application: Application, pieces: Sequence[Piece], build: BuildResult
) -> Manifest:
    """Adds the C header and the manifest to the parts' files, so that the bundle loads."""
    built = pieces[0].built
    if built.part and built.raw_outputs:
        entry = Entry((), (), (), dict(built.raw_outputs), dict(built.tail))
        text = entry_header(Path(application.source.name).stem, entry, built.parts)
        (folder / HEADER).write_text(text, encoding="utf-8")
    if build.commands:
        script = "\n".join(["#!/bin/sh", "set -e", *build.commands, ""])
        (folder / COMMANDS).write_text(script, encoding="utf-8")
    if build.tuning:
        (folder / TUNING).write_text(json.dumps(asdict(build.tuning), indent=2), encoding="utf-8")
    decoding = write_decoder(folder, application, pieces)
    manifest = with_index_parts(manifest_of(application, pieces, folder), pieces, folder)
    manifest = replace(manifest, decode=decoding)
    manifest = replace(manifest, files=manifest.files | file_hashes(folder, "indices*"))
    manifest.write(folder)
    return manifest


def manifest_of(application: Application, pieces: Sequence[Piece], folder: Path) -> Manifest:
    source, target, compiled = application.source, pieces[0].best.target, pieces[0].job.compiles
    parts, entries = list[Part](), list[Entry]()
    for piece in pieces:
        graph, built = piece.job.source.as_given.graph, piece.built
        steps = tuple(Step(len(parts) + place) for place in range(len(built.parts)))
        edges = specs_of(graph.inputs), specs_of(graph.outputs)
        entry = Entry(*edges, steps, dict(built.raw_outputs), dict(built.tail), piece.domain)
        entries.append(entry)
        parts += [_with_layouts(part, entry) for part in built.parts]
    manifest = Manifest(
        npufit_version=__version__,
        source={"file": source.name, "sha256": sha256(*source.files)},
        target=target.profile.name,
        toolkit=target.installed if compiled else None,
        compiled=compiled,
        settings=target.settings,
        inputs=specs_of(source.as_given.graph.inputs),
        outputs=specs_of(source.as_given.graph.outputs),
        parts=tuple(parts),
        tolerance=0.0,
        verification=[],
        files={},
        raw_outputs=entries[0].raw_outputs,
        tail=entries[0].tail,
        entries=tuple(entries),
        noise=source.noise,
        constants=source.pinned,
        domain=domain_of(pieces),
    )
    manifest = application.program(manifest, folder)
    return replace(manifest, files=file_hashes(folder))


def _with_layouts(part: Part, entry: Entry) -> Part:
    """A vendor's backend has read its own from the file."""
    if not is_host_engine(part.engine):
        return part
    inputs, outputs = (
        {spec.name: plain_layout(spec, n, raw.get(spec.name)) for n, spec in enumerate(specs)}
        for specs, raw in ((part.inputs, {}), (part.outputs, entry.raw_outputs))
    )
    return replace(part, input_layouts=inputs, output_layouts=outputs)


def seal(
    folder: Path, manifest: Manifest, tolerance: float, comparisons: Sequence[Comparison]
) -> None:
    """Notes how the bundle was verified, and the files that this has added."""
    added = [name for name in files_in(folder) if name not in (MANIFEST, *manifest.files)]
    files = dict(sorted((manifest.files | {n: sha256(folder / n) for n in added}).items()))
    verification = [asdict(comparison) for comparison in comparisons]
    replace(manifest, tolerance=tolerance, verification=verification, files=files).write(folder)


def publish(folder: Path, bundle: Path) -> None:
    require_replaceable(bundle, ())
    replace_folder(folder, bundle)
