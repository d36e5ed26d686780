"""The keywords of the commands, in groups by the step that reads them. See docs/commands.md."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from npufit.arguments import Constants, Place, Shapes, Tasks
from npufit.files import StrPath
from npufit.tensors.camera import PictureOptions
from npufit.tensors.samples import Inputs
from npufit.verdict.judge import Metric


@dataclass(frozen=True)
class ModelOptions:
    """How the user's file is read and called."""

    shapes: Shapes | None = None
    constants: Constants | None = None
    outputs: Sequence[str] | None = None
    state: Mapping[str, str] | None = None
    max_length: int | None = None


@dataclass(frozen=True)
class DecodeOptions:
    """What turns the model's outputs into a result."""

    decode: StrPath | None = None
    threshold: float | None = None
    overlap: float | None = None
    names: StrPath | Sequence[str] | None = None
    anchors: StrPath | Sequence[float] | None = None


@dataclass(frozen=True)
class ReferenceOptions:
    """The samples, and how the answers to them are judged."""

    inputs: Inputs | None = None
    expected: Inputs | None = None
    labels: StrPath | None = None
    tolerance: float | None = None
    metric: Metric | None = None
    task: Tasks | None = None


@dataclass(frozen=True)
class TargetOptions:
    # None: the compiler is asked if it is installed.
    compiler: bool | None = True
    precision: str | None = None
    toolkit: str | None = None
    opset: int | None = None
    engine: str | None = None
    threads: int | None = None
    vendor_options: Mapping[str, Any] | None = None
    raw_outputs: bool = False


@dataclass(frozen=True)
class PlacementOptions:
    place: Place | None = None
    colocate: Sequence[Sequence[str]] = ()
    strict: bool = False
    strict_placement: bool = False


@dataclass(frozen=True)
class SearchOptions:
    approximate: bool = False
    disable_rules: Iterable[str] = ()
    repair: bool = True
    budget: float | None = None
    tune: float | None = None


@dataclass(frozen=True)
class Options:
    model: ModelOptions = ModelOptions()
    pictures: PictureOptions = PictureOptions()  # noqa: RUF009 (it is frozen too)
    decoding: DecodeOptions = DecodeOptions()
    reference: ReferenceOptions = ReferenceOptions()
    target: TargetOptions = TargetOptions()
    placement: PlacementOptions = PlacementOptions()
    search: SearchOptions = SearchOptions()

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Options":
        """From a command's own arguments, some of which are no options."""
        known = cls().keywords()
        return cls().updated(**{name: arguments[name] for name in known if name in arguments})

    def keywords(self) -> dict[str, Any]:
        return {name: value for group in vars(self).values() for name, value in vars(group).items()}

    def updated(self, **keywords: Any) -> "Options":
        """Each keyword goes to its own group."""
        groups = {}
        for name, group in vars(self).items():
            own = [field.name for field in fields(group) if field.name in keywords]
            groups[name] = replace(group, **{key: keywords.pop(key) for key in own})
        assert not keywords, keywords
        return Options(**groups)
