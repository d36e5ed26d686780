"""A bundle, opened and ready to run."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy.typing as npt

from npufit.errors import NpufitError
from npufit.results import Engine
from npufit.runtime import rknn_executor
from npufit.runtime.executor import Executor, as_raw, part_inputs, with_part_outputs
from npufit.runtime.manifest import SIMULATOR_FOLDER, Manifest, Part, read_manifest
from npufit.tensors.archive import read_npz
from npufit.tensors.camera import framed, with_frame
from npufit.tensors.raw import Quantization, restore
from npufit.tensors.spec import Sample, TensorSpec, accept_sample

Simulate = Callable[[Path, Manifest, Part], Executor]


class LoadedModel:
    """Takes and gives arrays in the original model's names, shapes and types."""

    def __init__(
        self, folder: Path, simulate: Simulate, core_mask: str | None, threads: int | None
    ) -> None:
        rknn_executor.require_core_mask(core_mask)
        require_threads(threads)
        manifest = read_manifest(folder)
        if threads is not None:
            manifest = replace(manifest, settings=replace(manifest.settings, threads=threads))
        for name in manifest.files:
            # A board does without the simulator's files; the simulator checks its own.
            if not name.startswith(f"{SIMULATOR_FOLDER}/"):
                manifest.checked_file(folder, name)
        self._steps = [
            (
                part,
                _open_part(folder, manifest, part, simulate, core_mask),
                read_npz(folder / part.constants) if part.constants else {},
            )
            for part in manifest.parts
        ]
        executors = [executor for _, executor, _ in self._steps]
        self.inputs: tuple[TensorSpec, ...] = manifest.inputs
        self.outputs: tuple[TensorSpec, ...] = manifest.outputs
        self.raw_outputs: dict[str, Quantization] = manifest.raw_outputs
        self._tail, self._camera = manifest.tail, manifest.settings.camera
        self.engine: Engine = next(
            (each.engine for each in executors if each.engine != "onnxruntime"), "onnxruntime"
        )
        notices = [notice for executor in executors for notice in executor.notices]
        if any(part.engine == "rknn" for part in manifest.parts):
            notices += rknn_executor.dump_notices()
        if not manifest.compiled:
            notices.append(
                f"this bundle is not compiled for {manifest.target}: its ONNX runs in onnxruntime"
            )
        self.notices: tuple[str, ...] = tuple(dict.fromkeys(notices))

    def run(self, inputs: Mapping[str, npt.ArrayLike], *, raw: bool = False) -> Sample:
        """With `raw`, the integers of a --raw-outputs build, by their names in `raw_outputs`."""
        if raw and not self.raw_outputs:
            raise NpufitError("this bundle has no raw outputs. Build it with --raw-outputs.")
        tensors = self._through_parts(inputs)
        if raw:
            return {spec.name: tensors[spec.name] for spec in self._steps[-1][0].outputs}
        return restore(tensors, self.raw_outputs, self._tail, self.outputs)

    def _through_parts(self, inputs: Mapping[str, npt.ArrayLike]) -> Sample:
        """Every tensor that goes into a part or comes out of one."""
        if not self._steps:
            raise NpufitError("this model is closed. Load it again.")
        if not isinstance(inputs, Mapping):
            example = ", ".join(f"{spec.name!r}: array" for spec in self.inputs)
            raise NpufitError(f"run takes arrays by input name, as in run({{{example}}}).")
        tensors = accept_sample(inputs, with_frame(self.inputs, inputs, self._camera))
        tensors = framed(tensors, self._camera)
        for part, executor, constants in self._steps:
            outputs = as_raw(part, executor.run(part_inputs(part, tensors)), self.raw_outputs)
            tensors = with_part_outputs(part, tensors, outputs, constants)
        return tensors

    def close(self) -> None:
        while self._steps:
            self._steps.pop()[1].close()

    def __enter__(self) -> "LoadedModel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def require_threads(threads: int | None) -> None:
    if threads is not None and threads < 1:
        raise NpufitError(f"--threads is {threads}. Give 1 or more, or leave it out for all cores.")


def _open_part(
    folder: Path, manifest: Manifest, part: Part, simulate: Simulate, core_mask: str | None
) -> Executor:
    if part.file not in manifest.files or part.constants not in (None, *manifest.files):
        raise NpufitError(f"the manifest of {folder} names a foreign file. Build the bundle again.")
    if part.engine in ("onnxruntime", "cuda"):
        from npufit.runtime.onnxruntime_executor import OnnxruntimeExecutor

        return OnnxruntimeExecutor(folder / part.file, part, manifest.settings)
    if part.engine == "rknn" and rknn_executor.on_board():
        frames = manifest.settings.frame_places(part)
        return rknn_executor.RknnExecutor(folder / part.file, manifest.toolkit, core_mask, frames)
    return simulate(folder, manifest, part)
