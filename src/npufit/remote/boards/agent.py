"""The board's half of `--on`: one request from the PC, and its answer."""

from __future__ import annotations

import math
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npufit.backends.simulating import simulate
from npufit.building.bundle.dumping import record_bundle
from npufit.building.speed.candidate import Candidate
from npufit.errors import NpufitError
from npufit.kinds import Engine, Ran
from npufit.remote.boards.messages import read_message, write_message
from npufit.runtime.loaded import LoadedModel
from npufit.tensors.archive import write_npz
from npufit.tensors.spec import Sample

REQUEST, ANSWER, BUNDLE = "request.zip", "answer.zip", "bundle"


@dataclass(frozen=True)
class Runs:
    """The outputs of each step of each stream, and what made them."""

    results: Sequence[Sequence[Sample]]
    engine: Engine
    ran: Ran
    notices: Sequence[str]


def run_streams(model: LoadedModel, streams: Sequence[Sequence[Sample]]) -> Runs:
    results = [[*map(model.stream().run, steps)] for steps in streams]
    return Runs(results, model.engine, model.ran, model.notices)


def serve() -> None:
    """In the folder that the PC has filled."""
    request = read_message(Path(REQUEST))
    signal.alarm(math.ceil(request["limit"]))  # nothing else ends a run that the PC gave up
    try:
        answer = _TASKS[request["task"]](Path(BUNDLE), **request["arguments"])
    except NpufitError as error:
        answer = {"error": str(error)}
    write_message(Path(ANSWER), answer)


def _run(folder: Path, streams: list[list[Sample]], core_mask: str | None) -> dict[str, Any]:
    with LoadedModel(folder, simulate, core_mask, None) as model:
        return vars(run_streams(model, streams))


def _dump(folder: Path, sample: Sample, core_mask: str | None) -> dict[str, Any]:
    with LoadedModel(folder, simulate, core_mask, None) as model:
        dump = record_bundle(folder, model, sample)
    return {"records": [vars(record) for record in dump.records], "precision": dump.precision}


def _time(folder: Path, sample: Sample, threads: int | None, seconds: float) -> dict[str, Any]:
    write_npz(Path("sample.npz"), sample)
    candidate = Candidate(str(folder), "sample.npz", threads)
    return {
        "first": candidate.times(0)[0],
        "times": candidate.times(seconds),
        "load": candidate.load_seconds(),
        "peak": candidate.peak_bytes(),
        "notices": candidate.notices(),
    }


_TASKS: dict[str, Any] = {"run": _run, "dump": _dump, "time": _time}
