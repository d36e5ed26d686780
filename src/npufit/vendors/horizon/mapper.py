"""One job in hb_mapper's environment: its commands, and runs of ONNX models of its own."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from npufit.backends.worker import Worker
from npufit.runtime.manifest import Part, Settings
from npufit.tensors.spec import Array

JOB_SCRIPT = Path(__file__).with_name("job.py")
_BYTE_ZERO = 128


class Mapper(Worker):
    def __init__(
        self, python: Path, settings: Settings, part: Part, timeout: float | None = None
    ) -> None:
        super().__init__(python, JOB_SCRIPT, timeout)
        self._camera, self._frames = settings.compiled_camera, settings.frame_places(part)

    def command(self, *words: str) -> None:
        self.call("command", words=words)

    def program(self, *words: str, seconds: int | None = None) -> None:
        """One of the toolchain's programs. After `seconds` of work it ends, with no error."""
        self.call("program", words=words, seconds=seconds)

    def unpack(self, binary: Path) -> None:
        self.call("unpack", binary=str(binary.absolute()))

    def open(self, model: Path, slot: int = 0) -> None:
        self.call("open", model=str(model.absolute()), slot=slot)

    def simulate(self, inputs: Sequence[Array]) -> list[Array]:
        """Runs the quantized model on the part's inputs."""
        feeds = [self._signed(a) if place in self._frames else a for place, a in enumerate(inputs)]
        return self.run(feeds, frames=self._frames, slot=0)

    def _signed(self, frame: Array) -> Array:
        """The chip does this much before the quantized model starts."""
        assert self._camera is not None
        return signed(self._camera.yuv(frame) if self._camera.takes_nv12 else frame)


def signed(pixels: Array) -> Array:
    return (pixels.astype(np.int16) - _BYTE_ZERO).astype(np.int8)
