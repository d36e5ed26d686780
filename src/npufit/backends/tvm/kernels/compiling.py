"""The chains' C++ as an object file."""

import subprocess
from pathlib import Path

from npufit.backends import cache
from npufit.backends.tvm.machine import Machine

# A chain's rows are reached from where row 0 would be, and bytes are read as words.
_FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-strict-aliasing", "-fwrapv", "-fPIC")
_HEADERS = Path(__file__).parent


def compile_kernels(source: str, machine: Machine, compiler: str, folder: Path) -> Path:
    """The source holds no weights or scales, so the tries of an int8 search share one compile."""
    command = [compiler, *_FLAGS, *machine.flags, f"-DLANES={machine.lanes}", "-w"]
    key = cache.key_of(sorted(_HEADERS.glob("*.h")), [], source, command)
    made = folder / "kernels.o"
    folder.mkdir()
    if not cache.fetch(key, folder):
        command += ["-I", str(_HEADERS), "-x", "c++", "-c", "-", "-o", str(made)]
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        if done.returncode:
            errors = [each for each in done.stderr.splitlines() if "error" in each]
            raise RuntimeError(f"{compiler} cannot compile the kernels: {' '.join(errors[:1])}")
        cache.store(key, folder)
    return made
