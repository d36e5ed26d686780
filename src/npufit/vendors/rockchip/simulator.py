"""A bundle on a PC. The toolkit cannot simulate a `.rknn` file, so it rebuilds from `sim/`."""

from collections.abc import Sequence
from pathlib import Path

from npufit import progress
from npufit.backends.sdk import Environment
from npufit.backends.simulator import Simulator
from npufit.runtime.manifest import SIMULATOR_FOLDER, Manifest, Part, Settings
from npufit.tensors.dump import Recorded
from npufit.tensors.spec import Array
from npufit.vendors.rockchip.log import last_words
from npufit.vendors.rockchip.toolkit import Toolkit

SIMULATOR_MODEL = f"{SIMULATOR_FOLDER}/model.onnx"
# These change the exported file, and the simulator runs the graph without them.
_EXPORT_ONLY = ("remove_weight", "remove_reshape", "dynamic_input")


def stand_in(settings: Settings) -> str | None:
    names = " and ".join(option for option in _EXPORT_ONLY if settings.vendor_options.get(option))
    return f"with {names}, the simulator does not run what is exported" if names else None


class RknnSimulator(Simulator):
    def __init__(
        self, environment: Environment, model: Path, manifest: Manifest, part: Part
    ) -> None:
        self.notices: tuple[str, ...] = (
            f"this ran in Rockchip's simulator (rknn-toolkit2 {environment.version}), rebuilt from "
            "the bundle's sim/ folder; the .rknn file itself was not executed",
        )
        self.ran = "stand-in" if stand_in(manifest.settings) else "simulator"
        self.notices += tuple(filter(None, [stand_in(manifest.settings)]))
        if environment.version != manifest.toolkit:
            self.notices += (f"the bundle was built with rknn-toolkit2 {manifest.toolkit}",)
        progress.step("rebuilding the model for Rockchip's simulator")
        self._toolkit = Toolkit(environment.python, manifest.settings, part)
        super().__init__(self._toolkit, "Rockchip's simulator", last_words)
        with self.reporting():
            self._toolkit.build(model)
            self._toolkit.call("start_simulator")

    def dump(self, inputs: Sequence[Array]) -> list[Recorded]:
        with self.reporting():
            return self._toolkit.dump(inputs)
