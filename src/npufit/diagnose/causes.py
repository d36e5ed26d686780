"""The usual causes of a wrong tensor, each named only where it reproduces the values seen."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from npufit.analysis.fills import FP16_LARGEST
from npufit.diagnose.alignment import Departure
from npufit.graph.lineage import origins
from npufit.graph.queries import given, name_of
from npufit.graph.stepwise import compute
from npufit.graph.work import count_operations
from npufit.reference.inner_tensors import Noise, masked
from npufit.results import Cause, Fault
from npufit.tensors.layouts import as_reals
from npufit.tensors.spec import Array, show_shape

Reason = tuple[Cause, str]
_HEAVY = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_COLOURS = (1, 3, 4)
_FITTING_ROUNDS, _MOST_VALUES_TO_FIT = 8, 1 << 14
# A smaller change of the input is likelier a fault of the layer that reads it.
_LEAST_GAIN, _LEAST_OFFSET = 1.7, 0.3
_IMAGENET = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
_USUAL_MEAN_AND_STD = ((0, 255), (127.5, 127.5), _IMAGENET * 255, _IMAGENET)
_SAME_VALUES = 2e-3


def fault_of(model: ir.Model, departure: Departure, noise: Noise) -> Fault:
    # Of a fused layer's nodes, the one that does the work stands for it.
    heavy = [n for n in departure.nodes if n.op_type in _HEAVY and n not in departure.cleared]
    node = max(heavy, key=lambda other: count_operations([other]), default=departure.nodes[-1])
    cause, explanation = next(_reasons(model, departure, noise), (None, None))
    return Fault(
        node=origins(node)[0],
        tensor=name_of(departure.value),
        operator=node.op_type,
        nodes=origins(*departure.nodes),
        error=departure.error if np.isfinite(departure.error) else None,
        cause=cause,
        explanation=explanation,
    )


def _reasons(model: ir.Model, departure: Departure, noise: Noise) -> Iterator[Reason]:
    wanted, got = departure.wanted, departure.got
    if wanted.shape != got.shape:
        yield "shape", f"its shape is {show_shape(got.shape)}, not {show_shape(wanted.shape)}"
    if wanted.dtype.kind != "f":
        return
    yield from _overflow(model, departure, noise)
    plain = ~masked(wanted)
    wanted, got = wanted[plain].astype(np.float64), got[plain].astype(np.float64)
    if not np.isfinite(got).all():
        yield "nan", f"{np.count_nonzero(~np.isfinite(got)):,} of its values are NaN or infinite"
    # What a cause leaves unexplained must be small beside what it explains.
    noise = replace(noise, tolerance=min(noise.tolerance, departure.error / 3))
    # In int8 the rounding stays, so clipping only has to explain the most of it.
    left = departure.error / 2 if noise.traits.is_integer else noise.tolerance
    if np.ptp(got) and noise.distance(wanted.clip(got.min(), got.max()), got) <= left:
        seen = (
            f"it is cut off at {got.min() + 0:.3g} and {got.max() + 0:.3g}, where the original "
            f"runs from {wanted.min():.3g} to {wanted.max():.3g}"
        )
        seen += "; in int8, calibrate on samples that have such large values" * (
            noise.traits.is_integer
        )
        yield "saturation", seen
    for value, array in departure.known.items():
        if value.is_graph_input() and array.dtype.kind == "f":
            yield from _input_reasons(model, departure, noise, value)
    if np.abs(np.sort(wanted) - np.sort(got)).max() <= _SAME_VALUES * np.abs(wanted).max():
        yield "order", "it holds the right values in another order"
    if np.ptp(wanted) and wanted.size > 2 and not departure.guessed_scale:
        gain, offset = np.polyfit(wanted, got, 1)
        if np.ptp(got) and noise.distance(got, gain * wanted + offset) <= noise.tolerance:
            shift = _shifted(offset) * bool(abs(offset) > 1e-3 * np.abs(got).max())
            yield "scale", f"it is the right tensor multiplied by {gain:.3g}{shift}"


def _overflow(model: ir.Model, departure: Departure, noise: Noise) -> Iterator[Reason]:
    if not noise.traits.has_fp16_range and np.isfinite(departure.got).all():
        return
    if departure.value.is_graph_input():
        return
    values = [value for node in departure.nodes for value in given(node.outputs)]
    for value, array in compute(model, values, departure.known).items():
        if isinstance(array, np.ndarray) and array.dtype.kind == "f":
            peak = float(np.abs(array[~masked(array)]).max(initial=0))
            if peak > FP16_LARGEST:
                yield "overflow", f"{name_of(value)!r} reaches {peak:,.0f}, and fp16 ends at 65,504"


def _input_reasons(
    model: ir.Model, departure: Departure, noise: Noise, value: ir.Value
) -> Iterator[Reason]:
    sample, name = departure.known[value], repr(name_of(value))

    def layer(array: Array) -> Array:
        known = departure.known | {value: array.astype(sample.dtype)}
        result: Array = compute(model, [departure.value], known)[departure.value]
        return as_reals(result, departure.got) if departure.guessed_scale else result

    def gives_it(array: Array) -> bool:
        return noise.distance(departure.got, layer(array)) <= noise.tolerance

    forms = list(_misreadings(sample, name))
    if departure.guessed_scale:  # no fit can tell a gain then, so the usual ones are tried
        forms += _usual_mistakes(sample, forms[0][2], name)
    yield from (reason for reason, array, _ in forms if reason and gives_it(array))
    for reason, array, axis in forms if not departure.guessed_scale else ():
        if fitted := _normalisation(array, axis, layer, departure.got, gives_it):
            change = _renormalised(*fitted, name, float(np.sqrt(np.mean(np.square(sample)))))
            if reason and change:
                yield reason[0], f"{reason[1]}; also, {change[1]}"
            elif found := reason or change:
                yield found
    if departure.value is value:
        yield "other input", f"the other run's {name} is not this sample; leave out --inputs"


def _misreadings(sample: Array, name: str) -> Iterator[tuple[Reason | None, Array, int | None]]:
    """The input as a careless program hands it over, and the axis of its colours."""
    axes = [axis for axis in (-3, -1) if sample.ndim >= 3 and sample.shape[axis] in _COLOURS]
    axis = axes[0] if axes else None
    yield None, sample, axis
    if axis is not None and sample.shape[axis] == 3:
        reason: Reason = "RGB/BGR", f"the input {name} has red and blue swapped: RGB against BGR"
        yield reason, np.flip(sample, axis), axis
    if sample.ndim >= 3:
        *batch, first, second, third = sample.shape
        reason = "input layout", f"the input {name} is read in another layout: NHWC against NCHW"
        for source, target, shape in (
            (-3, -1, (second, third, first)),
            (-1, -3, (third, first, second)),
        ):
            yield reason, np.moveaxis(sample, source, target).reshape(sample.shape), axis
            yield reason, np.moveaxis(sample.reshape(*batch, *shape), target, source), axis


def _usual_mistakes(
    sample: Array, axis: int | None, name: str
) -> Iterator[tuple[Reason | None, Array, int | None]]:
    for numbers in _USUAL_MEAN_AND_STD:
        mean, std = (np.reshape(number, (-1, 1, 1) if axis == -3 else -1) for number in numbers)
        if len(mean) == 1 or (axis and sample.shape[axis] == len(mean)):
            seen = f"the layer acts as if the normalisation of {name} were"
            yield ("not normalised", f"{seen} left out"), sample * std + mean, axis
            yield ("normalised twice", f"{seen} applied twice"), (sample - mean) / std, axis


def _normalisation(
    array: Array,
    axis: int | None,
    layer: Callable[[Array], Array],
    got: Array,
    gives_it: Callable[[Array], bool],
) -> tuple[Array, Array] | None:
    """A gain and an offset for each colour with which the layer gives `got`, by Gauss-Newton."""
    count = 1 if axis is None else array.shape[axis]
    shape = (count, 1, 1) if axis == -3 else (count,) if axis else ()
    step = got.size // _MOST_VALUES_TO_FIT | 1

    def changed(numbers: Array) -> Array:
        return np.asarray(array * numbers[:count].reshape(shape) + numbers[count:].reshape(shape))

    def miss(numbers: Array) -> Array:
        return np.asarray(layer(changed(numbers)).ravel()[::step] - got.ravel()[::step], float)

    numbers, before = np.repeat([1.0, 0.0], count), np.inf
    for _ in range(_FITTING_ROUNDS):
        residual, nudge = miss(numbers), 1e-2 * max(np.abs(numbers).max(), 1e-3)
        if not (size := float(np.linalg.norm(residual))) < 0.9 * before:
            break
        slopes = np.stack(
            [miss(numbers + nudge * unit) - residual for unit in np.eye(2 * count)], 1
        )
        if not np.isfinite(slopes).all():
            break
        numbers, before = numbers - nudge * np.linalg.lstsq(slopes, residual, rcond=None)[0], size
    gains, offsets = numbers[:count], numbers[count:]
    return (gains, offsets) if gains.min() > 0 and gives_it(changed(numbers)) else None


def _renormalised(gains: Array, offsets: Array, name: str, size: float) -> Reason | None:
    gain, offset = float(gains.mean()), float(offsets.mean())
    shifted = abs(offset) > _LEAST_OFFSET * gain * size
    if 1 / _LEAST_GAIN < gain < _LEAST_GAIN and not shifted:
        return None
    seen = f"the layer acts as if {name} were {gain:.3g} times the sample"
    seen += _shifted(offset) * shifted
    # (x - mean) / std moves values down, and undoing it moves them up.
    if offset > 0 if shifted else gain > 1:
        return "not normalised", f"{seen}, as when the normalisation is left out"
    return "normalised twice", f"{seen}, as when the normalisation is applied twice"


def _shifted(offset: float) -> str:
    return f", {'plus' if offset > 0 else 'minus'} {abs(offset):.3g}"
