"""What stands in for a chip that this machine lacks."""

from pathlib import Path

from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Manifest, Part


def simulate(folder: Path, manifest: Manifest, part: Part) -> Executor:
    from npufit.backends.protocol import get_backend  # a board does without it

    return get_backend(part.engine).simulate(folder, manifest, part)
