"""Edge inputs for a risky graph, and whether an answer to one is right. It uses none of npufit."""

from functools import cached_property

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

# An error is allowed up to this many times the largest that these runs with rounding show.
_TIMES_THE_ROUNDING, _ROUNDED_RUNS = 4, 8


def ordinary(inputs, random):
    """A sample without the state."""

    def values(spec):
        if spec.role == "signal":
            return random.standard_normal(spec.shape)
        if spec.role == "mask":
            return np.broadcast_to(np.arange(spec.shape[-1]) < 0.7 * spec.shape[-1], spec.shape)
        return random.integers(0, spec.rows or 20, spec.shape)

    given = {name: spec for name, spec in inputs.items() if spec.role != "state"}
    return {name: values(spec).astype(spec.dtype) for name, spec in given.items()}


def _padded(values, axis):
    values = values.copy()
    np.moveaxis(values, axis, 0)[(values.shape[axis] + 1) // 2 :] = 0
    return values


_EDGES = {
    "signal": {
        "silence": lambda x, _: 0 * x,
        "padded rows": lambda x, _: _padded(x, max(x.ndim - 2, 0)),
        "padded columns": lambda x, _: _padded(x, -1),
        "quiet": lambda x, _: x * 1e-2,
        "very quiet": lambda x, _: x * 2e-4,
        "loud": lambda x, _: x * 100,
    },
    "mask": {
        "a mask of zeros": lambda x, _: 0 * x,
        "a mask of ones": lambda x, _: 0 * x + 1,
        "a mask of 0 and 255": lambda x, _: 255.0 * x,
    },
    "index": {
        "each end of the table": lambda x, spec: x % 2 * (spec.rows - 1),
        "negative indices": lambda x, spec: x - spec.rows,
        "the lowest index": lambda x, spec: 0 * x - spec.rows,
        "an index past the table": lambda x, spec: 0 * x + spec.rows,
    },
    "number": {
        "zeros": lambda x, _: 0 * x,
        "negative numbers": lambda x, _: -x - 1,
        "numbers near 30,000": lambda x, _: x + 29_990,
        "numbers near a million": lambda x, _: x + 1_000_001,
    },
}


def edge_samples(inputs, usual):
    """By name. Each changes all inputs of one role."""
    for role, edges in _EDGES.items():
        own = {name: spec for name, spec in inputs.items() if spec.role == role}
        for edge, change in edges.items() if own else ():
            yield edge, usual | {n: change(usual[n], s).astype(s.dtype) for n, s in own.items()}


def runner(model):
    """From a sample to the outputs by name, with no optimisation."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return lambda sample: dict(zip(names, session.run(None, sample), strict=True))


class Judge:
    """`bits` are those of the precision's fraction, and `tolerance` is a share of the peak."""

    def __init__(self, model, usual, bits, tolerance):
        self._model, self._bits, self._tolerance = model, bits, tolerance
        self.original, self._random = runner(model), np.random.default_rng(0)
        # Quiet answers are held against the usual ones' size, as their user would hold them.
        self._peaks = {name: _peak(array) for name, array in self.original(usual).items()}

    def fault(self, sample, got):
        """What is wrong with `got`, or None. Where the original is not finite, anything goes."""
        wanted = self.original(sample)
        for name, array in got.items():
            if (array.shape, array.dtype) != (wanted[name].shape, wanted[name].dtype):
                return f"{name} is {array.dtype}{list(array.shape)}"
            error, peak = _error(array, wanted[name]), max(_peak(wanted[name]), self._peaks[name])
            if error > self._tolerance * peak:
                runs = (self._rounded_run(sample)[name] for _ in range(_ROUNDED_RUNS))
                rounding = max(_error(run, wanted[name]) for run in runs)
                if error > _TIMES_THE_ROUNDING * rounding:
                    return (
                        f"{name} is off by {error:.3g} (peak {peak:.3g}, rounding {rounding:.3g})"
                    )
        return None

    @cached_property
    def _layers(self):
        graph = onnx.shape_inference.infer_shapes(self._model).graph
        types = {value.name: value for value in (*graph.input, *graph.value_info, *graph.output)}
        for weight in graph.initializer:
            types[weight.name] = helper.make_tensor_value_info(weight.name, weight.data_type, None)
        layers = []
        for node in graph.node:
            reads = [*dict.fromkeys(filter(None, node.input))]
            edges = ([types[name] for name in names] for names in (reads, node.output))
            alone = helper.make_graph([node], "layer", *edges)
            opsets = self._model.opset_import
            layers.append(
                (reads, runner(helper.make_model(alone, opset_imports=opsets, ir_version=10)))
            )
        return layers

    def _rounded_run(self, sample):
        weights = {w.name: numpy_helper.to_array(w) for w in self._model.graph.initializer}
        known = {name: self._rounded(array) for name, array in (weights | sample).items()}
        for reads, run in self._layers:
            made = run({name: known[name] for name in reads})
            known |= {name: self._rounded(array) for name, array in made.items()}
        return known

    def _rounded(self, array):
        """Up or down by chance. The range has no end: what vanishes or overflows is a fault."""
        if array.dtype != np.float32:
            return array
        fraction, exponent = np.frexp(array.astype(float))
        # Equal fills stay equal, so that a row of them has one right answer.
        chance = np.where(np.abs(array) > 6e4, 0.5, self._random.random(array.shape))
        steps = np.floor(np.ldexp(fraction, self._bits) + chance)
        rounded, largest = np.ldexp(steps, exponent - self._bits), np.finfo(np.float32).max
        return np.asarray(np.where(np.abs(rounded) > largest, array, rounded), np.float32)


def _peak(array):
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _error(array, wanted):
    finite = np.isfinite(wanted)
    errors = np.abs(array[finite].astype(float) - wanted[finite])
    return float(np.where(np.isnan(errors), np.inf, errors).max(initial=0))
