"""`npufit runtime`."""

from pathlib import Path

from npufit.files import StrPath, require_file_output, whole_file
from npufit.listings import RuntimeResult
from npufit.remote.boards.packing import write_runtime


def pack_runtime(output: StrPath) -> RuntimeResult:
    """Writes all of npufit that a board needs as one file, for Python 3.8 or later and NumPy."""
    path = Path(output)
    require_file_output(path, [])
    with whole_file(path) as file:
        write_runtime(file)
    return RuntimeResult(True, path)
