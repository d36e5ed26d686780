"""Faults of a node's spelling, and of its place in the model."""

import operator

import onnx_ir as ir

from npufit.analysis.indices import counted_from_start, index_of
from npufit.analysis.integer_bounds import IntegerBounds, is_integer
from npufit.analysis.rotary import swapped_halves
from npufit.graph.axes import axes_of
from npufit.graph.defaults import omitted_attributes
from npufit.graph.queries import (
    attribute,
    constant,
    given,
    input_at,
    is_constant,
    made_by,
    read_by,
    reads,
    sole_consumer,
    static_shape,
)
from npufit.profiles.patterns.convolutions import folds_into_conv
from npufit.profiles.patterns.pattern import Match, pattern

NEGATIVE_INDEX, TRUNCATION = "NF185", "NF186"
SOFTMAX_OF_ONE, WINDOW_PAST_THE_IMAGE, TALL_BATCH = "NF171", "NF172", "NF174"
MERGED_ACTIVATION, COPIES_ON_LONG_ROW = "NF181", "NF183"
LONGEST_ROW = 8192
OMITTED, _TALLEST = "omitted_attributes", 1024


@pattern(
    "NF150",
    "the size of an output depends on the data",
    "end the model before this node with --outputs, and do the rest in your program",
)
def _data_dependent_shape(node: ir.Node) -> Match | None:
    fixed_inputs = all(static_shape(value) is not None for value in reads(node))
    tensors = [value for value in given(node.outputs) if isinstance(value.type, ir.TensorType)]
    if fixed_inputs and any(static_shape(value) is None for value in tensors):
        return Match("the size of its output depends on the data")
    return None


@pattern("NF179", "an attention looks for NaN in its Softmax")
def _nan_guard(node: ir.Node) -> Match | None:
    if node.op_type == "IsNaN" and made_by(node.inputs[0], "Softmax"):
        return Match("it expects NaN from the Softmax of a fully masked row, and gets numbers")
    return None


@pattern("NF153", "a normalisation leaves attributes to their defaults")
def _omitted_norm_attributes(node: ir.Node) -> Match | None:
    omitted = [name for name in ("axis", "epsilon") if name not in node.attributes]
    return Match(f"it leaves {' and '.join(omitted)} to the default") if omitted else None


@pattern("NF176", "attributes are left to their defaults")
def _omitted_attributes(node: ir.Node) -> Match | None:
    omitted = omitted_attributes(node)
    return Match(f"it leaves {' and '.join(omitted)} to the default") if omitted else None


@pattern("NF154", "a recurrent layer has the attribute layout")
def _explicit_layout(node: ir.Node) -> Match | None:
    return Match("it has the attribute layout") if "layout" in node.attributes else None


@pattern("NF155", "a recurrent layer has no bias")
def _no_bias(node: ir.Node) -> Match | None:
    return Match("it has no bias") if input_at(node, 3) is None else None


@pattern("NF165", "only the last state of a recurrent layer is used")
def _last_state_only(node: ir.Node) -> Match | None:
    steps = node.outputs[0]
    # A draft's outputs have no readers yet.
    unused = node.graph is not None and not steps.uses() and not steps.is_graph_output()
    return Match("only its last state is used") if unused else None


@pattern("NF164", "a Pad also crops")
def _negative_pads(node: ir.Node) -> Match | None:
    pads = constant(input_at(node, 1))
    return Match("it has negative pads") if pads is not None and (pads < 0).any() else None


@pattern(COPIES_ON_LONG_ROW, "a Pad copies values on to a long row")
def _copies_on_long_row(node: ir.Node) -> Match | None:
    if node.op_type != "Pad" or attribute(node, "mode") not in ("edge", "reflect"):
        return None
    length = (1, *(static_shape(node.outputs[0]) or ()))[-1]
    seen = f"it pads with copies, and its rows are {length:,} long, over {LONGEST_ROW:,}"
    return Match(seen) if length > LONGEST_ROW else None


def _ends_in_reshape(node: ir.Node) -> bool:
    """Whether a compiler computes it as a Conv of an image, and reshapes the result."""
    if node.op_type == "Relu" or (node.op_type == "Add" and folds_into_conv(node)):
        before = min(given(node.inputs), key=is_constant).producer()
        return before is not None and _ends_in_reshape(before)
    if len(static_shape(node.outputs[0]) or ()) == 4:
        return False
    by_weights = node.op_type in ("Gemm", "MatMul") and is_constant(node.inputs[1])
    return by_weights or node.op_type == "AveragePool"


