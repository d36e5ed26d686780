"""rknn-toolkit2 as a backend. Running a bundle needs no onnx, so the compiler loads late."""

from pathlib import Path

from npufit.backends import sdk
from npufit.backends.protocol import Compilation, Request
from npufit.backends.rknn.hybrid import METHODS, higher_precision
from npufit.backends.rknn.recipe import RECIPE
from npufit.backends.rknn.simulator import SIMULATOR_MODEL, Simulator
from npufit.results import Engine
from npufit.runtime.executor import Executor
from npufit.runtime.manifest import SIMULATOR_FOLDER, Manifest, Part


class RknnBackend:
    toolchain = RECIPE.distribution
    engine: Engine = "simulator"
    recipe = RECIPE
    input_formats: tuple[str, ...] = ("rgb8", "bgr8")
    methods: tuple[str, ...] = METHODS

    def higher_precision(self, chip: str, *, mixing: bool) -> str:
        return higher_precision(chip)

    def installed_version(self, wanted: str | None) -> str | None:
        environment = sdk.find(RECIPE, wanted)
        return environment.version if environment else None

    def newest_opset(self) -> int | None:
        return None

    def compile(self, request: Request) -> Compilation:
        from npufit.backends.rknn.compiler import compile_model

        return compile_model(sdk.require(RECIPE, request.settings.toolkit), request)

    def simulate(self, folder: Path, manifest: Manifest, part: Part) -> Executor:
        environment = sdk.find(RECIPE, manifest.toolkit) or sdk.require(RECIPE, None)
        for name in {SIMULATOR_MODEL, *manifest.files}:
            if name.startswith(f"{SIMULATOR_FOLDER}/"):
                manifest.checked_file(folder, name)
        return Simulator(environment, folder / SIMULATOR_MODEL, manifest, part)


BACKEND = RknnBackend()
