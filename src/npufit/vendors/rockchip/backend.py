"""rknn-toolkit2 as a backend. Running a bundle needs no onnx, so the compiler loads late."""

import json
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from npufit.backends import sdk
from npufit.backends.protocol import Backend, Compilation, Request
from npufit.backends.simulator import reporting
from npufit.backends.worker import start_early
from npufit.kinds import Engine
from npufit.runtime.manifest import SIMULATOR_FOLDER, Manifest, Part, Settings
from npufit.tensors.dump import Recorded
from npufit.tensors.raw import Quantization
from npufit.tensors.spec import Array
from npufit.vendors.rockchip.hybrid import METHOD, Hybrid, higher_precision
from npufit.vendors.rockchip.log import last_words
from npufit.vendors.rockchip.recipe import RECIPE
from npufit.vendors.rockchip.simulator import SIMULATOR_MODEL, RknnSimulator, stand_in
from npufit.vendors.rockchip.toolkit import JOB_SCRIPT, Toolkit

# Of one core, from the compiler's cycles for a wide Conv.
_PRODUCTS_PER_CYCLE = {
    "rk3588": {"int8": 1024, "fp16": 512},
    "rk3576": {"int8": 1024, "fp16": 512},
    "rv1126b": {"int8": 1024, "fp16": 512},
    "rk3568": {"int8": 512, "fp16": 128},
    "rk3566": {"int8": 512, "fp16": 128},
    "rk3562": {"int8": 512, "fp16": 256},
    "rv1106": {"int8": 512},
}
_REPRODUCER = """
def build_and_run(model, feeds):
    from rknn.api import RKNN

    for place, array in enumerate(feeds.values()):
        np.save(f"input{{place}}.npy", array)
    Path("dataset.txt").write_text(" ".join(f"input{{place}}.npy" for place in range(len(feeds))))
    rknn = RKNN(verbose=True)
    rknn.config(target_platform={chip!r}, **{options!r})
    assert rknn.load_onnx(model) == 0
    assert rknn.build(do_quantization={int8!r} and not quantized, dataset="dataset.txt") == 0
    assert rknn.init_runtime() == 0
    return rknn.inference(list(feeds.values()), data_format=["nchw"] * len(feeds))
"""


class RknnBackend(Backend):
    toolchain = RECIPE.distribution
    engine: Engine = "simulator"
    recipe = RECIPE
    input_formats: tuple[str, ...] = ("rgb8", "bgr8")
    method = METHOD

    def higher_precision(self, chip: str, *, mixing: bool) -> str:
        return higher_precision(chip)

    def gives_times(self, settings: Settings) -> bool:
        return True

    def products_per_cycle(self, settings: Settings) -> int | None:
        return _PRODUCTS_PER_CYCLE.get(settings.chip, {}).get(settings.precision)

    def stand_in(self, settings: Settings) -> str | None:
        return stand_in(settings)

    def prepare(self, wanted: str | None) -> None:
        start_early(sdk.require(RECIPE, wanted).python, JOB_SCRIPT)

    def compile(self, request: Request) -> Compilation:
        from npufit.vendors.rockchip.compiler import RknnCompiler

        return RknnCompiler(sdk.require(RECIPE, request.settings.toolkit), request).run()

    def simulate(self, folder: Path, manifest: Manifest, part: Part) -> RknnSimulator:
        environment = sdk.preferring(RECIPE, manifest.toolkit)
        for name in {part.beside(SIMULATOR_MODEL), *manifest.files}:
            if name.startswith(part.beside(f"{SIMULATOR_FOLDER}/")):
                manifest.checked_file(folder, name)
        return RknnSimulator(environment, folder / part.beside(SIMULATOR_MODEL), manifest, part)

    def dump(
        self, folder: Path, manifest: Manifest, part: Part, inputs: Sequence[Array]
    ) -> list[Recorded]:
        with closing(self.simulate(folder, manifest, part)) as simulator:
            return simulator.dump(inputs)

    def scales(self, folder: Path, manifest: Manifest, part: Part) -> dict[str, Quantization]:
        model = manifest.checked_file(folder, part.beside(SIMULATOR_MODEL))
        if not Hybrid.beside(model):  # it is not int8, or came with its scales
            return {}
        python = sdk.preferring(RECIPE, manifest.toolkit).python
        with ExitStack() as stack, reporting("Rockchip's toolkit", last_words):
            file = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="npufit-"))) / "all"
            toolkit = stack.enter_context(closing(Toolkit(python, manifest.settings, part)))
            toolkit.write_scales(model, file)
            table = json.loads(file.read_bytes())
        return {
            name: Quantization(entry["scale"][0], entry["zero_point"][0], entry["dtype"], None)
            for name, entry in table.items()
            if str(entry.get("dtype")).startswith("int") and len(entry.get("scale", ())) == 1
        }

    def reproducer(self, settings: Settings) -> str:
        int8 = settings.precision == "int8"
        return _REPRODUCER.format(chip=settings.chip, options=settings.vendor_options, int8=int8)


BACKEND = RknnBackend()
