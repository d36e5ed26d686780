"""Faults and limits that depend on a node's neighbours or spelling, not on one quantity."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from npufit.model.axes import axes_of
from npufit.model.channel_order import ChannelOrder, channel_order
from npufit.model.graph import (
    attribute,
    constant,
    given,
    input_at,
    is_constant,
    made_by,
    reads,
    sole_consumer,
    static_shape,
)
from npufit.model.patches.recognise import has_unbuilt_kernel

PRODUCT_OF_COLUMN = "NF166"
_STEPS_TO_SOFTMAX = 10


@dataclass(frozen=True)
class Match:
    seen: str
    # Other nodes that the finding names, after the one that it is about.
    others: tuple[ir.Node, ...] = ()


@dataclass(frozen=True)
class Pattern:
    code: str
    summary: str
    match: Callable[[ir.Node], Match | None]
    advice: str | None = None


def _data_dependent_shape(node: ir.Node) -> Match | None:
    fixed_inputs = all(static_shape(value) is not None for value in reads(node))
    tensors = [value for value in given(node.outputs) if isinstance(value.type, ir.TensorType)]
    if fixed_inputs and any(static_shape(value) is None for value in tensors):
        return Match("the size of its output depends on the data")
    return None


def _folds_into_conv(node: ir.Node) -> bool:
    """Whether a compiler merges the node into a Conv before it, or drops it as doing nothing."""
    if node.op_type in ("Add", "Mul"):
        return sum(map(is_constant, node.inputs)) == 1
    if node.op_type == "Reshape":
        return node.outputs[0].shape == given(node.inputs)[0].shape
    return node.op_type == "BatchNormalization"


def _conv_before(order: ChannelOrder) -> ir.Node | None:
    value = order.source
    while (node := value.producer()) and _folds_into_conv(node):
        value = next(each for each in given(node.inputs) if not is_constant(each))
    return made_by(value, "Conv")


def _changes_rank(order: ChannelOrder) -> bool:
    return len(order.shape) != len(static_shape(order.source) or ())


def _grouped_conv_reorder(node: ir.Node) -> Match | None:
    order = channel_order(node)
    conv = _conv_before(order) if order else None
    if order is None or conv is None or (groups := attribute(conv, "group", 1)) == 1:
        return None
    if node.op_type != "Concat" and sole_consumer(order.source) is None:
        return None  # a Conv with another reader is left as it is
    if node.op_type == "Gather" and _changes_rank(order):
        return None  # that one never builds
    # Permuting a grouped Conv's filters is right only while each stays in its own group.
    channels, count = (static_shape(order.source) or (0, 0))[1], len(order.channels)
    if count % groups == 0 and np.array_equal(
        order.channels // (channels // groups), np.arange(count) // (count // groups)
    ):
        return None
    return Match(f"it moves channels between the {groups} groups of the Conv before it", (conv,))


def _conv_gather_changes_rank(node: ir.Node) -> Match | None:
    order = channel_order(node)
    conv = _conv_before(order) if order else None
    if order is None or conv is None or sole_consumer(order.source) is None:
        return None
    if not _changes_rank(order):
        return None
    return Match("it picks channels of the Conv before it, and changes the rank", (conv,))


def _omitted_norm_attributes(node: ir.Node) -> Match | None:
    omitted = [name for name in ("axis", "epsilon") if name not in node.attributes]
    return Match(f"it leaves {' and '.join(omitted)} to the default") if omitted else None


def _explicit_layout(node: ir.Node) -> Match | None:
    return Match("it has the attribute layout") if "layout" in node.attributes else None


def _no_bias(node: ir.Node) -> Match | None:
    return Match("it has no bias") if input_at(node, 3) is None else None


def _last_state_only(node: ir.Node) -> Match | None:
    steps = node.outputs[0]
    # A draft's outputs have no readers yet.
    unused = node.graph is not None and not steps.uses() and not steps.is_graph_output()
    return Match("only its last state is used") if unused else None


def _after_zero_pad(node: ir.Node, *operators: str) -> ir.Node | None:
    """The only reader of an image padded with zeros, into which a compiler merges the Pad."""
    fill, after = constant(input_at(node, 2)), sole_consumer(node.outputs[0])
    if attribute(node, "mode", "constant") != "constant" or (fill is not None and fill.any()):
        return None
    is_image = len(static_shape(node.outputs[0]) or ()) == 4 and axes_of(node)
    return after if is_image and after and after.op_type in operators else None


def _pads_the_image_only(node: ir.Node) -> bool:
    return min(axes_of(node) or (0,)) >= 2


def _pad_before_window(node: ir.Node) -> Match | None:
    windows = ("AveragePool", "Conv", "GlobalAveragePool", "ReduceMean")
    after, pads = _after_zero_pad(node, *windows), given(node.inputs)[1].const_value
    if after is None or (after.op_type == "ReduceMean" and axes_of(after) != (2, 3)):
        return None
    # The merge writes to the pads, which it cannot where they are stored as bytes, as is usual.
    listed = isinstance(pads, ir.serde.TensorProtoTensor) and not pads.raw.raw_data
    if listed and after.op_type == "Conv" and _pads_the_image_only(node):
        return None
    return Match(f"it adds zeros for the {after.op_type} after it", (after,))


def _pad_before_max_pool(node: ir.Node) -> Match | None:
    pool = _after_zero_pad(node, "MaxPool")
    if pool is None:
        return None
    pads = constant(node.inputs[1])
    narrow = pads is not None and pads.max() < min(attribute(pool, "kernel_shape"))
    if narrow and _pads_the_image_only(node) and made_by(node.inputs[0], "Relu", "Sigmoid"):
        return None  # a zero never wins there, so it is no fault to ignore it
    return Match("its zeros can be the largest values for the MaxPool after it", (pool,))


def _attention_around(softmax: ir.Node) -> tuple[ir.Node, ir.Node] | None:
    """The products before and after it, which a compiler merges with it into one layer."""
    after, scores = sole_consumer(softmax.outputs[0]), given(softmax.inputs)[0]
    if len(static_shape(scores) or ()) != 4 or axes_of(softmax) != (3,):
        return None
    while step := made_by(scores, "Add", "Div", "Mul"):
        scores = min(given(step.inputs), key=is_constant)
    before = made_by(scores, "MatMul")
    if before is None or after is None or after.op_type != "MatMul":
        return None
    mixes_values = after.inputs[0] is softmax.outputs[0] and not is_constant(before.inputs[1])
    return (before, after) if mixes_values else None


def _constant_queries(node: ir.Node) -> Match | None:
    products = _attention_around(node)
    if products is None or not is_constant(products[0].inputs[0]):
        return None
    return Match("it is in an attention whose queries are constant", products)


def _bare_attention_at_output(node: ir.Node) -> Match | None:
    products = _attention_around(node)
    if products is None or not products[1].outputs[0].is_graph_output():
        return None
    step = made_by(node.inputs[0], "Add")
    no_mask = step and any(is_constant(each) and not np.any(constant(each)) for each in step.inputs)
    if products[0].outputs[0] not in (step.inputs if step and no_mask else node.inputs):
        return None
    return Match("it is in an attention without a mask that ends the model", products)


def column_reader(product: ir.Node) -> ir.Node | None:
    """The node that works along the columns of a product by weights, perhaps behind a Reshape."""
    rows = product.outputs[0]
    if (reshape := sole_consumer(rows)) and reshape.op_type == "Reshape":
        rows = reshape.outputs[0]
    before, after = (static_shape(each) or (0,) for each in (product.outputs[0], rows))
    reader = sole_consumer(rows)
    if reader is None or len(after) < 3 or not is_constant(product.inputs[1]):
        return None
    along = attribute(reader, "axis") in (-1, len(after) - 1)
    return reader if along and before[-1] == after[-1] else None


def _feeds_attention(reader: ir.Node | None) -> bool:
    if reader is None or reader.op_type != "Split" or len(reader.outputs) != 3:
        return False
    node: ir.Node | None = reader
    for _ in range(_STEPS_TO_SOFTMAX):
        node = sole_consumer(node.outputs[0]) if node else None
        if node and node.op_type == "Softmax":
            return _attention_around(node) is not None
    return False


def _biased_gemm_reorder(node: ir.Node) -> Match | None:
    reader = column_reader(node)
    if reader is None or input_at(node, 2) is None:
        return None
    indices = constant(reader.inputs[1]) if reader.op_type == "Gather" else None
    if indices is not None and indices.shape == (static_shape(node.outputs[0]) or ())[-1:]:
        return Match("it has a bias, and its columns are reordered behind a Reshape", (reader,))
    seen = "it has a bias, and makes an attention's queries, keys and values at once"
    return Match(seen, (reader,)) if _feeds_attention(reader) else None


def _joint_projection(node: ir.Node) -> Match | None:
    reader = column_reader(node)
    if reader is None or input_at(node, 2) is not None or not _feeds_attention(reader):
        return None
    return Match("it makes an attention's queries, keys and values, with no bias", (reader,))


def _pointwise_data(product: ir.Node) -> tuple[ir.Value, int] | None:
    """What a 1x1 Conv, Gemm or MatMul multiplies by weights, and the size that it sums over."""
    left, right = given(product.inputs[:2])
    data, weights = (right, left) if is_constant(left) else (left, right)
    shape, kernel = static_shape(data), static_shape(weights)
    if not shape or not kernel or not is_constant(weights):
        return None
    if product.op_type == "Conv":
        return (data, shape[1]) if kernel[1:] == (shape[1], *[1] * (len(kernel) - 2)) else None
    return data, shape[-2 if data is right and len(shape) > 1 else -1]


def _product_of_column(node: ir.Node) -> Match | None:
    if (found := _pointwise_data(node)) is None:
        return None
    value, size = found
    shape = static_shape(value) or ()
    on_image = node.op_type == "Conv" and len(shape) == 4
    column = (shape[0] if len(shape) > 2 else 1, size, 1)
    while size > 1 and sole_consumer(value):
        if static_shape(value) == column and (on_image or value.is_graph_input()):
            return Match("it multiplies a tensor of shape [N, C, 1], and the compiler never ends")
        step = made_by(
            value, "Div", "Flatten", "Mul", "Reshape", "Squeeze", "Transpose", "Unsqueeze"
        )
        sources = [each for each in given(step.inputs) if not is_constant(each)] if step else []
        if len(sources) != 1:
            break
        value = sources[0]
    return None


def _crops(node: ir.Node) -> Match | None:
    pads = constant(input_at(node, 1))
    return Match("it has negative pads") if pads is not None and (pads < 0).any() else None


def _ends_in_reshape(node: ir.Node) -> bool:
    """Whether a compiler computes it as a Conv of an image, and reshapes the result."""
    if node.op_type == "Relu" or (node.op_type == "Add" and _folds_into_conv(node)):
        before = min(given(node.inputs), key=is_constant).producer()
        return before is not None and _ends_in_reshape(before)
    if len(static_shape(node.outputs[0]) or ()) == 4:
        return False
    by_weights = node.op_type in ("Gemm", "MatMul") and is_constant(node.inputs[1])
    return by_weights or node.op_type == "AveragePool"


def _moves_at_output(node: ir.Node) -> Match | None:
    if not any(each.is_graph_output() and each.dtype == ir.DataType.FLOAT for each in node.outputs):
        return None
    if _ends_in_reshape(node):
        return Match("it ends the model, with a Reshape of the compiler's own")
    moves = ("Concat", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze")
    return Match("it only moves values, and ends the model") if node.op_type in moves else None


def _not_equal(node: ir.Node) -> Match | None:
    equal = made_by(node.inputs[0], "Equal")
    return Match("with the Equal before it, it is a not_equal", (equal,)) if equal else None


def _unbuilt_kernel(node: ir.Node) -> Match | None:
    return (
        Match("its kernel is a large identity from EyeLike") if has_unbuilt_kernel(node) else None
    )


PATTERNS = {
    "unbuilt_kernel": Pattern("NF168", "a Conv's kernel is a large identity", _unbuilt_kernel),
    "not_equal": Pattern("NF167", "a Not of an Equal is a not_equal", _not_equal),
    "data_dependent_shape": Pattern(
        "NF150",
        "the size of an output depends on the data",
        _data_dependent_shape,
        "end the model before this node with --outputs, and do the rest in your program",
    ),
    "grouped_conv_reorder": Pattern(
        "NF151", "channels are reordered across the groups of a Conv", _grouped_conv_reorder
    ),
    "conv_gather_changes_rank": Pattern(
        "NF152", "a Gather of a Conv's channels changes the rank", _conv_gather_changes_rank
    ),
    "omitted_norm_attributes": Pattern(
        "NF153", "a normalisation leaves attributes to their defaults", _omitted_norm_attributes
    ),
    "explicit_layout": Pattern(
        "NF154", "a recurrent layer has the attribute layout", _explicit_layout
    ),
    "no_bias": Pattern("NF155", "a recurrent layer has no bias", _no_bias),
    "last_state_only": Pattern(
        "NF165", "only the last state of a recurrent layer is used", _last_state_only
    ),
    "pad_before_window": Pattern(
        "NF156", "a Pad of zeros comes before a Conv or an average", _pad_before_window
    ),
    "pad_before_max_pool": Pattern(
        "NF157", "a Pad of zeros comes before a MaxPool", _pad_before_max_pool
    ),
    "constant_queries": Pattern("NF158", "an attention has constant queries", _constant_queries),
    "bare_attention_at_output": Pattern(
        "NF159", "an attention without a mask ends the model", _bare_attention_at_output
    ),
    "biased_gemm_reorder": Pattern(
        "NF162", "a Gemm with a bias is reshaped, then reordered or split", _biased_gemm_reorder
    ),
    "joint_projection": Pattern(
        "NF163", "one product with no bias makes queries, keys and values", _joint_projection
    ),
    "product_of_column": Pattern(
        PRODUCT_OF_COLUMN, "weights multiply a tensor of shape [N, C, 1]", _product_of_column
    ),
    "negative_pads": Pattern("NF164", "a Pad also crops", _crops),
    "moves_at_output": Pattern(
        "NF161",
        "the model ends in a node that only moves values",
        _moves_at_output,
        "end the model before this node with --outputs, or build with --raw-outputs",
    ),
}
