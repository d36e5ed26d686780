"""Which C engine runs each part, and the files that it needs."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from npufit.errors import NpufitError
from npufit.exporting import text
from npufit.exporting.plain_c import plain_c
from npufit.runtime.loaded import vendor_of
from npufit.runtime.manifest import Manifest, Part
from npufit.runtime.saturation import has_small_sums
from npufit.tensors.raw import View

C_FOLDER = Path(__file__).with_name("c")
_FIXES = {
    "tvm": "Build the bundle with --engine onnxruntime, and without --tune.",
    "cuda": "Build the bundle for cpu, or use it from Python.",
}


@dataclass(frozen=True)
class CPart:
    # The C engine is npufit_ENGINE, in these files.
    engine: str
    sources: list[Path]
    # In the folder `model`.
    file: str | None = None
    # What the file calls its inputs and then its outputs.
    names: list[str] = field(default_factory=list)
    # C that defines `part_N_settings`, or declares what `code` defines.
    settings: str | None = None
    code: str | None = None
    notice: str | None = None


def c_part(bundle: Path, manifest: Manifest, part: Part, name: str, *, plain: bool) -> CPart:
    """`name` is the C name of its settings."""
    file = manifest.checked_file(bundle, part.file)
    names = [spec.name for spec in (*part.inputs, *part.outputs)]
    if (vendor := vendor_of(part)) and vendor.c_folder:
        sources = sorted(path for path in vendor.c_folder.iterdir() if path.is_file())
        sources += C_FOLDER.glob("onnxruntime.*") if vendor.c_uses_onnxruntime else ()
        settings = _entries(name, vendor.c_settings(manifest.settings))
        return CPart(part.engine, sources, part.file, vendor.tensor_names(part), settings)
    if part.engine == "copy":
        sources = [*C_FOLDER.glob("copy.*")]
        return CPart("strided_copy", sources, None, names, _copy_settings(file, part, name))
    if part.engine not in ("onnxruntime", "openvino"):
        fix = _FIXES.get(part.engine, "Use the bundle from Python.")
        raise NpufitError(
            f"{part.file} runs in {part.engine}, which the C code does not support. {fix}"
        )
    if plain:
        declared, sources = f"extern const npufit_plain_part {name};", [*C_FOLDER.glob("plain.*")]
        return CPart("plain", sources, None, names, declared, plain_c(file, name))
    entries = manifest.settings.engine_options if part.engine == "onnxruntime" else {}
    if not has_small_sums(file) and _has_bytes(file):
        entries = entries | {"npufit.large_int8_sums": 1}
    notice = f"{part.file} was built for {part.engine}; in C it runs in onnxruntime"
    return CPart(
        "onnxruntime",
        [*C_FOLDER.glob("onnxruntime.*")],
        part.file,
        names,
        _entries(name, entries),
        notice=notice if part.engine != "onnxruntime" else None,
    )


def _entries(name: str, entries: Mapping[str, object]) -> str | None:
    words = [text.string(str(word)) for pair in entries.items() for word in pair]
    array = f"static const char *const {name}[] = {text.numbers([*words, 'NULL'])};"
    return array if words else None


def copy_files(bundle: Path, manifest: Manifest, parts: list[CPart], folder: Path) -> None:
    """With the weights that an ONNX file keeps beside itself."""
    names = {part.file for part in parts if part.file}
    if any(part.engine == "onnxruntime" for part in parts):
        names.update(name for name in manifest.board_files if name.endswith(".data"))
    for name in names:
        source = manifest.checked_file(bundle, name)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)


def view_of(view: View) -> str:
    shape, strides = text.numbers(view.shape), text.numbers(view.strides)
    start = f".offset = {view.offset}, .rank = {len(view.shape)}"
    return f"{{{start}, .shape = {shape}, .strides = {strides}}}"


def _has_bytes(file: Path) -> bool:
    weights = onnx.load(file, load_external_data=False).graph.initializer
    return any(weight.data_type == onnx.TensorProto.INT8 for weight in weights)


def _copy_settings(file: Path, part: Part, name: str) -> str:
    plan = json.loads(file.read_bytes())
    before = text.numbers(pad[0] for pad in plan["pads"])
    padded = text.numbers(np.sum(plan["pads"], axis=1) + np.array(part.inputs[0].static_shape))
    view = view_of(View("", plan["offset"], plan["sizes"], plan["steps"]))
    return (
        f"static const npufit_copy_part {name} = {{\n"
        f"    .before = {before},\n    .padded = {padded},\n    .view = {view},\n}};"
    )
