"""`npufit export`."""

import json
from contextlib import suppress
from pathlib import Path

from npufit import progress
from npufit.compat import is_within
from npufit.errors import NpufitError
from npufit.exporting.project import INDEX, write_index, write_project
from npufit.files import StrPath, replace_folder, sha256, staging
from npufit.listings import ExportResult
from npufit.report.c_header import entry_header
from npufit.runtime.loaded import vendor_of
from npufit.runtime.manifest import Manifest, read_manifest
from npufit.runtime.runnable import require_runnable

_UNTESTED = "the C calls to the NPU follow the vendor's documents, and are untested on hardware"
_CMAKE_CACHE = "CMakeCache.txt"


def export(bundle: StrPath, output: StrPath, *, plain_c: bool | None = None) -> ExportResult:
    """Writes a bundle as a CMake project in C99: a library, its files, `verify` and `predict`.

    With `plain_c`, the CPU's parts become C code, and need no onnxruntime. That is the default
    for a chip whose system cannot have it, and for a detector's last nodes, which `predict` skips.
    """
    source, folder = Path(bundle), Path(output)
    manifest = read_manifest(source)
    _require_exportable(source, manifest)
    _require_replaceable(folder, source)
    vendors = [*filter(None, map(vendor_of, manifest.parts))]
    if plain_c is None and not all(v.has_onnxruntime(manifest.settings.chip) for v in vendors):
        plain_c = True
    progress.step("writing the C project")
    with staging(folder.resolve()) as stage:
        (made := stage / "project").mkdir()
        project = write_project(source, manifest, made, plain=plain_c)
        for number, entry in enumerate(manifest.entries):
            name = project.name + f"_entry{number}" * (len(manifest.entries) > 1)
            if entry.raw_outputs:
                header = entry_header(name, entry, manifest.parts_of(entry))
                (made / "include" / f"{name}_scales.h").write_text(header, encoding="utf-8")
        write_index(made)
        replace_folder(made, folder.resolve())
    needs = dict.fromkeys(notice for vendor in vendors for notice in vendor.c_notices)
    notices = (*project.notices, *needs, *[_UNTESTED] * bool(vendors))
    header_file = folder / "include" / f"{project.name}.h"
    variables = tuple(project.variables)
    preset = vendors[0].systems(manifest.settings.chip)[0] if vendors else None
    return ExportResult(True, folder, header_file, variables, notices, project.predicts, preset)


def _require_exportable(folder: Path, manifest: Manifest) -> None:
    require_runnable(folder, manifest)
    if not manifest.compiled and manifest.settings.chip != "cpu":
        raise NpufitError(
            f"{folder} is not compiled for {manifest.target}. Build it again without --no-compiler."
        )
    if manifest.chain:
        raise NpufitError(
            f"{folder} runs in windows, as its sizes change from call to call, and the C code "
            "cannot do that. Use it from Python, or build the model's parts of fixed size by "
            "themselves, with --shape and --outputs."
        )


def _require_replaceable(folder: Path, bundle: Path) -> None:
    """An earlier export is replaced with CMake's build folders in it, and nothing of the user's."""
    for other, what in ((bundle, "the bundle"), (Path.cwd(), "the working folder")):
        if is_within(other, folder):
            raise NpufitError(f"{folder} holds {what}. Give -o a new folder's name.")
    if is_within(folder, bundle):
        raise NpufitError(f"{folder} lies in the bundle. Give -o a folder outside it.")
    if folder.exists() and not folder.is_dir():
        raise NpufitError(f"{folder} is a file, and an export is a folder. Choose another -o.")
    own: dict[str, str] = {}
    with suppress(OSError, ValueError, LookupError, TypeError):
        own = dict(json.loads((folder / INDEX).read_bytes())["files"])
    builds = [path.parent for path in folder.glob(f"*/{_CMAKE_CACHE}")] if own else []
    for file in sorted(path for path in folder.rglob("*") if not path.is_dir()):
        name = file.relative_to(folder).as_posix()
        if (own and name == INDEX) or any(build in file.parents for build in builds):
            continue
        if name not in own or own[name] != sha256(file):
            yours = "which you have changed" if name in own else "which no export wrote"
            raise NpufitError(
                f"{folder} holds {name}, {yours}, so it is not replaced. Choose another -o."
            )
