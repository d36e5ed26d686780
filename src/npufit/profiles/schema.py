"""The profile format. docs/profiles.md describes each key."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from npufit.errors import choices
from npufit.model.opsets.convert import WORKING_OPSET
from npufit.profiles.measures import MEASURES
from npufit.profiles.patterns import PATTERNS

FORMAT_VERSION = 1
Evidence = Literal["measured", "documented"]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class Limit(_Table):
    """Broken by a node whose `measure` is out of bounds, or which ends the `pattern`."""

    operators: list[str] = []
    measure: str | None = None
    max: int | float | None = None
    one_of: list[int | float | str] | None = None
    pattern: str | None = None
    verdict: Literal["cpu", "refused", "wrong", "risk"]
    evidence: Evidence

    @field_validator("measure", "pattern")
    @classmethod
    def _known(cls, name: str, info: ValidationInfo) -> str:
        known = MEASURES if info.field_name == "measure" else PATTERNS
        if name not in known:
            raise ValueError(f"{name!r} is unknown. {choices(name, known, most=len(known))}")
        return name

    @model_validator(mode="after")
    def _complete(self) -> "Limit":
        bounded = self.max is not None or self.one_of is not None
        if (self.measure is None) == (self.pattern is None) or bounded != bool(self.measure):
            raise ValueError("give either a pattern, or a measure with max or one_of")
        return self


class Operators(_Table):
    """Where each operator runs when it breaks no limit. One that is not listed is unknown."""

    evidence: Evidence
    all_standard: bool = False
    supported: list[str] = []
    cpu: list[str] = []
    refused: list[str] = []


class Profile(_Table):
    format: int
    name: str
    description: str
    backend: str
    chip: str
    toolkit: str | None = None
    precisions: list[Literal["fp32", "fp16"]] = Field(min_length=1)
    static_shapes: bool
    opset: int | None = Field(default=None, ge=WORKING_OPSET, le=WORKING_OPSET)
    operators: Operators
    limits: dict[str, Limit] = {}
