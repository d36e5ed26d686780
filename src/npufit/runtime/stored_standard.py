"""What a bundle's stored sample is held to: its floor, its near-ties and the outputs' meanings."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np

from npufit.runtime.manifest import Manifest
from npufit.tensors.archive import read_npz, write_npz
from npufit.tensors.compare import Answer
from npufit.tensors.spec import Array, Sample
from npufit.verdict.floor import KnownFloor, Leeway, Selected
from npufit.verdict.judge import Standard
from npufit.verdict.meaning import Meaning
from npufit.verdict.sameness import Allowance

STANDARD, FLOOR = "standard.json", "floor.npz"


def write_standard(folder: Path, standard: Standard, floor: KnownFloor) -> None:
    """Of one sample."""
    leeway = floor.leeway(0)
    arrays = {
        f"noise/{draw}/{name}": _halved(array)
        for draw, (noise,) in enumerate(floor.draws)
        for name, array in noise.items()
    }
    for name, seen in leeway.seen.items():
        arrays |= {f"seen/{place}/{name}": array for place, array in enumerate(seen)}
    write_npz(folder / FLOOR, arrays)
    content = {
        "meanings": {name: asdict(each) for name, each in standard.meanings.items()},
        "floor": floor.precision,
        "selections": [asdict(each) for each in leeway.selections],
        "allowance": asdict(standard.allowance),
        **{key: getattr(standard, key) for key in ("precision", "bounded", "patience", "seeded")},
    }
    (folder / STANDARD).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_standard(folder: Path, manifest: Manifest, answer: Answer) -> Standard | None:
    """None: the bundle is of a release that stored none."""
    if STANDARD not in manifest.files:
        return None
    content = json.loads(manifest.checked_file(folder, STANDARD).read_bytes())
    draws: dict[str, Sample] = {}
    seen: dict[str, list[Array]] = {}
    for key, array in read_npz(manifest.checked_file(folder, FLOOR)).items():
        kind, number, name = key.split("/", 2)
        if kind == "noise":
            draws.setdefault(number, {})[name] = _restored(array)
        else:
            seen.setdefault(name, []).append(array)
    leeway = Leeway(seen, [Selected(**each) for each in content.pop("selections")])
    return Standard(
        [answer],
        {name: Meaning(**each) for name, each in content.pop("meanings").items()},
        KnownFloor(content.pop("floor"), [[each] for each in draws.values()], [leeway]),
        tolerance=manifest.tolerance,
        allowance=Allowance(**content.pop("allowance")),
        **content,
    )


def _halved(noise: Array) -> Array:
    """The upper half of each float32 is exact enough for noise."""
    return np.asarray(np.asarray(noise, np.float32).view(np.uint32) >> 16, np.uint16)


def _restored(halves: Array) -> Array:
    return np.asarray(halves.astype(np.uint32) << np.uint32(16)).view(np.float32)
