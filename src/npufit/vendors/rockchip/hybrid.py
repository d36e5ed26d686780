"""How the toolkit is to quantize a model. It lies beside the model, for the simulator's rebuild."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from npufit.vendors.rockchip.chips import CHIPS, Chip

METHOD = "normal"
_FILE = "quantization.json"


def higher_precision(chip: str) -> str:
    return "int16" if CHIPS.get(chip, Chip()).small else "fp16"


@dataclass(frozen=True)
class Hybrid:
    method: str = METHOD
    # The layers that make these compute in the higher precision.
    tensors: list[str] = field(default_factory=list)
    # For each tensor: its lowest and highest value on the toolkit's samples, and its range. The
    # toolkit renames most tensors, and those two values still tell which is which.
    ranges: dict[str, list[float]] = field(default_factory=dict)

    def write(self, model: Path) -> Path:
        model.with_name(_FILE).write_text(json.dumps(asdict(self)), encoding="utf-8")
        return model.with_name(_FILE)

    @classmethod
    def beside(cls, model: Path) -> "Hybrid | None":
        """None: the model is float, or has its scales."""
        file = model.with_name(_FILE)
        return cls(**json.loads(file.read_bytes())) if file.exists() else None
