"""What stands in for a chip that this machine lacks."""

from pathlib import Path

from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Manifest, Part


def simulate(folder: Path, manifest: Manifest, part: Part) -> Executor:
    from npufit.backends.protocol import get_backend  # a board does without it

    return get_backend(part.engine).simulate(folder, manifest, part)


def execute(folder: Path, manifest: Manifest, part: Part) -> Executor:
    """The part's own file where a PC can execute that, however slowly."""
    from npufit.backends.protocol import get_backend

    backend = get_backend(part.engine)
    return backend.open_binary(folder, manifest, part) or backend.simulate(folder, manifest, part)
