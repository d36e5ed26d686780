"""hb_mapper as a backend. Running a bundle needs no onnx, so the compiler loads late."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from npufit.backends import sdk
from npufit.backends.boundary import LARGEST_INT32
from npufit.backends.protocol import Backend, Compilation, Request
from npufit.kinds import Engine
from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Manifest, Part, Settings
from npufit.tensors.camera import INPUT_FORMATS
from npufit.tensors.dump import Recorded
from npufit.tensors.spec import Array
from npufit.vendors.horizon.precision import METHOD, has_int16
from npufit.vendors.horizon.recipe import RECIPE
from npufit.vendors.horizon.simulator import QUANTIZED_MODEL, HorizonSimulator

if TYPE_CHECKING:
    import onnx_ir as ir


class HorizonBackend(Backend):
    largest_integer = LARGEST_INT32
    toolchain = RECIPE.distribution
    engine: Engine = "simulator"
    recipe = RECIPE
    input_formats: tuple[str, ...] = INPUT_FORMATS
    method = METHOD

    def higher_precision(self, chip: str, *, mixing: bool) -> str:
        return "int16" if has_int16(chip) and not mixing else "fp32 on the CPU"

    def gives_times(self, settings: Settings) -> bool:
        return True

    def final_options(self, model: "ir.Model", settings: Settings) -> dict[str, object]:
        from npufit.vendors.horizon.config import FULL_LEVEL, LEVEL, first_level

        settled = LEVEL in settings.vendor_options or first_level(model) == FULL_LEVEL
        return {} if settled else {LEVEL: FULL_LEVEL}

    def compile(self, request: Request) -> Compilation:
        from npufit.vendors.horizon.compiler import compile_model

        return compile_model(sdk.require(RECIPE, request.settings.toolkit), request)

    def simulate(self, folder: Path, manifest: Manifest, part: Part) -> Executor:
        environment = sdk.preferring(RECIPE, manifest.toolkit)
        model = manifest.checked_file(folder, part.beside(QUANTIZED_MODEL))
        return HorizonSimulator(environment, model, manifest, part)

    def open_binary(self, folder: Path, manifest: Manifest, part: Part) -> Executor | None:
        from npufit.vendors.horizon.binary import open_binary

        environment = sdk.preferring(RECIPE, manifest.toolkit)
        return open_binary(environment, manifest.checked_file(folder, part.file), manifest, part)

    def dump(
        self, folder: Path, manifest: Manifest, part: Part, inputs: Sequence[Array]
    ) -> list[Recorded]:
        from npufit.vendors.horizon.layers import dump_layers

        environment = sdk.preferring(RECIPE, manifest.toolkit)
        return dump_layers(environment, folder, manifest, part, inputs)

    def reproducer(self, settings: Settings) -> str:
        from npufit.vendors.horizon.config import reproducer

        return reproducer(settings)


BACKEND = HorizonBackend()
