"""What runs one part, and the conversions around it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from npufit.compat import zip
from npufit.errors import NpufitError
from npufit.kinds import Engine, Ran
from npufit.runtime.manifest import Part, Settings
from npufit.tensors.raw import Quantization
from npufit.tensors.spec import Array, Sample, conform


class Executor(ABC):
    engine: Engine
    ran: Ran = "binary"
    notices: tuple[str, ...] = ()
    # Whether `run` writes into the arrays that it is given.
    fills_buffers = False
    # Whether the backend's `simulate` gives the same answers in far less time.
    has_faster_simulator = False

    @abstractmethod
    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        """The part's outputs for its inputs, both in the manifest's order."""

    @abstractmethod
    def close(self) -> None: ...


class LateExecutor(Executor):
    """It opens its part when that is first run."""

    def __init__(self, start: Callable[[], Executor], engine: Engine) -> None:
        self._start, self.engine = start, engine

    @cached_property
    def _real(self) -> Executor:
        return self._start()

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        return self._real.run(inputs)

    def close(self) -> None:
        if "_real" in vars(self):
            self._real.close()


def is_host_engine(engine: str) -> bool:
    """One that runs on any machine. It is a file here, ENGINE_executor.py."""
    return engine.isidentifier() and find_spec(f"{__package__}.{engine}_executor") is not None


def open_on_host(file: Path, part: Part, settings: Settings) -> Executor:
    name = part.engine
    try:
        module = import_module(f"{__package__}.{name}_executor")
    except ModuleNotFoundError as error:
        package = "it" if error.name == "onnxruntime" else f"the extra npufit[{name}]"
        raise NpufitError(
            f"{file} runs in {name}, and {error.name} is not installed. Install {package}."
        ) from error
    executor: Executor = getattr(module, f"{name.capitalize()}Executor")(file, part, settings)
    return executor


def part_inputs(part: Part, tensors: Sample) -> list[Array]:
    return [conform(tensors[spec.name], spec) for spec in part.inputs]


def as_raw(
    part: Part, outputs: Sequence[Array], raw_outputs: Mapping[str, Quantization]
) -> list[Array]:
    """Some engines scale an integer output before they hand it over. This undoes that exactly."""
    return [
        raw_outputs[spec.name].to_raw(array.reshape(spec.static_shape or ()))
        if spec.name in raw_outputs and array.dtype.kind == "f"
        else array
        for spec, array in zip(part.outputs, outputs, strict=True)
    ]


def with_part_outputs(
    part: Part, tensors: Sample, outputs: Sequence[Array], constants: Sample
) -> Sample:
    tensors = {**tensors, **{name: array.copy() for name, array in constants.items()}}
    for spec, array in zip(part.outputs, outputs, strict=True):
        tensors[spec.name] = conform(array, spec)
    tensors.update({name: tensors[source].copy() for name, source in part.copies.items()})
    return tensors
