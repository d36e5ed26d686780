"""A bundle on a PC. The toolkit cannot simulate a `.rknn` file, so it rebuilds from `sim/`."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from npufit import progress
from npufit.backends.rknn.log import last_words
from npufit.backends.rknn.toolkit import Toolkit
from npufit.backends.sdk import Environment
from npufit.backends.worker import JobDied, JobError
from npufit.errors import NpufitError
from npufit.results import Engine
from npufit.runtime.manifest import SIMULATOR_FOLDER, Manifest
from npufit.tensors.spec import Array

SIMULATOR_MODEL = f"{SIMULATOR_FOLDER}/model.onnx"


class Simulator:
    engine: Engine = "simulator"

    def __init__(self, environment: Environment, model: Path, manifest: Manifest) -> None:
        self.notices: tuple[str, ...] = (
            f"this ran in Rockchip's simulator (rknn-toolkit2 {environment.version}), rebuilt from "
            "the bundle's sim/ folder; the .rknn file itself was not executed",
        )
        if environment.version != manifest.toolkit:
            self.notices += (f"the bundle was built with rknn-toolkit2 {manifest.toolkit}",)
        progress.step("rebuilding the model for Rockchip's simulator")
        self._toolkit = Toolkit(environment.python)
        self.close = weakref.finalize(self, self._toolkit.close)
        with self._reporting():
            self._toolkit.build(model, manifest.settings)
            self._toolkit.start_simulator()

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        with self._reporting():
            return self._toolkit.simulate(inputs)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except JobError as error:
            raise NpufitError(
                f"Rockchip's simulator failed: {last_words(str(error))}. Check the inputs, and "
                "that the toolkit is the one that built the bundle."
            ) from error
        except JobDied as error:
            raise NpufitError(f"Rockchip's simulator {error}. Load the bundle again.") from error
