"""The folder that `npufit export` writes."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np
import numpy.typing as npt

from npufit.bounds import Bounds
from npufit.errors import NpufitError
from npufit.exporting import text
from npufit.exporting.interface import input_members, output_members, raw_members
from npufit.exporting.parts import C_FOLDER, CPart, c_part, copy_files, view_of
from npufit.exporting.predicting import Pipeline, pipeline_of
from npufit.exporting.presets import SYSTEMS, presets_file, systems_named
from npufit.exporting.program import Program, Tensor
from npufit.exporting.sample import write_sample
from npufit.files import file_hashes
from npufit.runtime.decoder import PROGRAM, Decoder
from npufit.runtime.finite import NOT_FINITE
from npufit.runtime.loaded import vendor_of
from npufit.runtime.manifest import Manifest
from npufit.tensors.spec import Size
from npufit.version import __version__

# Lists the project's own files, so that a later export knows which it may replace.
INDEX = "npufit-export.json"
_CORE = (
    "tensor.h",
    "tensor.c",
    "engine.h",
    "engine.c",
    "program.h",
    "session.h",
    "open.c",
    "run.c",
)
# How a CMake file asks for a folder of the user's.
_SDK = re.compile(r"^ *(?:use_sdk\(|set\((?=\w+_ROOT .* CACHE ))(\w+?)(?:_ROOT)?\b", re.MULTILINE)
_HEADERS = {"plain": "plain.h", "strided_copy": "copy.h"}


@dataclass(frozen=True)
class Project:
    name: str
    variables: list[str]
    notices: list[str]
    predicts: bool


def model_name(manifest: Manifest) -> str:
    """With this ending, no function or header has the name of one of the system's."""
    stem = text.identifier(Path(manifest.source["file"]).stem, "model")
    return stem if stem.endswith("model") else f"{stem}_model"


def write_project(bundle: Path, manifest: Manifest, folder: Path, *, plain: bool | None) -> Project:
    """`plain` None: the CPU's parts become C code if `predict` skips them all."""
    name, program = model_name(manifest), Program(bundle, manifest)
    pipeline, notices = _pipeline_or_why_not(bundle, program)
    parts = _c_parts(bundle, program.manifest, name, pipeline, plain=plain)
    sources = sorted({file for p in parts for file in p.sources})
    scripts = [source for source in sources if source.suffix == ".cmake"]
    _copy([C_FOLDER / "npufit.h"], folder / "include")
    _copy([*(C_FOLDER / s for s in _CORE), *({*sources} - {*scripts})], folder / "runtime")
    _copy([C_FOLDER / "use_sdk.cmake", *scripts] if scripts else [], folder / "cmake")
    _copy([C_FOLDER / "install.cmake"], folder / "cmake")
    _copy((C_FOLDER / "verify").iterdir(), folder / "verify")
    if pipeline:
        _copy([C_FOLDER / "npufit_picture.h"], folder / "include")
        _copy((C_FOLDER / "predicting").iterdir(), folder / "runtime")
        _copy((C_FOLDER / "predict").iterdir(), folder / "predict")
    for subfolder in ("src", "model"):
        (folder / subfolder).mkdir()
    copy_files(bundle, manifest, parts, folder / "model")
    for number, tensor in enumerate(program.tensors):
        if tensor.values is not None:
            (folder / "model" / f"tensor_{number}.raw").write_bytes(tensor.values.tobytes())
    for index, part in enumerate(parts):
        if part.code:
            (folder / "src" / f"part_{index}.c").write_text(part.code, encoding="utf-8")

    uses = (_SDK.findall(script.read_text("utf-8")) for script in scripts)
    variables = [f"{sdk}_ROOT" for use in uses for sdk in use[:1]]
    export = hashlib.sha256(repr((manifest.files, plain, __version__)).encode()).hexdigest()[:16]
    runtime = sorted(path.name for path in (folder / "runtime").glob("*.c"))
    facts = {"scripts": scripts, "variables": variables, "export": export, "runtime": runtime}
    _fill(folder, name, program, parts, {**facts, "pipeline": pipeline})
    write_sample(bundle, program, pipeline, folder / "model", export)
    notices += [part.notice for part in parts if part.notice]
    return Project(name, variables, notices, pipeline is not None)


