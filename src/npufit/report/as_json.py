"""Results as JSON."""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from typing import Any

from npufit.results import Result, RunResult, SweepResult


def to_json(result: Result | SweepResult) -> str:
    if isinstance(result, RunResult):  # the values are in the file
        content = asdict(replace(result, outputs={}))
        content["outputs"] = {
            name: {"dtype": array.dtype.name, "shape": array.shape}
            for name, array in result.outputs.items()
        }
    else:
        content = asdict(result, dict_factory=_public)
    return json.dumps(content, indent=2, default=str)


def _public(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if name != "symptom"}
