"""The layers of one run on a Rockchip board. Untested on hardware.

librknnrt.so reads its variables once, when it is loaded. So the run has a process of its own.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from npufit.errors import NpufitError
from npufit.runtime.manifest import Manifest, Part
from npufit.tensors.archive import read_npz, write_npz
from npufit.tensors.dump import Recorded
from npufit.tensors.spec import Array
from npufit.vendors.rockchip.board import RknnExecutor
from npufit.vendors.rockchip.dumps import read_file

# At this log level the runtime writes each layer into that folder, which must exist.
_LOG_LEVEL, _DUMP_LEVEL, _DUMP_FOLDER = "RKNN_LOG_LEVEL", "5", "RKNN_DUMP_DIR"
_INPUTS = "inputs.npz"
_PROGRAM = (
    "import json, sys; sys.path[:], arguments = json.loads(sys.argv[1]); "
    f"from {__name__} import run_once; run_once(*arguments)"
)


def dump_layers(
    folder: Path, manifest: Manifest, part: Part, inputs: Sequence[Array]
) -> list[Recorded]:
    settings, file = manifest.settings, str((folder / part.file).absolute())
    arguments = [file, settings.chip, manifest.toolkit, settings.frame_places(part)]
    paths = [str(Path(path).absolute()) for path in sys.path]
    with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
        write_npz(Path(scratch) / _INPUTS, {str(place): a for place, a in enumerate(inputs)})
        layers = Path(scratch) / "dumps"
        layers.mkdir()
        done = subprocess.run(
            [sys.executable, "-c", _PROGRAM, json.dumps([paths, arguments])],
            cwd=scratch,
            env={**os.environ, _LOG_LEVEL: _DUMP_LEVEL, _DUMP_FOLDER: str(layers)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if done.returncode:
            said = " ".join(done.stdout.split())[-300:]
            raise NpufitError(
                f"the board's runtime failed while it dumped the layers ({said}). Check that the "
                "folder for temporary files (TMPDIR) has room for them."
            )
        records = (read_file(file) for file in sorted(layers.iterdir()))
        return [record for record in records if record]


def run_once(file: str, chip: str, toolkit: str | None, frames: Sequence[int]) -> None:
    with closing(RknnExecutor(Path(file), chip, toolkit, None, frames)) as npu:
        npu.run(list(read_npz(Path(_INPUTS)).values()))


def notices() -> list[str]:
    left = [_LOG_LEVEL] * (os.environ.get(_LOG_LEVEL) == _DUMP_LEVEL)
    left += [_DUMP_FOLDER] * bool(os.environ.get(_DUMP_FOLDER))
    message = (
        f"the environment sets {' and '.join(left)}; a board's layer dumps slow every run, so "
        "unset that, and use `npufit run --dump` when you need them"
    )
    return [message] if left else []
