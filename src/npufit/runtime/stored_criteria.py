"""What a bundle's stored sample is held to: its floor, its near-ties and the outputs' meanings."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from npufit.runtime.decoder import Decoder
from npufit.runtime.manifest import Manifest
from npufit.runtime.stored_sample import BUILT, read_each, write_each
from npufit.tensors.compare import Answer
from npufit.tensors.spec import Array, Sample
from npufit.verdict.floor import KnownFloor, Selected, TieTolerance
from npufit.verdict.judge import Criteria
from npufit.verdict.meaning import Meaning
from npufit.verdict.sameness import Allowance

CRITERIA, FLOOR = "standard.json", "floor.npz"


def write_criteria(folder: Path, criteria: Criteria, floor: KnownFloor) -> None:
    """Of one sample, or of the steps of one stream."""
    all_ties, steps = [*map(floor.ties, range(len(criteria.answers)))], []
    for step, ties in enumerate(all_ties):
        arrays = {
            f"noise/{draw}/{name}": _halved(array)
            for draw, noises in enumerate(floor.draws)
            for name, array in noises[step].items()
        }
        for name, seen in ties.seen.items():
            arrays.update({f"seen/{place}/{name}": array for place, array in enumerate(seen)})
        steps.append(arrays)
    write_each(folder / FLOOR, steps)
    content = {
        "meanings": {name: asdict(meaning) for name, meaning in criteria.meanings.items()},
        "floor": floor.precision,
        "selections": [asdict(selection) for selection in all_ties[0].selections],
        "tolerance": criteria.tolerance,
        "allowance": asdict(criteria.allowance),
        "patience": criteria.loss_factor,
        **{key: getattr(criteria, key) for key in ("precision", "bounded", "seeded")},
    }
    if criteria.reader:
        content["decodes"] = True
    (folder / CRITERIA).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_criteria(
    folder: Path, manifest: Manifest, answers: Sequence[Answer], within: str = ""
) -> Criteria:
    if within + CRITERIA not in manifest.files:
        return _of_a_tolerance(manifest, answers)
    content = json.loads(manifest.checked_file(folder, within + CRITERIA).read_bytes())
    selections, all_ties = [Selected(**fields) for fields in content.pop("selections")], []
    draws: dict[str, list[Sample]] = {}
    for step, arrays in enumerate(read_each(folder, manifest, within + FLOOR)):
        seen: dict[str, list[Array]] = {}
        for key, array in arrays.items():
            kind, number, name = key.split("/", 2)
            if kind == "noise":
                draws.setdefault(number, [{} for _ in answers])[step][name] = _restored(array)
            else:
                seen.setdefault(name, []).append(array)
        all_ties.append(TieTolerance(seen, selections))
    built, decodes = within + BUILT, content.pop("decodes", False) and manifest.decode
    return Criteria(
        answers,
        {name: _meaning(fields) for name, fields in content.pop("meanings").items()},
        KnownFloor(content.pop("floor"), [*draws.values()], all_ties),
        allowance=Allowance(**content.pop("allowance")),
        loss_factor=content.pop("patience"),
        built=read_each(folder, manifest, built) if built in manifest.files else (),
        reader=Decoder.read(folder, decodes).reader if decodes else None,
        **(content if within else {**content, "tolerance": manifest.tolerance}),
    )


def _of_a_tolerance(manifest: Manifest, answers: Sequence[Answer]) -> Criteria:
    """The first release stored a tolerance, and the scores behind each choice."""
    precision, tolerance = manifest.settings.precision, manifest.tolerance
    precision = precision if manifest.compiled else "fp32"
    all_ties = []
    for answer in answers:
        seen = {n: d.reach(answer.outputs[n], tolerance) for n, d in answer.decisions.items()}
        all_ties.append(TieTolerance(seen))
    floor = KnownFloor(precision, (), all_ties)
    return Criteria(answers, {}, floor, precision, tolerance).within(tolerance)


def _meaning(stored: dict[str, Any]) -> Meaning:
    unnamed = stored.pop("unnamed", None)
    return Meaning(**stored, unnamed=unnamed and _meaning(unnamed))


def _halved(noise: Array) -> Array:
    """The upper half of each float32 is exact enough for noise."""
    return np.asarray(np.asarray(noise, np.float32).view(np.uint32) >> 16, np.uint16)


def _restored(halves: Array) -> Array:
    return np.asarray(halves.astype(np.uint32) << np.uint32(16)).view(np.float32)
