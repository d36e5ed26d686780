"""What every compiler or engine offers to a build."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from npufit.backends import sdk
from npufit.codes import REFUSAL
from npufit.errors import NpufitError
from npufit.kinds import Engine, Ran
from npufit.results import Finding, Int8Form, Layers, Placed, Symptom
from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Manifest, Part, Settings
from npufit.runtime.plugins import vendors
from npufit.tensors.dump import Recorded
from npufit.tensors.raw import Quantization, View
from npufit.tensors.spec import Array, Sample
from npufit.timings import CompiledLayer, LayerTime

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class Int8Plan:
    """How an int8 build is made. Nodes go by their names in the request's model."""

    # None: the plain one, by each tensor's lowest and highest value.
    method: str | None = None
    # Nodes in a higher precision.
    sensitive: tuple[str, ...] = ()
    # Nodes at the model's end that must join their inputs after these have left int8.
    mixing: tuple[str, ...] = ()
    # Where npufit quantizes. None: the one that is fastest in the engine.
    form: Int8Form | None = None

    @property
    def kept(self) -> set[str]:
        return {*self.sensitive, *self.mixing}


@dataclass(frozen=True)
class Request:
    model: "ir.Model"
    settings: Settings
    samples: Sequence[Sample]
    # Where the part's files for a bundle go.
    folder: Path
    # What an int8 build takes its scales from.
    calibration: Iterable[Sample] = ()
    # For one of many throwaway builds: a time limit of its own, and no place in the cache.
    trial_seconds: float | None = None
    # Nodes that the compiler puts on the NPU only when it is asked to.
    requested: Sequence[str] = ()
    plan: Int8Plan = field(default_factory=Int8Plan)
    # How long the compiler may search for faster code.
    tune_seconds: float = 0
    # Whether only its layers and their times are wanted. It may then give no file and no outputs.
    times_only: bool = False


@dataclass(frozen=True)
class Recording:
    """What a simulator answered during a compile, and for which files."""

    # The part's own file first.
    hashes: Sequence[str]
    # The part's inputs and outputs for each sample.
    runs: Sequence[tuple[Sequence[Array], Sequence[Array]]]
    ran: Ran = "simulator"


@dataclass(frozen=True)
class Compilation:
    """`part` and `outputs` are there if it built and ran; a finding says why not."""

    findings: Sequence[Finding]
    part: Part | None = None
    outputs: Sequence[Sample] = ()
    layers: Layers | None = None
    # Where the settings ask for them: the part's outputs that are integers in place of floats.
    raw_outputs: Mapping[str, Quantization] = field(default_factory=dict)
    tail: Mapping[str, View] = field(default_factory=dict)
    # After a failure: vendor options with which the compiler says that it may get past it.
    workaround: Mapping[str, object] = field(default_factory=dict)
    # Of a model in several parts: those before `part`, and the nodes of each.
    earlier: Sequence[Part] = ()
    placed: Sequence[Placed] = ()
    # What ran the samples, if not the backend's own engine.
    engine: Engine | None = None
    recordings: Sequence[Recording] = ()
    # Where the compiler tells the work of each layer.
    compiled_layers: Sequence[CompiledLayer] = ()
    notices: Sequence[str] = ()

    @property
    def parts(self) -> list[Part]:
        return [*self.earlier, self.part] if self.part else []


def refusal(message: str, fix: str | None = None, code: str = REFUSAL) -> Compilation:
    """Of the whole model."""
    finding = Finding(code, "refused", (), message, fix, None, "compiler", Symptom.of(message))
    return Compilation([finding])


class Backend(ABC):
    toolchain: str
    # What executes the samples in `compile`.
    engine: Engine
    # If not, the outputs of `compile` are those of the model that it was given.
    runs_its_builds = True
    needs_static_shapes = False
    # It cuts larger integers. And whether it rounds them, as it does floats.
    largest_integer: float = math.inf
    computes_integers_in_floats = False
    # How `npufit sdk install` gets the toolchain; or else what the user does.
    recipe: sdk.Recipe | None = None
    how_to_install = "Install it, or leave out --toolkit"
    # Those for which the toolchain has a setting of its own.
    input_formats: tuple[str, ...] = ()
    # Its own quantizer's name for calibrating by the extremes. None: it takes int8 as QDQ.
    method: str | None = None

    def installed_version(self, wanted: str | None) -> str | None:
        """The version that would be used, or None if `wanted` (None: any) is not installed.

        A backend without a `recipe` overrides this.
        """
        environment = sdk.find(self.recipe, wanted) if self.recipe else None
        return environment.version if environment else None

    @abstractmethod
    def compile(self, request: Request) -> Compilation:
        """Builds the model, and runs the samples."""

    @abstractmethod
    def simulate(self, folder: Path, manifest: Manifest, part: Part) -> Executor:
        """Runs a bundle's part on this machine."""

    def prepare(self, wanted: str | None) -> None:
        """A compile will follow, so a toolchain that is slow to start may start now."""
        return

    def open_binary(self, folder: Path, manifest: Manifest, part: Part) -> Executor | None:
        """Executes the part's own file on this machine, where `simulate` runs another form."""
        return None

    def stand_in(self, settings: Settings) -> str | None:
        """Why what runs on this machine is not what ships, if that is so."""
        return None

    def higher_precision(self, chip: str, *, mixing: bool) -> str:
        """What a plan's sensitive or mixing nodes are kept in."""
        return "fp32"

    def final_options(self, model: "ir.Model", settings: Settings) -> dict[str, object]:
        """Vendor options for faster code, which take too long for each compile of a search."""
        return {}

    def gives_times(self, settings: Settings) -> bool:
        """Whether its compiler tells how long a model takes on the chip."""
        return False

    def products_per_cycle(self, settings: Settings) -> int | None:
        """The most multiply-adds in one of the cycles that its compiler counts, if known."""
        return None

    def newest_opset(self) -> int | None:
        """Where the installed version decides this, and not the profile."""
        return None

    def command(self, part: Part, settings: Settings) -> str | None:
        """What compiles this ONNX part by hand, if one command does."""
        return None

    def dump(
        self, folder: Path, manifest: Manifest, part: Part, inputs: Sequence[Array]
    ) -> list[Recorded]:
        """The outputs of the part's inner layers in one run, where they can be read."""
        return []

    def scales(self, folder: Path, manifest: Manifest, part: Part) -> dict[str, Quantization]:
        """Of the part's inner tensors by name, which a board dumps as bare integers."""
        return {}

    def profile(
        self, folder: Path, manifest: Manifest, part: Part, inputs: Sequence[Array]
    ) -> list[LayerTime]:
        """The time of each of the part's layers, where its engine tells."""
        return []

    def reproducer(self, settings: Settings) -> str:
        """Python that defines `build_and_run(model, feeds)` with the vendor's tools alone."""
        raise NpufitError(
            f"npufit cannot write a script for {self.toolchain}. Choose another target."
        )


def get_backend(name: str) -> Backend:
    """A folder here with a `backend.py` that defines `BACKEND`, or else a vendor's."""
    if name in _host_backends():
        backend: Backend = resolve_name(f"{__package__}.{name}.backend:BACKEND")
    elif name in vendors():
        backend = resolve_name(vendors()[name].backend)
    else:
        raise NpufitError(
            f"this npufit has no backend {name!r}. Install its vendor's plug-in, upgrade npufit, "
            "or correct the name."
        )
    return backend


def backend_names() -> list[str]:
    return sorted({*_host_backends(), *vendors()})


def _host_backends() -> list[str]:
    return [path.parent.name for path in Path(__file__).parent.glob("*/backend.py")]
