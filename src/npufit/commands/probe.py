"""`npufit probe`."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from npufit import progress
from npufit.errors import NpufitError, require_known
from npufit.files import StrPath, require_file_output, whole_file
from npufit.job.target import Target, choose_target
from npufit.options import TargetOptions
from npufit.probing.case import Data, Family, alone, case, weights
from npufit.probing.families import all_families
from npufit.probing.survey import ALSO_AT, Entry, survey, survey_boundary
from npufit.probing.trials import NoVerdict, Trials
from npufit.profiles.load import inherited, is_file, read_toml
from npufit.profiles.schema import BOUNDARY, FORMAT_VERSION, Limit
from npufit.profiles.write import profile_text
from npufit.remote.boards.board import Board, connected
from npufit.remote.boards.trials import BoardTrials
from npufit.remote.cluster import Task, open_cluster
from npufit.results import ProbeResult
from npufit.runtime.loaded import require_threads


def probe(
    target: StrPath,
    output: StrPath,
    *,
    precision: str | None = None,
    toolkit: str | None = None,
    operators: Sequence[str] | None = None,
    threads: int | None = None,
    on: str | None = None,
    scheduler: str | None = None,
) -> ProbeResult:
    """Measures the installed compiler, and writes a profile of how it differs from a known one.

    For a shipped target that is the target's own profile; for a file, the one that it inherits.
    With `on`, each case runs on that board, and the limits that it confirms are marked `board`.
    With `scheduler`, the operators are measured on Dask's workers, as the cells of `sweep` are.
    """
    chosen = choose_target(target, TargetOptions(precision=precision, toolkit=toolkit))
    chosen.require_compiler(optional=False)
    require_threads(threads)
    if chosen.backend.recipe is None:
        raise NpufitError(f"{chosen.profile.name} has no compiler to probe. Give an NPU target.")
    if on is not None and scheduler:
        raise NpufitError("a board is reached from this machine only. Leave out --scheduler.")
    path = Path(output)
    require_file_output(path, [Path(target)])
    header = _header(target, chosen, path)
    families = _families(operators)
    with whole_file(path) as file, nullcontext() if on is None else connected(on) as board:
        entries = _survey_all(families, chosen, threads, board, scheduler)
        runs, limits = inherited(header, path.parent)
        changed = {
            name: entry
            for name, entry in entries.items()
            if (entry.runs, entry.limits) != (runs.get(name), limits.get(name, []))
        }
        text = profile_text(
            header,
            {name: entry.runs for name, entry in changed.items()},
            {name: entry.limits for name, entry in changed.items()},
        )
        file.write_text(text, encoding="utf-8")
    return ProbeResult(True, chosen.profile.name, path, len(entries) - 1, tuple(sorted(changed)))


def _families(operators: Sequence[str] | None) -> list[Family]:
    families = {family.operator: family for family in all_families()}
    for name in operators or ():
        require_known(name, families, "there is no probe for")
    wanted = {*(operators or families)}
    shared = {pattern for pattern, others in ALSO_AT.items() if wanted & {*others}}
    return [f for name, f in families.items() if name in wanted or shared & {*f.patterns}]


def _header(target: StrPath, chosen: Target, output: Path) -> dict[str, Any]:
    header: dict[str, Any] = {"format": FORMAT_VERSION, "inherits": chosen.profile.name}
    if is_file(target):
        header = read_toml(Path(target))
        header.pop("operators", None)
        header.pop("limits", None)
        if header.get("inherits", "").endswith(".toml"):
            parent = Path(target).parent / header["inherits"]
            header["inherits"] = os.path.relpath(parent, output.parent)
    return header | {"precision": chosen.profile.precision, "toolkit": chosen.installed}


def _require_working(trials: Trials, runner: BoardTrials) -> None:
    """Else a board of another chip, or without its runtime, would seem to refuse everything."""
    plain = alone(case("Conv", Data(), weights(16, 16, 1, 1)))
    try:
        with progress.muted():
            runs = replace(trials, on_board=runner).run(plain).runs
    except NoVerdict as why:
        raise NpufitError(f"the compiler {why}. Probe again.") from why
    if runs in ("refused", "wrong"):
        reason = next(iter(runner.refusals), f"its verdict is {runs!r}. Check the board's runtime.")
        raise NpufitError(f"even one Conv does not work on the board: {reason}")
    for notice in runner.notices:
        progress.announce(notice)


def _confirmed(limit: Limit, runner: BoardTrials) -> Limit:
    """What the compiler refuses never gets to the board."""
    seen = limit.verdict != "refused" or runner.refusals
    return limit.model_copy(update={"evidence": "board"}) if seen else limit


def _surveyed(
    how: Callable[[Trials], Entry], trials: Trials, board: Board | None, name: str
) -> Entry | str:
    """A text says why the compiler gave no verdict."""
    runner = BoardTrials(board, name, trials.settings) if board else None
    try:
        with progress.muted():
            entry = how(replace(trials, on_board=runner))
    except NoVerdict as why:
        return f"the compiler {why}"
    return Entry(entry.runs, [_confirmed(row, runner) for row in entry.limits]) if runner else entry


def _survey_operator(operator: str, boundary: Entry, known: list[Limit], trials: Trials) -> Entry:
    (family,) = (f for f in all_families() if f.operator == operator)
    return survey(family, trials, boundary, known)


def _as_they_end(
    works: Sequence[Callable[[], Entry | str]],
    chosen: Target,
    threads: int | None,
    scheduler: str | None,
) -> Iterator[tuple[int, Entry | str]]:
    """On this machine threads will do, so that a probe needs no extra."""
    if scheduler:
        tasks = [
            Task(partial(partial, work), chosen.profile.backend, chosen.installed) for work in works
        ]
        with open_cluster(scheduler) as cluster:
            yield from ((r.number, r.failure or r.value) for r in cluster.run(tasks))
        return
    pool = ThreadPoolExecutor(threads or os.cpu_count())
    try:
        yield from enumerate(pool.map(lambda work: work(), works))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _survey_all(
    families: list[Family],
    chosen: Target,
    threads: int | None,
    board: Board | None,
    scheduler: str | None,
) -> dict[str, Entry]:
    profile, settings = chosen.profile, replace(chosen.settings, toolkit=chosen.installed)
    trials = Trials(chosen.backend, settings, profile.opset)
    operators = [family.operator for family in families]
    if board:
        _require_working(trials, BoardTrials(board, profile.name, settings))
    progress.step("probing inputs and outputs")
    boundary = _surveyed(survey_boundary, trials, board, profile.name)
    if isinstance(boundary, str):
        progress.announce(f"inputs and outputs keep their known limits: {boundary}")
        boundary = Entry("npu", list(profile.limits.get(BOUNDARY, [])))
    # An operator without a verdict keeps its limits, as one may be all that warns of a wrong build.
    entries = {BOUNDARY: boundary}
    entries |= {name: Entry("unknown", [*profile.limits.get(name, [])]) for name in operators}
    surveys = (
        partial(_survey_operator, name, boundary, entries[name].limits) for name in operators
    )
    works = [partial(_surveyed, survey, trials, board, profile.name) for survey in surveys]
    for ended, (number, entry) in enumerate(_as_they_end(works, chosen, threads, scheduler), 1):
        progress.step(f"probed {operators[number]} ({ended} of {len(operators)})")
        if isinstance(entry, str):
            progress.announce(
                f"{operators[number]} is unknown: {entry}. Probe again to measure it."
            )
        else:
            entries[operators[number]] = entry
    for limit in [limit for entry in entries.values() for limit in entry.limits]:
        for name in entries.keys() & ALSO_AT.get(limit.pattern or "", ()):
            if limit not in entries[name].limits:
                entries[name].limits.insert(0, limit)
    return entries
