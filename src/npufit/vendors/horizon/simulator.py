"""The vendor's quantized model, which stands for the `.bin` where speed matters."""

import weakref
from collections.abc import Sequence
from pathlib import Path

from npufit import progress
from npufit.backends.sdk import Environment
from npufit.backends.worker import reporting
from npufit.results import Engine, Ran
from npufit.runtime.executor import Executor
from npufit.runtime.manifest import SIMULATOR_FOLDER, Manifest, Part
from npufit.tensors.spec import Array
from npufit.vendors.horizon.mapper import Mapper

QUANTIZED_MODEL = f"{SIMULATOR_FOLDER}/quantized.onnx"
TENSOR_NAMES = f"{SIMULATOR_FOLDER}/names.json"
_NAME = "Horizon's simulator"


class Simulator(Executor):
    engine: Engine = "simulator"
    ran: Ran = "simulator"

    def __init__(
        self, environment: Environment, model: Path, manifest: Manifest, part: Part
    ) -> None:
        self.notices: tuple[str, ...] = (
            f"this ran Horizon's quantized model (hb_mapper {environment.version}) from the "
            "bundle's sim/ folder; the .bin file itself was not executed",
        )
        progress.step(f"starting {_NAME}")
        self._mapper = Mapper(environment.python, manifest.settings, part)
        self._close = weakref.finalize(self, self._mapper.close)
        with reporting(_NAME):
            self._mapper.open(model)

    def close(self) -> None:
        self._close()

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        with reporting(_NAME):
            return self._mapper.simulate(inputs)
