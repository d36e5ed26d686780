"""`npufit probe`."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from npufit import progress
from npufit.errors import NpufitError, choices
from npufit.files import StrPath, require_file_output, whole_file
from npufit.probing.case import Data, Family, alone, case, weights
from npufit.probing.families import all_families
from npufit.probing.survey import ALSO_AT, Entry, survey, survey_boundary
from npufit.probing.trials import NoVerdict, Trials
from npufit.profiles.load import inherited, read_toml
from npufit.profiles.schema import BOUNDARY, FORMAT_VERSION, Limit
from npufit.profiles.write import profile_text
from npufit.results import ProbeResult
from npufit.runtime.loaded import require_threads
from npufit.stages.boards.board import Board, connected
from npufit.stages.boards.trials import BoardTrials
from npufit.stages.job.target import Target, choose_target


def probe(
    target: StrPath,
    output: StrPath,
    *,
    precision: str | None = None,
    toolkit: str | None = None,
    operators: Sequence[str] | None = None,
    threads: int | None = None,
    on: str | None = None,
) -> ProbeResult:
    """Measures the installed compiler, and writes a profile of how it differs from a known one.

    For a shipped target that is the target's own profile; for a file, the one that it inherits.
    With `on`, each case runs on that board, and the limits that it confirms are marked `board`.
    """
    chosen = choose_target(target, toolkit, precision)
    chosen.require_compiler(optional=False)
    require_threads(threads)
    if chosen.backend.recipe is None:
        raise NpufitError(f"{chosen.profile.name} has no compiler to probe. Give an NPU target.")
    path = Path(output)
    require_file_output(path, [Path(target)])
    header = _header(target, chosen, path)
    families = _families(operators)
    with whole_file(path) as file, nullcontext() if on is None else connected(on) as board:
        entries = _survey_all(families, chosen, threads, board)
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
        if name not in families:
            raise NpufitError(f"there is no probe for {name!r}. {choices(name, families)}")
    wanted = {*(operators or families)}
    shared = {pattern for pattern, others in ALSO_AT.items() if wanted & {*others}}
    return [each for name, each in families.items() if name in wanted or shared & {*each.patterns}]


def _header(target: StrPath, chosen: Target, output: Path) -> dict[str, Any]:
    header: dict[str, Any] = {"format": FORMAT_VERSION, "inherits": chosen.profile.name}
    if os.fspath(target).lower().endswith(".toml"):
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


def _survey_all(
    families: list[Family], chosen: Target, threads: int | None, board: Board | None
) -> dict[str, Entry]:
    settings = replace(chosen.settings, toolkit=chosen.installed)
    trials = Trials(chosen.backend, settings, chosen.profile.opset)

    def surveyed(how: Callable[[Trials], Entry]) -> Entry:
        if board is None:
            return how(trials)
        runner = BoardTrials(board, chosen.profile.name, settings)
        entry = how(replace(trials, on_board=runner))
        return Entry(entry.runs, [_confirmed(each, runner) for each in entry.limits])

    if board:
        _require_working(trials, BoardTrials(board, chosen.profile.name, settings))
    stopped: dict[str, NoVerdict] = {}

    def one(family: Family) -> Entry:
        known = chosen.profile.limits.get(family.operator, [])
        try:
            with progress.muted():
                return surveyed(lambda own: survey(family, own, boundary, known))
        except NoVerdict as why:
            stopped[family.operator] = why
            # Its limits stay, as one of them may be all that warns of a wrong build.
            return Entry("unknown", list(known))

    progress.step("probing inputs and outputs")
    try:
        with progress.muted():
            boundary = surveyed(survey_boundary)
    except NoVerdict as why:
        progress.announce(f"inputs and outputs keep their known limits: the compiler {why}")
        boundary = Entry("npu", list(chosen.profile.limits.get(BOUNDARY, [])))
    entries = {BOUNDARY: boundary}
    pool = ThreadPoolExecutor(threads or os.cpu_count())
    try:
        for family, entry in zip(families, pool.map(one, families), strict=True):
            progress.step(f"probed {family.operator} ({len(entries)} of {len(families)})")
            entries[family.operator] = entry
            if family.operator in stopped:
                progress.announce(
                    f"{family.operator} is unknown: the compiler {stopped[family.operator]}. "
                    "Probe again to measure it."
                )
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    for limit in [limit for entry in entries.values() for limit in entry.limits]:
        for name in entries.keys() & ALSO_AT.get(limit.pattern or "", ()):
            if limit not in entries[name].limits:
                entries[name].limits.insert(0, limit)
    return entries
