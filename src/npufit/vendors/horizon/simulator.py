"""The vendor's quantized model, which stands for the `.bin` where speed matters."""

from pathlib import Path

from npufit import progress
from npufit.backends.sdk import Environment
from npufit.backends.simulator import Simulator
from npufit.runtime.manifest import SIMULATOR_FOLDER, Manifest, Part
from npufit.vendors.horizon.mapper import Mapper

QUANTIZED_MODEL = f"{SIMULATOR_FOLDER}/quantized.onnx"
TENSOR_NAMES = f"{SIMULATOR_FOLDER}/names.json"
_NAME = "Horizon's simulator"


class HorizonSimulator(Simulator):
    def __init__(
        self, environment: Environment, model: Path, manifest: Manifest, part: Part
    ) -> None:
        self.notices: tuple[str, ...] = (
            f"this ran Horizon's quantized model (hb_mapper {environment.version}) from the "
            "bundle's sim/ folder; the .bin file itself was not executed",
        )
        progress.step(f"starting {_NAME}")
        super().__init__(mapper := Mapper(environment.python, manifest.settings, part), _NAME)
        with self.reporting():
            mapper.open(model)
