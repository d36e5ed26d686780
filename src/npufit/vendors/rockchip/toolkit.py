"""One model in rknn-toolkit2: built, exported and simulated."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from npufit.backends.worker import Worker, WorkerError
from npufit.errors import NpufitError, choices
from npufit.runtime.manifest import Part, Settings
from npufit.tensors.dump import Recorded
from npufit.tensors.spec import Array
from npufit.vendors.rockchip.dumps import read_snapshot
from npufit.vendors.rockchip.hybrid import Hybrid, higher_precision
from npufit.vendors.rockchip.log import last_words

# Lies beside the model, and lists the files that an int8 build is calibrated on.
DATASET = "dataset.txt"
JOB_SCRIPT = Path(__file__).with_name("job.py")


class Toolkit(Worker):
    def __init__(
        self, python: Path, settings: Settings, part: Part, timeout: float | None = None
    ) -> None:
        super().__init__(python, JOB_SCRIPT, timeout)
        self._settings, self._part = settings, part
        self._frames = settings.frame_places(part)

    def build(self, model: Path) -> None:
        hybrid = Hybrid.beside(model)
        self._configure(hybrid)
        source, dataset = str(model.absolute()), str(model.with_name(DATASET).absolute())
        if hybrid and (hybrid.tensors or hybrid.ranges):
            dtype = higher_precision(self._settings.chip).replace("fp", "float")
            kept = dict.fromkeys(hybrid.tensors, dtype)
            self.call(
                "build_hybrid", model=source, dataset=dataset, kept=kept, ranges=hybrid.ranges
            )
        else:
            self.call("build", model=source, dataset=hybrid and dataset)

    def write_scales(self, model: Path, file: Path) -> None:
        """Of each tensor in an int8 build. It takes the place of `build`."""
        self._configure(hybrid := Hybrid.beside(model))
        paths = {"model": model, "dataset": model.with_name(DATASET), "file": file}
        files = {key: str(path.absolute()) for key, path in paths.items()}
        self.call("write_scales", ranges=hybrid.ranges if hybrid else {}, **files)

    def _normalisation(self) -> dict[str, list[list[float] | None]]:
        camera, places = self._settings.compiled_camera, range(len(self._part.inputs))
        if camera is None or not self._frames:
            return {}
        return {
            name: [camera.in_compiled_order(numbers) if i in self._frames else None for i in places]
            for name, numbers in (("mean_values", camera.mean), ("std_values", camera.std))
        }

    def _configure(self, hybrid: Hybrid | None) -> None:
        settings = self._settings
        method = {"quantized_algorithm": hybrid.method} if hybrid else {}
        if "target_platform" in settings.vendor_options:
            raise NpufitError("--vendor-option cannot set target_platform. Use --target.")
        if {"mean_values", "std_values"} & settings.vendor_options.keys():
            raise NpufitError(
                "mean_values and std_values make the build compute something other than the "
                "original. Use --input-format with --mean and --std."
            )
        try:
            self.call(
                "configure",
                chip=settings.chip,
                options=method | settings.vendor_options | self._normalisation(),
            )
        except WorkerError as error:
            if error.kind == "UnknownOption":
                name, *known = str(error).split()
                raise NpufitError(
                    f"--vendor-option: RKNN.config has no {name!r}. {choices(name, known, 50)}"
                ) from error
            reason = last_words(str(error))
            raise NpufitError(
                f"rknn-toolkit2 rejects its settings ({reason}). Correct --vendor-option, or the "
                "profile's chip."
            ) from error

    def _planar(self, inputs: Sequence[Array]) -> list[Array]:
        return [
            array.transpose(0, 3, 1, 2) if place in self._frames else array
            for place, array in enumerate(inputs)
        ]

    def dump(self, inputs: Sequence[Array]) -> list[Recorded]:
        """The layers as they are built, fusions and all."""
        names = [f"in{place}.npy" for place in range(len(inputs))]
        for name, array in zip(names, self._planar(inputs), strict=True):
            np.save(self.folder / name, array)
        self.call("analyse", inputs=names, folder="snapshot")
        return read_snapshot(self.folder / "snapshot") or []

    def simulate(self, inputs: Sequence[Array]) -> list[Array]:
        inputs = self._planar(inputs)
        if self._settings.precision == "fp16":
            inputs = [*map(_as_on_the_chip, inputs)]
        return self.run(inputs)


def _as_on_the_chip(array: Array) -> Array:
    """An fp16 model holds its inputs in fp16. The simulator would leave them in float32."""
    if array.dtype != np.float32:
        return array
    with np.errstate(over="ignore"):
        return array.astype(np.float16).astype(np.float32)
