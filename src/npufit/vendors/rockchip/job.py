"""The calls to rknn-toolkit2. This runs in its environment, and imports nothing of npufit."""

import inspect
import json
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from rknn.api import RKNN
from ruamel.yaml import YAML

# The toolkit imports these late, which would take most of the time of each small build.
for _module in filter(find_spec, ("onnxruntime", "pkg_resources")):
    import_module(_module)

_ADDED_ENDING = re.compile(r"([-_](rs|tp|int8|mm|conv|sw))+$")
_DEBUG_COPY = re.compile(r"check\d+_\w+\.onnx")
_save = onnx.save


def _save_unless_for_debugging(model: Any, file: Any, *rest: Any, **options: Any) -> None:
    """Only a verbose build lists its layers, but it also saves the model after each pass."""
    if not _DEBUG_COPY.fullmatch(str(file)):
        _save(model, file, *rest, **options)


onnx.save = _save_unless_for_debugging  # type: ignore[assignment]


class UnknownOption(Exception):
    """The message is the name, then the names that the toolkit takes."""


class RknnJob:
    def configure(self, chip: str, options: dict[str, Any]) -> None:
        parameters = inspect.signature(RKNN.config).parameters.values()
        known = [
            parameter.name for parameter in parameters if parameter.default is not parameter.empty
        ]
        known.append("disable_rules")  # documented, but not in the signature
        for name in options:
            if name not in known:
                raise UnknownOption(" ".join([name, *known]))
        self._rknn = RKNN(verbose=True)
        _succeed("config", self._rknn.config(target_platform=chip, **options))

    def build(self, model: str, dataset: str | None) -> None:
        _succeed("load_onnx", self._rknn.load_onnx(model))
        _succeed("build", self._rknn.build(do_quantization=bool(dataset), dataset=dataset))

    def _calibrate(self, model: str, dataset: str) -> Path:
        """The first step of hybrid quantization is the one call that tells the scales."""
        _succeed("load_onnx", self._rknn.load_onnx(model))
        _succeed("hybrid_quantization_step1", self._rknn.hybrid_quantization_step1(dataset))
        return next(Path().glob("*.quantization.cfg"))

    def write_scales(self, model: str, dataset: str, file: str) -> None:
        table = YAML(typ="safe").load(self._calibrate(model, dataset))
        Path(file).write_text(json.dumps(table["quantize_parameters"]))

    def build_hybrid(self, model: str, dataset: str, kept: dict[str, str]) -> None:
        file = self._calibrate(model, dataset)
        yaml = YAML(typ="safe")  # the default type rounds the floats, and then they are refused
        table = yaml.load(file)
        # Its layers have swallowed some tensors, and renamed others.
        table["custom_quantize_layers"] = {
            name: dtype
            for name in table["quantize_parameters"]
            if (dtype := kept.get(name) or kept.get(_ADDED_ENDING.sub("", name)))
        }
        yaml.dump(table, file)
        parts = (file.name.replace("quantization.cfg", ending) for ending in ("model", "data"))
        self._rknn = RKNN(verbose=True)
        _succeed(
            "hybrid_quantization_step2", self._rknn.hybrid_quantization_step2(*parts, str(file))
        )

    def export(self, file: str) -> None:
        _succeed("export_rknn", self._rknn.export_rknn(file))

    def start_simulator(self) -> None:
        _succeed("init_runtime", self._rknn.init_runtime())

    def analyse(self, inputs: list[str], folder: str) -> None:
        _succeed("accuracy_analysis", self._rknn.accuracy_analysis(inputs, output_dir=folder))

    def simulate(self, inputs: str, outputs: str) -> None:
        with np.load(inputs) as archive:
            arrays = [archive[name] for name in archive.files]
        np.savez(outputs, *self._rknn.inference(arrays, data_format=["nchw"] * len(arrays)))


def _succeed(call: str, status: int | None) -> None:
    if status:
        raise RuntimeError(f"{call} returned {status}")


JOB = RknnJob
