"""A bundle's `.bin`, executed on a PC node by node. Nothing of the bundle's sim/ folder is read."""

import math
import re
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from npufit import progress
from npufit.backends.sdk import Environment
from npufit.backends.worker import WorkerDied, WorkerError
from npufit.errors import NpufitError, summary
from npufit.kinds import Engine, Ran
from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Manifest, Part
from npufit.tensors.spec import Array, Sample, conform
from npufit.vendors.horizon.bpu import Bpu, names_fit
from npufit.vendors.horizon.contents import BPU, Contents, Node, read_contents
from npufit.vendors.horizon.cpu_nodes import as_model, computed_inputs
from npufit.vendors.horizon.layouts import read_layouts
from npufit.vendors.horizon.mapper import Mapper, signed
from npufit.vendors.horizon.match import differences, in_part_order

_FIX = "Copy or build the bundle again."
_NO_KERNEL = re.compile("NOT_IMPLEMENTED|No Op registered|not a registered")


class _OnlyOnBoard(Exception):
    """A part of the file that a board can run, and a PC cannot."""


def open_binary(
    environment: Environment, file: Path, manifest: Manifest, part: Part
) -> Executor | None:
    progress.step(f"opening {file.name} in Horizon's BPU simulator")
    mapper = Mapper(environment.python, manifest.settings, part)
    try:
        return Binary(mapper, file, manifest, part)
    except _OnlyOnBoard as error:
        mapper.close()
        progress.announce(f"{file.name} cannot be executed on a PC: {error}.")
        return None
    except BaseException:
        mapper.close()
        raise


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except WorkerDied as error:
        raise NpufitError(f"Horizon's toolchain {error} on {file}. {_FIX}") from error
    except (WorkerError, LookupError, ValueError) as error:
        raise NpufitError(
            f"{file} is damaged, or is not a Horizon model ({summary(error)}). {_FIX}"
        ) from error


def _unpack(mapper: Mapper, file: Path, manifest: Manifest, part: Part) -> Contents:
    mapper.unpack(file)
    as_stored = read_contents(mapper.folder)
    contents = in_part_order(as_stored, part)
    difference = next(differences(contents, manifest, part), None)
    for (_, listed), found in zip(part.sides, read_layouts(mapper, as_stored, part), strict=True):
        for name, layout in listed.items():
            if layout and replace(layout, scale=None, zero_point=None) != found.get(name):
                difference = difference or f"its {name!r} has another layout than in the manifest"
    if difference:
        raise NpufitError(f"{file} is not the model of this bundle: {difference}. {_FIX}")
    return contents


def _open_nodes(mapper: Mapper, contents: Contents) -> None:
    for number, node in enumerate(contents.nodes):
        if node.operator == BPU:
            if not names_fit(node):
                raise _OnlyOnBoard("a tensor's name is too long for hbdk-sim; build it again")
        else:
            reason = f"nothing here runs its CPU node {node.name!r} ({node.operator})"
            if (model := as_model(node, contents)) is None:
                raise _OnlyOnBoard(reason)
            ir.save(model, file := mapper.folder / f"{number}.onnx")
            try:
                mapper.open(file, slot=number)
            except WorkerError as error:
                if _NO_KERNEL.search(str(error)):
                    raise _OnlyOnBoard(reason) from error
                raise ValueError(f"its node {node.name!r} is not valid: {error}") from error


class Binary(Executor):
    engine: Engine = "simulator"
    ran: Ran = "binary"
    has_faster_simulator = True

    def __init__(self, mapper: Mapper, file: Path, manifest: Manifest, part: Part) -> None:
        with _reading(file):
            contents = _unpack(mapper, file, manifest, part)
            _open_nodes(mapper, contents)
            self._bpu = Bpu(mapper, contents)
        self.notices: tuple[str, ...] = (
            "this ran the .bin file on this PC: its BPU code in Horizon's simulator hbdk-sim, "
            "and its CPU nodes in Horizon's onnxruntime",
            *(
                f"the .bin file takes the input {name!r} as NCHW, and the manifest has it as NHWC: "
                "transpose it on a board, or build the bundle again"
                for name in contents.transposed
            ),
        )
        self._mapper, self._contents, self._file, self._part = mapper, contents, file, part
        self._close, self._lock = weakref.finalize(self, mapper.close), threading.Lock()

    def close(self) -> None:
        self._close()

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        contents = self._contents
        tensors = dict(contents.constants)
        for name, array in zip(contents.inputs, inputs, strict=True):
            tensors[name] = self._as_taken(name, array)
        with self._lock:
            for number, node in enumerate(contents.nodes):
                try:
                    tensors |= self._run_node(number, node, tensors)
                except (WorkerError, WorkerDied) as error:
                    raise NpufitError(
                        f"{self._file} fails at its {node.operator} node {node.name!r}: "
                        f"{'the simulator ' * isinstance(error, WorkerDied)}{summary(error)}. "
                        "Check the inputs, or build the bundle again."
                    ) from error
        outputs = zip(contents.outputs, self._part.outputs, strict=True)
        return [conform(tensors[name], spec) for name, spec in outputs]

    def _as_taken(self, name: str, array: Array) -> Array:
        """The BPU reads NV12 itself. It takes other frames as signed bytes, some as NCHW."""
        if name in self._contents.transposed:
            return array.transpose(0, 3, 1, 2)
        if self._contents.formats[name] in ("featuremap", "nv12"):
            return array
        planar = array.shape != self._contents.tensors[name].shape
        return signed(array.transpose(0, 3, 1, 2) if planar else array)

    def _run_node(self, number: int, node: Node, tensors: Sample) -> Sample:
        mapper, contents = self._mapper, self._contents
        if node.operator == BPU:
            arrays = self._bpu.run(node, [tensors[name] for name in node.inputs])
        else:
            inputs = [tensors[name] for name in computed_inputs(node, contents)]
            arrays = mapper.run(inputs, frames=(), slot=number)
        results = {}
        for name, array in zip(filter(None, node.outputs), arrays, strict=True):
            tensor = contents.tensors[name]
            if array.size != math.prod(tensor.shape):
                said = f"it gives {array.size} values for {math.prod(tensor.shape)}"
                raise WorkerError(said, ValueError.__name__)
            results[name] = np.asarray(array, tensor.dtype).reshape(tensor.shape)
        return results
