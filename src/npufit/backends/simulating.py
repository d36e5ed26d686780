"""What stands in for a chip that this machine lacks."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from npufit.errors import NpufitError
from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Manifest, Part

if TYPE_CHECKING:
    from npufit.backends.protocol import Backend


def is_whole() -> bool:
    """Whether this is all of npufit with its dependencies, and not the runtime alone."""
    return all(map(find_spec, ("npufit.backends.protocol", "onnx_ir")))


def _backend(manifest: Manifest, part: Part) -> Backend:
    if not is_whole():
        raise NpufitError(
            f"{part.file} is for {manifest.target}, and this machine is not one. Run it on that "
            "board, or simulate it on a PC that has the whole of npufit."
        )
    from npufit.backends.protocol import get_backend

    return get_backend(part.engine)


def simulate(folder: Path, manifest: Manifest, part: Part) -> Executor:
    return _backend(manifest, part).simulate(folder, manifest, part)


def execute(folder: Path, manifest: Manifest, part: Part) -> Executor:
    """The part's own file where a PC can execute that, however slowly."""
    backend = _backend(manifest, part)
    return backend.open_binary(folder, manifest, part) or backend.simulate(folder, manifest, part)
