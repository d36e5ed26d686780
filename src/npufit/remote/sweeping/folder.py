"""A sweep's folder: the bundles, the page, and a record of each cell for the next run."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from npufit.errors import NpufitError
from npufit.files import files_under, replace_folder, sha256, staging, whole_file
from npufit.report.as_json import to_json
from npufit.report.page import sweep_page
from npufit.results import SweepResult, SweepRow
from npufit.runtime.manifest import REPORT

# Contents by path.
Files = Mapping[str, bytes]
BUNDLE, PAGE, _TABLE, _RECORDS = "bundle", "index.html", "sweep.json", ".cells"
_ROW = TypeAdapter(SweepRow)


def folder_names(paths: Sequence[Path]) -> list[str]:
    """One for each, in letters that are safe in a path and in a link."""
    names: list[str] = []
    for path in paths:
        alike = sum(other.stem == path.stem for other in paths) > 1
        plain = re.sub(r"[^\w.-]+", "_", f"{path.parent.name}-" * alike + path.stem).lstrip(".")
        taken = {"", PAGE, _TABLE, *(name.casefold() for name in names)}
        options = (plain, *(f"{plain}-{number}" for number in range(2, len(paths) + 3)))
        names.append(next(option for option in options if option.casefold() not in taken))
    return names


class SweepFolder:
    def __init__(self, path: Path) -> None:
        if (
            path.exists()
            and not (path / _RECORDS).is_dir()
            and (path.is_file() or [*path.iterdir()])
        ):
            raise NpufitError(
                f"{path} exists, and is not the folder of an earlier sweep. Give -o a new folder."
            )
        self.path = path

    def create(self) -> None:
        (self.path / _RECORDS).mkdir(parents=True, exist_ok=True)

    def earlier(self, place: str, key: str) -> SweepRow | None:
        """The row of the cell at `place`, if neither its inputs nor its files have changed."""
        with suppress(OSError, ValueError, KeyError):
            record = json.loads(self._record(place).read_bytes())
            row = _ROW.validate_python(record["row"])
            return row if record["state"] == [key, self._seal(row)] else None
        return None

    def store(self, place: str, files: Files) -> tuple[str | None, str | None]:
        """Puts a cell's files in the place of its earlier ones. Returns its bundle and report."""
        bundle, page = self.path / place, self.path / f"{place}.{REPORT}"
        self._record(place).unlink(missing_ok=True)
        with staging(bundle) as stage:
            for name, content in files.items():
                (stage / name).parent.mkdir(parents=True, exist_ok=True)
                (stage / name).write_bytes(content)
            if (stage / BUNDLE).is_dir():
                replace_folder(stage / BUNDLE, bundle)
                page.unlink(missing_ok=True)
                return place, f"{place}/{REPORT}"
            (stage / f"{BUNDLE}.{REPORT}").replace(page)
        return None, f"{place}.{REPORT}"

    def remember(self, place: str, key: str, row: SweepRow) -> None:
        record = {"state": [key, self._seal(row)], "row": _ROW.dump_python(row, mode="json")}
        with whole_file(self._record(place)) as file:
            file.write_text(json.dumps(record), encoding="utf-8")

    def show(self, result: SweepResult) -> None:
        for name, text in ((_TABLE, to_json(result)), (PAGE, sweep_page(result))):
            with whole_file(self.path / name) as file:
                file.write_text(text, encoding="utf-8", errors="replace")

    def _record(self, place: str) -> Path:
        return self.path / _RECORDS / f"{place}.json"

    def _seal(self, row: SweepRow) -> str:
        return sha256(*files_under(self.path / str(row.bundle or row.report)))
