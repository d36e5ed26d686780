"""One build of a sweep, on a worker that shares no disk with the user."""

import tempfile
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from npufit.backends.remote import Remote
from npufit.backends.worker import WorkerDied, WorkerError
from npufit.commands.build import build
from npufit.errors import NpufitError, summary
from npufit.remote.sweeping.folder import BUNDLE, Files
from npufit.report.headline import of_build


def build_cell(
    files: Files, paths: Mapping[str, str], options: Mapping[str, Any], seconds: float
) -> tuple[dict[str, Any], Files]:
    """`files` go by the user's absolute paths, and so do the arguments of `build` in `paths`.

    It returns the facts of the cell's row, and the files that the build wrote.
    """
    with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
        given, made, start = Path(scratch, "given"), Path(scratch, "made"), time.monotonic()
        for name, content in files.items():
            _below(given, name).parent.mkdir(parents=True, exist_ok=True)
            _below(given, name).write_bytes(content)
        arguments = {key: str(_below(given, path)) for key, path in paths.items()}
        try:
            with closing(Remote(__name__, "Cell", seconds)) as cell:
                facts = cell.ask("build", output=str(made / BUNDLE), **{**options, **arguments})
        except WorkerError as error:
            fault = "" if error.kind == NpufitError.__name__ else "npufit fails with "
            raise NpufitError(fault + summary(error, 1000).replace(str(given), "")) from None
        except WorkerDied as error:
            late = time.monotonic() - start >= seconds
            message = f"the build did not end in {seconds:g} s. Give a larger --timeout."
            raise NpufitError(message if late else f"the build {error}") from None
        written = (file for file in made.rglob("*") if file.is_file())
        return facts, {file.relative_to(made).as_posix(): file.read_bytes() for file in written}


def _below(root: Path, path: str) -> Path:
    return root.joinpath(*Path(path).parts[1:])


class Cell:
    """It lives in a process of its own, so that a crash or a hang costs no more than the cell."""

    def build(self, output: str, **arguments: Any) -> dict[str, Any]:
        result = build(output=output, **arguments)
        built = [comparison for comparison in result.comparisons if comparison.subject == "built"]
        outputs = [output for comparison in built for output in comparison.outputs]
        judged = [output for output in outputs if output.loss is not None and output.limit]
        worst = max(
            judged, key=lambda output: (output.loss or 0) / (output.limit or 1), default=None
        )
        return {
            "ok": result.ok,
            "verified": result.verified,
            "layers": result.layers and asdict(result.layers),
            "error": max(
                (output.error for output in outputs if output.error is not None), default=None
            ),
            "accuracy": worst and f"{worst.measure}: {worst.loss:.2g} (limit {worst.limit:.2g})",
            "estimated_seconds": result.estimate and result.estimate.seconds,
            "message": of_build(result, "a bundle"),
        }
