"""`--constant`: inputs that become weights, so that simplification folds what they decide."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from npufit.arguments import Constants
from npufit.errors import NpufitError, require_known
from npufit.graph.queries import name_of, spec_of
from npufit.graph.shapes import bind_symbols
from npufit.graph.size_limits import require_bounded
from npufit.tensors.archive import read_arrays
from npufit.tensors.spec import Array, Sample, as_array, show_shape


def pin_constants(graph: ir.Graph, constants: Constants) -> Sample:
    """Removes these inputs. Returns their values, in the types and shapes that they had."""
    if not isinstance(constants, Mapping):
        raise NpufitError(f"constants is {constants!r}. Give values by name, as {{'sr': 16000}}")
    inputs, pinned = {name_of(value): value for value in graph.inputs}, {}
    for name, given in constants.items():
        require_known(name, inputs, "--constant: the model has no input")
        value = inputs[name]
        try:
            pinned[name] = array = _accepted(value, _read(given))
        except NpufitError as error:
            raise NpufitError(f"--constant {name}: {error}") from None
        sizes = zip(spec_of(value).shape or (), array.shape, strict=False)
        bind_symbols(graph, {symbol: size for symbol, size in sizes if isinstance(symbol, str)})
        graph.inputs.remove(value)
        value.shape, value.const_value = ir.Shape(array.shape), ir.tensor(array, name=name)
        graph.initializers.add(value)
    if pinned and not graph.inputs:
        raise NpufitError("--constant pins every input, so nothing is left to run. Leave one free.")
    return pinned


def _read(given: object) -> Array:
    if isinstance(given, str | os.PathLike):
        if not Path(given).is_file():
            raise NpufitError(
                f"{os.fspath(given)!r} is neither a value nor a file. Give a number, true or "
                "false, a list such as [1,2], or a .npy."
            )
        given = read_arrays(Path(given))
    try:
        array = as_array(given)
    except ValueError:  # rows of different lengths
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise NpufitError("that is not one array of numbers. Give a number, a list or a .npy.")
    return array


def _accepted(value: ir.Value, array: Array) -> Array:
    """A lone number fills the input."""
    spec = spec_of(value)
    if not isinstance(value.type, ir.TensorType):
        raise NpufitError(f"it has type {value.type}, and only a tensor can be pinned.")
    if array.size == 1 and spec.shape is not None and not spec.takes(array.shape):
        if not all(isinstance(size, int) for size in spec.shape[1:]):
            raise NpufitError(
                f"the input is {show_shape(spec.shape)}, so one number cannot fill it. Pin its "
                "sizes with --shape, or give a .npy."
            )
        require_bounded(value)
        shape = [size if isinstance(size, int) else 1 for size in spec.shape]
        array = np.full(shape, array.reshape(()))
    return spec.accept(array).copy()
