"""hb_mapper's YAML, and the calibration files that it names."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from npufit.backends.boundary import calibration_feeds
from npufit.backends.protocol import Request
from npufit.errors import NpufitError, choices
from npufit.graph.work import count_operations
from npufit.runtime.manifest import SIMULATOR_FOLDER, Part, Settings
from npufit.vendors.horizon.precision import METHOD

CONFIG, MODEL = "hb_mapper.yaml", f"{SIMULATOR_FOLDER}/model.onnx"
OUTPUT_FOLDER, PREFIX = "hb_output", "model"
LEVEL, FULL_LEVEL = "optimize_level", "O3"
# Up to about here, O3 takes a second or two more than O1.
_FEW_OPERATIONS, _FEW_NODES = 10**7, 20
_OPTIONS = {
    "node_info": "model_parameters",
    **dict.fromkeys(
        ("calibration_type", "max_percentile", "per_channel", "optimization"),
        "calibration_parameters",
    ),
    **dict.fromkeys(
        ("compile_mode", "optimize_level", "core_num", "jobs", "max_time_per_fc", "debug"),
        "compiler_parameters",
    ),
}

_REPRODUCER = """
def build_and_run(model, feeds):
    import json, subprocess
    from horizon_tc_ui import HB_ONNXRuntime

    for place, array in enumerate(feeds.values()):
        Path(f"cal{{place}}").mkdir()
        array.tofile(f"cal{{place}}/0.bin")
    config = {sections!r}
    config["model_parameters"]["onnx_model"] = model
    for key, value in config["input_parameters"].items():
        config["input_parameters"][key] = ";".join([value] * len(feeds))
    config["input_parameters"]["input_name"] = ";".join(feeds)
    config["calibration_parameters"].update(
        cal_data_dir=";".join(f"cal{{place}}" for place in range(len(feeds))),
        cal_data_type=";".join(array.dtype.name for array in feeds.values()),
    )
    Path("config.yaml").write_text(json.dumps(config))
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    subprocess.run("hb_mapper makertbin --model-type onnx -c config.yaml".split(), check=True)
    return HB_ONNXRuntime(model_file={quantized!r}).run_direct(None, feeds)
"""
_PLAIN_INPUT = {
    "input_type_rt": "featuremap",
    "input_layout_rt": "NCHW",
    "input_type_train": "featuremap",
    "input_layout_train": "NCHW",
    "norm_type": "no_preprocess",
}


def first_level(model: ir.Model) -> str:
    """The manual asks for O3 on a board. That can take minutes, so most models get it last."""
    is_tiny = len(model.graph) <= _FEW_NODES and count_operations(model.graph) <= _FEW_OPERATIONS
    return FULL_LEVEL if is_tiny else "O1"


def reproducer(settings: Settings) -> str:
    sections = _sections(settings, "O0")
    sections["input_parameters"] = _PLAIN_INPUT
    _add_options(sections, settings)
    quantized = f"{OUTPUT_FOLDER}/{PREFIX}_quantized_model.onnx"
    return _REPRODUCER.format(sections=sections, quantized=quantized)


def _sections(settings: Settings, level: str) -> dict[str, dict[str, Any]]:
    return {
        "model_parameters": {
            "onnx_model": MODEL,
            "march": settings.chip,
            "working_dir": OUTPUT_FOLDER,
            "output_model_file_prefix": PREFIX,
        },
        "input_parameters": {},
        "calibration_parameters": {"calibration_type": METHOD},
        "compiler_parameters": {"compile_mode": "latency", "optimize_level": level},
    }


def write_config(
    part: Part,
    request: Request,
    inputs: Sequence[str],
    nodes: Mapping[str, Any],
    nhwc: Collection[str],
) -> None:
    """`inputs`, `nhwc` and the keys of `nodes` are names in the model that hb_mapper gets."""
    settings = request.settings
    frames = settings.frame_places(part)
    types = ["float32" if i in frames else spec.dtype for i, spec in enumerate(part.inputs)]
    level = "O0" if request.trial_seconds and not request.times_only else first_level(request.model)
    sections = _sections(settings, level)
    sections["input_parameters"] = {
        "input_name": ";".join(inputs),
        **_input_parameters(part, request, [name in nhwc for name in inputs]),
    }
    sections["calibration_parameters"] |= {
        "cal_data_dir": ";".join(_write_calibration(part, request)),
        "cal_data_type": ";".join(types),
    }
    if nodes:
        sections["model_parameters"]["node_info"] = nodes
    _add_options(sections, settings)
    (request.folder / CONFIG).write_text(_yaml(sections), encoding="utf-8")


def _add_options(sections: Mapping[str, dict[str, Any]], settings: Settings) -> None:
    for key, value in settings.vendor_options.items():
        if key not in _OPTIONS:
            raise NpufitError(f"--vendor-option cannot set {key!r}. {choices(key, _OPTIONS, 20)}")
        own = sections[_OPTIONS[key]].get(key)
        both_tables = isinstance(own, dict) and isinstance(value, dict)
        sections[_OPTIONS[key]][key] = own | value if both_tables else value


def _input_parameters(part: Part, request: Request, nhwc: Sequence[bool]) -> dict[str, str]:
    rows = [_PLAIN_INPUT] * len(part.inputs)
    if camera := request.settings.compiled_camera:
        # "regular" is BT.601 over the full range, for NV12, and the one choice for the others.
        plain = _PLAIN_INPUT | {"input_space_and_range": "regular"}
        rows = [plain | {"mean_value": "None", "scale_value": "None"}] * len(part.inputs)
        for place in request.settings.frame_places(part):
            rows[place] = plain | {
                "input_type_rt": "nv12" if camera.takes_nv12 else camera.compiled_order,
                "input_space_and_range": "bt601_video"
                if camera.format == "nv12-video"
                else "regular",
                "input_layout_rt": "NHWC",
                "input_type_train": camera.compiled_order,
                "norm_type": "data_mean_and_scale",
                "mean_value": " ".join(map(str, camera.in_compiled_order(camera.mean))),
                "scale_value": " ".join(str(1 / s) for s in camera.in_compiled_order(camera.std)),
            }
    layouts = dict.fromkeys(("input_layout_rt", "input_layout_train"), "NHWC")
    rows = [row | layouts if last else row for row, last in zip(rows, nhwc, strict=True)]
    return {key: ";".join(row[key] for row in rows) for key in rows[0]}


def _write_calibration(part: Part, request: Request) -> list[str]:
    folders = [f"{SIMULATOR_FOLDER}/calibration-{place}" for place in range(len(part.inputs))]
    for index, feed in enumerate(calibration_feeds(part, request)):
        for folder, array in zip(folders, feed, strict=True):
            (request.folder / folder).mkdir(exist_ok=True)
            array.tofile(request.folder / folder / f"{index:03}.bin")
    return folders


def _yaml(sections: Mapping[str, Mapping[str, Any]]) -> str:
    """JSON values are YAML values too."""
    lines = ["# hb_mapper makertbin --model-type onnx -c " + CONFIG]
    for section, entries in sections.items():
        lines += [f"{section}:", *(f"  {key}: {json.dumps(v)}" for key, v in entries.items())]
    return "\n".join(lines) + "\n"
