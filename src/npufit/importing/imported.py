"""A model of any framework as an ONNX file, with the framework itself as its reference."""

import copy
import importlib.util
import inspect
import json
import os
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from npufit import progress
from npufit.arguments import Shapes
from npufit.backends.worker import Worker, WorkerDied, WorkerError
from npufit.errors import NpufitError, summary
from npufit.files import files_under
from npufit.importing.formats import kind_of
from npufit.importing.pytorch_job import Exported
from npufit.tensors.archive import read_arrays
from npufit.tensors.samples import Inputs, sample_files
from npufit.tensors.spec import Sample, as_array

_NEEDS = {"tensorflow": ("tensorflow", "tf2onnx"), "torch": ("torch", "onnxscript")}


@dataclass(frozen=True)
class Framework:
    name: str
    run: Callable[[Sample], Sample]
    # A TensorFlow graph's own devices by node, and its colocation groups.
    pins: dict[str, str] = field(default_factory=dict)
    groups: Sequence[Sequence[str]] = ()
    # What the user calls some of the ONNX file's tensors.
    names: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Imported:
    name: str
    onnx: Path
    # What the user gave, if it is not the ONNX file.
    files: tuple[Path, ...] = ()
    framework: Framework | None = None


def import_model(
    model: object, shapes: Shapes | None, outputs: Sequence[str], inputs: Inputs | None
) -> Imported:
    if not isinstance(model, str | os.PathLike):
        return _from_module(model, shapes, inputs)
    kind, path = kind_of(Path(model))
    if kind == "onnx":
        return Imported(path.name, path)
    extra, name = ("torch", "PyTorch") if kind == "pt2" else ("tensorflow", "TensorFlow")
    _require_extra(extra, f"{path} is a {name} model")
    progress.step(f"converting it from {name}")
    job = Worker(Path(sys.executable), Path(__file__).with_name(f"{name.lower()}_job.py"))
    run = partial(_run_in_worker, job, name)
    weakref.finalize(run, job.close)  # the ONNX file in its folder lasts as long as `run` does
    sizes = {key: [*map(int, shape)] for key, shape in (shapes or {}).items()}
    try:
        job.call(
            "convert",
            file=str(path.absolute()),
            kind=kind,
            shapes=sizes,
            outputs=[*outputs],
            paths=sys.path,
        )
    except (WorkerError, WorkerDied) as error:
        fix = f" Check that it loads in this version of {name}, and save it again."
        fix *= getattr(error, "kind", None) != "Mistake"
        raise NpufitError(f"cannot convert {path}: {summary(error).rstrip('.')}.{fix}") from error
    facts = json.loads((job.folder / "facts.json").read_bytes())
    groups = [[leader, *rest] for leader, rest in facts.get("groups", {}).items()]
    framework = Framework(name, run, facts.get("pins", {}), groups, facts.get("names", {}))
    return Imported(
        path.resolve().name, job.folder / "model.onnx", (*files_under(path),), framework
    )


def _require_extra(extra: str, subject: str) -> None:
    if missing := [module for module in _NEEDS[extra] if importlib.util.find_spec(module) is None]:
        raise NpufitError(
            f"{subject}, and {missing[0]} is not installed. Install the extra npufit[{extra}]: "
            f"in npufit's clone, pip install '.[{extra}]'"
        )


def _run_in_worker(job: Worker, framework: str, sample: Sample) -> Sample:
    try:
        arrays = job.run([*sample.values()], names=[*sample])
    except (WorkerError, WorkerDied) as error:
        raise NpufitError(f"{framework}: {summary(error)}") from error
    return dict(zip(json.loads((job.folder / "out.json").read_bytes()), arrays, strict=True))


def _from_module(model: Any, shapes: Shapes | None, inputs: Inputs | None) -> Imported:
    torch, name = sys.modules.get("torch"), type(model).__name__
    if torch is None or not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        raise NpufitError(f"the model is a {name}. Give a model's path, or a torch.nn.Module.")
    _require_extra("torch", "the model is a PyTorch module")
    progress.step("converting it from PyTorch")
    scratch = tempfile.TemporaryDirectory(prefix="npufit-")
    file = Path(scratch.name) / "model.onnx"
    examples = _examples(model, shapes, inputs) if isinstance(model, torch.nn.Module) else {}
    try:
        with warnings.catch_warnings(), progress.silenced("torch.onnx"):
            warnings.simplefilter("ignore")
            if examples:
                # A copy, as the user's module stays in its own mode and on its own device.
                module = copy.deepcopy(model).cpu().eval()
                model = torch.export.export(
                    module, (), {n: torch.tensor(a) for n, a in examples.items()}
                )
            exported = Exported(model, file)
    except Exception as error:  # its errors share no base class
        raise NpufitError(
            f"PyTorch cannot export {name}: {summary(error)}. Make torch.export.export work on it."
        ) from error
    weakref.finalize(exported, scratch.cleanup)
    return Imported(name, file, (), Framework("PyTorch", exported.run))


def _examples(module: Any, shapes: Shapes | None, inputs: Inputs | None) -> Sample:
    """Arrays for the parameters of `forward`, from the first sample or else from the shapes."""
    names = [*inspect.signature(module.forward).parameters]
    first: Any = inputs[0] if isinstance(inputs, list | tuple) and inputs else inputs
    if isinstance(first, str | os.PathLike):
        files = [file for file in sample_files(first) if file.suffix in (".npy", ".npz")]
        first = read_arrays(files[0]) if files else None
    if first is not None and not hasattr(first, "items"):
        first = {names[0]: first}
    arrays = {name: as_array(array) for name, array in (first or {}).items()}
    for name, sizes in (shapes or {}).items():
        arrays[name] = np.zeros(sizes, arrays[name].dtype if name in arrays else np.float32)
    if not arrays or not {*arrays} <= {*names}:
        raise NpufitError(
            f"a module needs inputs or shapes, by the names of forward's "
            f"parameters ({', '.join(names)}), as inputs={{{names[0]!r}: array}}."
        )
    return {n: a.astype(np.float32) if a.dtype == np.float64 else a for n, a in arrays.items()}