def _c_parts(
    bundle: Path, manifest: Manifest, name: str, pipeline: Pipeline | None, *, plain: bool | None
) -> list[CPart]:
    if plain is None and pipeline:
        needed = (step.part for step in pipeline.call.steps if step.part is not None)
        if all(vendor_of(manifest.parts[index]) for index in needed):
            with suppress(NpufitError):  # then only `run` needs onnxruntime
                return _c_parts(bundle, manifest, name, pipeline, plain=True)
    return [
        c_part(bundle, manifest, part, f"{name}_part_{index}", plain=bool(plain))
        for index, part in enumerate(manifest.parts)
    ]


def _pipeline_or_why_not(bundle: Path, program: Program) -> tuple[Pipeline | None, list[str]]:
    manifest = program.manifest
    if manifest.decode is None:
        return None, []
    decoder = Decoder.read(manifest.checked_file(bundle, PROGRAM).parent, manifest.decode)
    try:
        return pipeline_of(program, decoder), []
    except NpufitError as error:
        return None, [f"the project has no `predict`: {error}"]


def write_index(folder: Path) -> None:
    index = json.dumps({"files": file_hashes(folder)}, indent=2)
    (folder / INDEX).write_text(index + "\n", encoding="utf-8")


def _copy(files: Iterable[Path], folder: Path) -> None:
    for file in files:
        folder.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / file.name)


def _fill(
    folder: Path, name: str, program: Program, parts: Sequence[CPart], facts: dict[str, object]
) -> None:
    manifest = program.manifest
    settings, vendor = manifest.settings, next(filter(None, map(vendor_of, manifest.parts)), None)
    systems = systems_named(vendor.systems(settings.chip)) if vendor else SYSTEMS
    (folder / "CMakePresets.json").write_text(presets_file(systems), encoding="utf-8")
    stems = text.identifiers((tensor.spec.name for tensor in program.tensors), "tensor")
    numbers = {t: f"T_{stem.upper()}" for t, stem in zip(program.tensors, stems, strict=True)}

    def number_of(tensor: Tensor | None) -> str:
        return numbers[tensor] if tensor else "NPUFIT_NONE"

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters |= {"c_string": text.string, "comment": text.comment, "list_": text.numbers}
    templates.filters |= {"tensor": number_of, "view": view_of, "sizes": _sizes}
    templates.filters |= {"floats": _floats, "flat": np.ravel, "strides": _strides}
    templates.filters["limits"] = _limits
    templates.filters["in_"] = lambda key, mapping: mapping.get(key)
    facts |= {
        "name": name,
        "manifest": manifest,
        "program": program,
        "parts": parts,
        "engines": sorted({part.engine for part in parts}),
        "headers": sorted({_HEADERS[part.engine] for part in parts if part.engine in _HEADERS}),
        "chip": vendor.chip_name(settings) if vendor else settings.chip,
        "systems": systems,
        "switches": vendor.c_switches(settings.chip) if vendor else (),
        "cores": vendor.c_cores(settings.chip) if vendor else 1,
        "not_finite": NOT_FINITE,
        "on_npu": vendor is not None,
        "inputs": input_members(program),
        "outputs": output_members(program),
        "raw_outputs": raw_members(program),
    }
    places = {"model.h": f"include/{name}.h", "model.c": f"src/{name}.c"}
    for file in ("model.h", "model.c", "CMakeLists.txt", "README.md"):
        content = templates.get_template(f"{file}.jinja").render(facts)
        (folder / places.get(file, file)).write_text(content, encoding="utf-8")


def _sizes(shape: Sequence[Size] | None) -> str:
    if shape is None:
        return "NPUFIT_ANY, {0}"
    return f"{len(shape)}, {text.numbers(n if isinstance(n, int) else 'NPUFIT_ANY' for n in shape)}"


def _limits(bounds: Bounds) -> str:
    limits = {"-INFINITY": bounds.min, "INFINITY": bounds.max, "0": bounds.least_peak}
    numbers = (none if limit is None else repr(float(limit)) for none, limit in limits.items())
    return ", ".join([*numbers, str(int(bounds.or_zeros))])


def _floats(values: object) -> list[str]:
    return [f"{float(value):.9e}f" for value in np.ravel(np.array(values, np.float32))]


def _strides(values: npt.ArrayLike, shape: Sequence[int]) -> list[int]:
    """With which these values broadcast to that shape."""
    array = np.asarray(values, np.float32, order="C")
    strides = np.broadcast_to(array, shape).strides
    return [
        stride // array.itemsize * (size > 1) for stride, size in zip(strides, shape, strict=True)
    ]
