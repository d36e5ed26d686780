"""Where a search stopped, kept in the cache so that the same job goes on from there."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from pydantic import TypeAdapter

from npufit.backends import cache
from npufit.building.search.plan import Plan
from npufit.errors import NpufitError
from npufit.files import whole_file
from npufit.job.job import Job

# The best plan, and all that were tried.
State = tuple[Plan, list[Plan]]


class Checkpoint:
    def __init__(self, job: Job) -> None:
        self._job, self._folder = job, cache.folder_for("searches")

    @cached_property
    def _file(self) -> Path:
        job, reference = self._job, self._job.reference
        answers = [answer.outputs for answer in reference.answers]
        arrays = [sample.values() for sample in (*reference.samples, *answers)]
        options = job.options.updated(budget=None, inputs=None, expected=None, tolerance=None)
        settings = job.target.profile, job.target.installed, options
        return self._folder / f"{cache.key_of(job.source.files, arrays, *settings)}.json"

    def _exists(self) -> bool:
        """The key takes a while, and there is seldom any checkpoint."""
        return any(self._folder.glob("*.json")) and self._file.exists()

    def read(self) -> State | None:
        with suppress(OSError, ValueError):
            if self._exists():
                return TypeAdapter(State).validate_json(self._file.read_bytes())
        return None

    def write(self, best: Plan, tried: list[Plan]) -> None:
        with suppress(OSError, NpufitError), whole_file(self._file) as file:
            file.write_bytes(TypeAdapter(State).dump_json((best, tried)))

    def forget(self) -> None:
        with suppress(OSError):
            if self._exists():
                self._file.unlink()