@pattern(
    "NF161",
    "the model ends in a node that only moves values",
    "end the model before this node with --outputs, or build with --raw-outputs",
)
def _moves_at_output(node: ir.Node) -> Match | None:
    if not any(v.is_graph_output() and v.dtype == ir.DataType.FLOAT for v in node.outputs):
        return None
    if _ends_in_reshape(node):
        return Match("it ends the model, with a Reshape of the compiler's own")
    moves = ("Concat", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze")
    return Match("it only moves values, and ends the model") if node.op_type in moves else None


@pattern(SOFTMAX_OF_ONE, "a Softmax is over one value")
def _softmax_of_one(node: ir.Node) -> Match | None:
    shape, axes = static_shape(node.inputs[0]), axes_of(node)
    single = shape and axes and shape[axes[0]] == 1
    return Match("its axis holds one value, as in an attention to one token") if single else None


@pattern("NF167", "a Not of an Equal is a not_equal")
def _not_equal(node: ir.Node) -> Match | None:
    equal = made_by(node.inputs[0], "Equal")
    return Match("with the Equal before it, it is a not_equal", (equal,)) if equal else None


def covers_the_image(pool: ir.Node) -> bool:
    image, result = static_shape(pool.inputs[0]), static_shape(pool.outputs[0])
    dilated = max(attribute(pool, "dilations", [1])) > 1
    if not image or not result or {*result[2:]} != {1} or dilated:
        return False
    kernel = attribute(pool, "kernel_shape")
    before = attribute(pool, "pads", [0] * len(kernel))
    reaches = [size - pad for size, pad in zip(kernel, before, strict=False)]
    plain = attribute(pool, "auto_pad", "NOTSET") in ("NOTSET", "VALID")
    return plain and all(map(operator.ge, reaches, image[2:]))


@pattern(WINDOW_PAST_THE_IMAGE, "a pool's window is larger than its image")
def _window_past_the_image(node: ir.Node) -> Match | None:
    image, kernel = static_shape(node.inputs[0]) or (), attribute(node, "kernel_shape", ())
    past = attribute(node, "ceil_mode") and any(map(operator.gt, kernel, image[2:]))
    return Match("its window is larger than the image") if past and covers_the_image(node) else None


@pattern("NF173", "a CumSum sums integers")
def _sum_of_integers(node: ir.Node) -> Match | None:
    dtype = node.outputs[0].dtype if node.op_type == "CumSum" else None
    return Match("it sums integers") if dtype and dtype.is_integer() else None


@pattern(TALL_BATCH, "a large batch of one channel is scaled and shifted")
def _shift_of_tall_batch(node: ir.Node) -> Match | None:
    """A compiler makes one layer of a scale and a shift."""
    if node.op_type not in ("Add", "Sub") or not any(map(is_constant, node.inputs)):
        return None
    scaling = made_by(min(given(node.inputs), key=is_constant), "Div", "Mul")
    shape = static_shape(node.outputs[0]) or ()
    tall = len(shape) == 4 and shape[0] > _TALLEST and shape[1] == 1 and shape[2:] != (1, 1)
    if not tall or scaling is None or not any(map(is_constant, scaling.inputs)):
        return None
    return Match(f"it scales and shifts a batch of {shape[0]:,}, over {_TALLEST:,}", (scaling,))


@pattern("NF180", "an even power may meet a negative zero")
def _even_power(node: ir.Node) -> Match | None:
    exponent = constant(input_at(node, 1)) if node.op_type == "Pow" else None
    if exponent is None or exponent.size != 1 or exponent.item() % 2:
        return None
    # x - mean(x) is never a negative zero, and a compiler knows a normalisation by its Pow.
    centring = made_by(node.inputs[0], "Sub")
    if made_by(node.inputs[0], "Abs") or (centring and made_by(centring.inputs[1], "ReduceMean")):
        return None
    return Match("its exponent is even, and its input may hold a negative zero")


@pattern(MERGED_ACTIVATION, "a Sigmoid or a Tanh is merged into a product")
def _merged_activation(node: ir.Node) -> Match | None:
    if node.op_type == "LSTM":
        return Match("the Tanh of its cell is merged into the sum before it, with less precision")
    if node.op_type not in ("Sigmoid", "Tanh"):
        return None
    pending = given(node.inputs)
    for value in pending:
        if sole_consumer(value) is None or (before := value.producer()) is None:
            continue
        if before.op_type in ("Conv", "Gemm", "MatMul"):
            return Match(f"it is merged into the {before.op_type} before it, with less precision")
        if before.op_type in ("Add", "BatchNormalization"):
            pending += given(before.inputs)
    return None


@pattern("NF199", "a Log directly follows a Conv", "put the usual Relu or Add before the Log")
def _log_of_conv(node: ir.Node) -> Match | None:
    follows = node.op_type == "Log" and made_by(node.inputs[0], "Conv")
    return Match("it directly follows a Conv") if follows else None


@pattern(NEGATIVE_INDEX, "an index may be negative")
def _negative_index(node: ir.Node) -> Match | None:
    index = index_of(node)
    if index is None or is_constant(index.value) or counted_from_start(index.value):
        return None
    negative = IntegerBounds().of(index.value)[0] < 0
    return Match("its index comes from the data, and may be negative") if negative else None


@pattern(TRUNCATION, "a Div is of integers, or a Mod has fmod")
def _truncating_division(node: ir.Node) -> Match | None:
    of_integers = node.op_type == "Div" and is_integer(node.outputs[0])
    cuts = of_integers or (node.op_type == "Mod" and attribute(node, "fmod"))
    return Match("it cuts the fraction off a quotient") if cuts else None


@pattern("NF187", "a Trilu has an offset")
def _shifted_triangle(node: ir.Node) -> Match | None:
    offset = input_at(node, 1) if node.op_type == "Trilu" else None
    shifted = offset is not None and ((fixed := constant(offset)) is None or fixed.any())
    return Match("its diagonal is not the main one") if shifted else None


@pattern("NF188", "a CumSum is reverse or exclusive")
def _unusual_running_sum(node: ir.Node) -> Match | None:
    named = [name for name in ("reverse", "exclusive") if attribute(node, name)]
    return Match(f"it is {' and '.join(named)}") if node.op_type == "CumSum" and named else None


@pattern("NF189", "a rotary embedding swaps the halves of keys that several heads share")
def _rotation_of_shared_keys(node: ir.Node) -> Match | None:
    if swapped_halves(node) is None:
        return None
    value = node.outputs[0]
    while after := read_by(value, "Add", "Concat", "Mul", "Unsqueeze"):
        value = after.outputs[0]
    # The Conv is npufit's form of that Expand.
    repeats = read_by(value, "Conv", "Expand")
    return Match("it swaps the halves of keys that are then repeated") if repeats else None
