"""A copy of a rounded model, with the random choices and edits that faults are made of."""

import numpy as np
from engine import LAYERS, clone
from onnx import helper, numpy_helper

ROUNDING = {"Cast", "DequantizeLinear", "QuantizeLinear"}


class NoPlace(Exception):
    """The model has no node at which this fault can happen."""


def attribute(node, name, default=None):
    found = [helper.get_attribute_value(a) for a in node.attribute if a.name == name]
    return found[0] if found else default


def set_attribute(node, name, value):
    next(a for a in node.attribute if a.name == name).CopyFrom(helper.make_attribute(name, value))


class Mutant:
    """`values` are the model's tensors on one calibration sample."""

    def __init__(self, model, values, rng):
        self.model = clone(model)
        self.graph = self.model.graph
        self.values = values
        self.rng = rng
        self.strength = rng.random()
        self.constants = {tensor.name: tensor for tensor in self.graph.initializer}

    def pick(self, choices):
        choices = list(choices)
        if not choices:
            raise NoPlace
        return choices[self.rng.integers(len(choices))]

    def between(self, weakest, strongest):
        return weakest * (strongest / weakest) ** self.strength

    def count(self, size, weakest=0.05, strongest=1.0):
        return max(1, round(size * self.between(weakest, strongest)))

    def span(self, size, weakest=0.05, strongest=1.0, least=1):
        count = min(size, max(least, self.count(size, weakest, strongest)))
        start = int(self.rng.integers(size - count + 1))
        return slice(start, start + count)

    def result(self, node):
        return self.values[node.output[0]]

    def nodes(self, *op_types):
        """The nodes that compute floats, of these types or of any."""
        return [
            node
            for node in self.graph.node
            if (node.op_type in op_types if op_types else node.op_type not in ROUNDING)
            and self.result(node).dtype == np.float32
            and self.result(node).size > 1
        ]

    def layers(self):
        return [node for node in self.nodes(*LAYERS) if node.input[1] in self.constants]

    def last_layers(self):
        """The layers from which an output is reached with no other layer between."""
        layers = {node.output[0] for node in self.layers()}
        reached = {value.name for value in self.graph.output}
        for node in reversed(self.graph.node):
            if node.output[0] not in layers and reached.intersection(node.output):
                reached.update(node.input)
        return [node for node in self.layers() if node.output[0] in reached]

    def channel_axis(self, layer):
        return 1 if layer.op_type.startswith("Conv") else self.result(layer).ndim - 1

    def constant(self, value):
        name = f"fault/{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def own_input(self, node, index):
        return numpy_helper.to_array(self.constants[node.input[index]]).copy()

    def edit_weights(self, layer, edit):
        """Calls `edit` on a view of the weights as (outputs, inputs, *kernel)."""
        weights = self.own_input(layer, 1)
        outputs_first = layer.op_type == "Conv" or attribute(layer, "transB")
        detail = edit(weights if outputs_first else weights.swapaxes(0, 1))
        # Under a new name, because other nodes may share the old tensor.
        layer.input[1] = self.constant(weights)
        return detail

    def _index(self, node):
        return next(i for i, other in enumerate(self.graph.node) if other.output == node.output)

    def after(self, node, op_type, *operands, **attributes):
        """Applies an operator to the node's result, before that is rounded."""
        name = node.output[0]
        node.output[0] = f"{name}/sound"
        inputs = [node.output[0], *map(self.constant, operands)]
        new = helper.make_node(op_type, inputs, [name], **attributes)
        self.graph.node.insert(self._index(node) + 1, new)

    def before(self, node, op_type, *operands, **attributes):
        """Applies an operator to the node's first input."""
        inputs = [node.input[0], *map(self.constant, operands)]
        node.input[0] = f"{node.input[0]}/faulty"
        new = helper.make_node(op_type, inputs, [node.input[0]], **attributes)
        self.graph.node.insert(self._index(node), new)

    def overwrite(self, node, axis, where, value):
        """Sets a part of the node's result to one value."""
        shape = [size if i == axis else 1 for i, size in enumerate(self.result(node).shape)]
        keep = np.ones(shape[axis], bool)
        keep[where] = False
        name = node.output[0]
        node.output[0] = f"{name}/sound"
        inputs = [self.constant(keep.reshape(shape)), node.output[0]]
        new = helper.make_node("Where", [*inputs, self.constant(np.float32(value))], [name])
        self.graph.node.insert(self._index(node) + 1, new)

    def bypass(self, node, index):
        node.CopyFrom(helper.make_node("Identity", [node.input[index]], node.output, node.name))
