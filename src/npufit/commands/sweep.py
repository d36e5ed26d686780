"""`npufit sweep`."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from npufit import progress
from npufit.arguments import SeveralShapes, Tasks
from npufit.backends.cache import key_of
from npufit.budget import Budget
from npufit.building.bundle.bundling import require_replaceable
from npufit.commands.sweep_cell import build_cell
from npufit.errors import NpufitError, choices
from npufit.files import StrPath, sha256
from npufit.precisions import PRECISION_OPTIONS
from npufit.profiles.load import load_profile
from npufit.remote.cluster import Task, TaskResult, open_cluster
from npufit.remote.sweeping.folder import PAGE, SweepFolder, folder_names
from npufit.remote.sweeping.packing import absolute, content_of, model_files, other_files
from npufit.results import Layers, SweepResult, SweepRow
from npufit.tensors.camera import Numbers

# A build with its compiler takes about this much memory, and this many times its model's size.
_BYTES_A_BUILD, _TIMES_THE_MODEL = 2 << 30, 12
# A budget does not cut a first build short, so a cell gets more.
_SECONDS_A_CELL, _TIMES_THE_BUDGET, _SECONDS_OVER_BUDGET = 3600.0, 4, 300


@dataclass(frozen=True)
class _Cell:
    row: SweepRow
    # Its bundle's path from the sweep's folder.
    place: str
    backend: str = ""
    # The arguments of `build`: those that name files, and the others.
    paths: Mapping[str, str] | None = None
    options: Mapping[str, Any] | None = None
    files: Sequence[Path] = ()
    key: str = ""

    def work(self, seconds: float) -> partial[Any]:
        inputs = (self.paths or {}).get("inputs")
        files = {str(file): content_of(file, inputs) for file in self.files}
        return partial(build_cell, files, self.paths or {}, self.options or {}, seconds)


def sweep(
    models: StrPath | Sequence[StrPath],
    targets: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    precisions: Sequence[str] | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    timeout: float | None = None,
    inputs: StrPath | None = None,
    shapes: SeveralShapes | None = None,
    approximate: bool = False,
    tolerance: float | None = None,
    task: Tasks | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    channel_order: str | None = None,
    resize: str | None = None,
    threshold: float | None = None,
    overlap: float | None = None,
    threads: int | None = None,
    budget: float | None = None,
) -> SweepResult:
    """Builds each model for each target in each precision, on Dask, and writes one page of it.

    In `inputs`, `{model}` stands for a model's file name without its suffix. The keywords after
    `timeout` are those of `build`. A second call builds only what is missing or has changed.
    """
    options: dict[str, Any] = {"shapes": shapes, "approximate": approximate, "task": task}
    options |= {"tolerance": tolerance, "budget": budget}
    options |= {"mean": mean, "std": std, "channel_order": channel_order, "threads": threads}
    options |= {"resize": resize, "threshold": threshold, "overlap": overlap}
    seconds, folder = _seconds(timeout, Budget(budget).given), SweepFolder(Path(output))
    if workers is not None and (workers < 1 or scheduler):
        raise NpufitError("--workers takes a number from 1 up, and is not for a --scheduler.")
    lists = _listed(models), _listed(targets), _listed(precisions or ())
    cells = [*_cells(*lists, inputs, options)]
    rows = [folder.earlier(cell.place, cell.key) or cell.row for cell in cells]
    open_ones = [n for n, cell in enumerate(cells) if cell.paths and rows[n] is cell.row]
    for number in open_ones:
        require_replaceable(folder.path / cells[number].place, cells[number].files)
    kept = sum(row is not cell.row for row, cell in zip(rows, cells, strict=True))
    notices = (f"{kept} of the {len(rows)} builds are kept from an earlier run",) * bool(kept)

    def result() -> SweepResult:
        ok = all(r.ok for r in rows)
        return SweepResult(ok, tuple(rows), folder.path, folder.path / PAGE, notices)

    if open_ones:
        largest = max(sum(file.stat().st_size for file in cells[n].files[:2]) for n in open_ones)
        tasks = [Task(partial(cells[n].work, seconds), cells[n].backend) for n in open_ones]
        with open_cluster(
            scheduler, workers, _BYTES_A_BUILD + _TIMES_THE_MODEL * largest
        ) as cluster:
            folder.create()
            progress.step(f"starting {len(tasks)} builds")
            for ended, done in enumerate(cluster.run(tasks), start=1):
                number = open_ones[done.number]
                rows[number] = row = _stored(cells[number], done, folder)
                folder.show(result())
                outcome = "built" if row.ok else "no bundle"
                progress.step(f"{ended} of {len(tasks)}: {cells[number].place}, {outcome}")
    folder.create()
    folder.show(result())
    return result()


def _listed(given: StrPath | Sequence[StrPath]) -> list[str]:
    paths = [given] if isinstance(given, str | os.PathLike) else given
    return [*dict.fromkeys(os.fspath(path) for path in paths)]


def _seconds(timeout: float | None, budget: float | None) -> float:
    if timeout is not None and not 0 < timeout < math.inf:
        raise NpufitError(f"--timeout is {timeout}. Give a number of seconds, such as 1800.")
    by_budget = budget and _TIMES_THE_BUDGET * budget + _SECONDS_OVER_BUDGET
    return timeout or by_budget or _SECONDS_A_CELL


def _cells(
    models: Sequence[str],
    targets: Sequence[str],
    precisions: Sequence[str],
    inputs: StrPath | None,
    options: Mapping[str, Any],
) -> Iterator[_Cell]:
    """One that cannot start has no `paths`, and its row says why."""
    if not models or not targets:
        raise NpufitError("a sweep needs a model and a target. Give at least one of each.")
    for model in (path for path in models if not Path(path).exists()):
        raise NpufitError(f"{model} does not exist. Give the path of each model.")
    for unknown in (name for name in precisions if name.lower() not in PRECISION_OPTIONS):
        raise NpufitError(
            f"there is no precision {unknown!r}. {choices(unknown, PRECISION_OPTIONS)}"
        )
    defaults = {target: load_profile(target).precision for target in targets}
    named = ([*zip(g, folder_names([*map(absolute, g)]), strict=True)] for g in (models, targets))
    files_of, digest = cache(model_files), cache(sha256)
    for (model, folder), (target, chip) in product(*named):
        paths = {"model": str(absolute(model))}
        paths |= {"target": str(absolute(target))} if target.lower().endswith(".toml") else {}
        if inputs is not None:
            paths["inputs"] = str(absolute(os.fspath(inputs).replace("{model}", Path(model).stem)))
        for precision in dict.fromkeys(map(str.lower, precisions or [defaults[target]])):
            cell = _Cell(SweepRow(model, target, precision), f"{folder}/{chip}-{precision}")
            own = {**options, "target": target, "precision": precision}
            try:
                backend = load_profile(target, precision).backend
                files = [*files_of(absolute(model)), *other_files(paths)]
                key = key_of([], [], [*map(digest, files)], paths, own)
                yield _Cell(cell.row, cell.place, backend, paths, own, files, key)
            except (NpufitError, OSError) as error:
                yield replace(cell, row=replace(cell.row, message=str(error)))


def _stored(cell: _Cell, done: TaskResult, folder: SweepFolder) -> SweepRow:
    """A cell that came to no verdict is not remembered, so the next run tries it again."""
    if done.failure:
        return replace(cell.row, message=done.failure, worker=done.worker)
    facts, files = done.value
    bundle, report = folder.store(cell.place, files)
    facts["layers"] = facts["layers"] and Layers(**facts["layers"])
    row = replace(cell.row, **facts, bundle=bundle, report=report, worker=done.worker)
    folder.remember(cell.place, cell.key, row)
    return row
