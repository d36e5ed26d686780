"""Tokens that a transformer reshapes into an image and back, again and again."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from npufit.graph.cut import upstream
from npufit.graph.declined import need, need_constant, need_shape
from npufit.graph.queries import (
    PRODUCTS,
    attribute,
    constant,
    given,
    is_constant,
    is_float,
    made_by,
    operator_of,
    read_by,
    source_of,
    static_shape,
)
from npufit.graph.work import ELEMENTWISE
from npufit.profiles.cost import CostModel
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.fast_forms.family import Site, Variant, family, moving_seconds

# An image's batch, height and width.
Grid = tuple[int, ...]
# Those of two blocks, as some models have two kinds of block in turn.
_TIMED_SHORTCUTS = 4


def _find(node: ir.Node, cost: CostModel) -> Site:
    need(cost.conv_channels > 1, "the chip stores no channels in blocks, so a Reshape is free")
    stage = _Stage.at(node)
    _, reshapes = stage.grid()
    return Site(stage.nodes, moving_seconds(reshapes, cost), {(): 0.0}, stage.first_blocks(node))


@dataclass(frozen=True)
class _Stage:
    """Connected nodes that each treat all tokens alike, in the graph's order."""

    nodes: list[ir.Node]

    @classmethod
    def at(cls, product: ir.Node) -> "_Stage":
        need(_works_on_rows(product), "it is no layer on tokens")
        found, pending = {product}, [product]
        while pending:
            node = pending.pop()
            for other in (*node.predecessors(), *node.successors()):
                if other not in found and other.graph is node.graph and _works_on_rows(other):
                    found.add(other)
                    pending.append(other)
        nodes = [node for node in product.graph or () if node in found]
        need(next(n for n in nodes if n.op_type == "MatMul") is product, "it is not the first")
        return cls(nodes)

    def grid(self) -> tuple[Grid, list[ir.Node]]:
        """The one that spares the most values a Reshape, and those Reshapes."""
        found, sizes = dict(self._reshapes()), Counter[Grid]()
        for reshape, grid in found.items():
            sizes[grid] += math.prod(need_shape(reshape.outputs[0]))
        ((best, _),) = need(sizes.most_common(1), "its tokens never form an image")
        return best, [reshape for reshape, grid in found.items() if grid == best]

    def _reshapes(self) -> Iterator[tuple[ir.Node, Grid]]:
        for node in self.nodes:
            for value in (v for v in given([*node.inputs, *node.outputs]) if not is_constant(v)):
                if reshape := _flattening(value):
                    yield reshape, _grid_of(reshape.inputs[0])
                for reshape in _unflattenings(value):
                    yield reshape, _grid_of(reshape.outputs[0])
            if node.op_type == "Reshape":
                image, tokens = given([node.inputs[0], node.outputs[0]])
                if len(need_shape(image)) == 3:
                    image, tokens = tokens, image
                users = (image.producer(), *image.consumers())
                is_used = any(user and user.op_type != "Reshape" for user in users)
                if is_used and (len(need_shape(image)), len(need_shape(tokens))) == (4, 3):
                    yield node, need_shape(image)[:3]

    def first_blocks(self, product: ir.Node) -> list[ir.Node]:
        """With the attentions and the Convs between their nodes."""
        graph = [*(product.graph or ())]
        start = graph.index(self.nodes[0])
        # From the layer before, as a compiler chooses its layout by that.
        layers = [at for at, node in enumerate(graph[:start]) if node.op_type in PRODUCTS]
        earlier = graph[: max(layers, default=0)]
        sums = [
            node
            for node in self.nodes[self.nodes.index(product) :]
            if node.op_type == "Add" and not any(map(is_constant, node.inputs))
        ]
        last = (sums[:_TIMED_SHORTCUTS] or self.nodes)[-1]
        last = read_by(last.outputs[0], "Reshape") or last
        ends = [*product.outputs, *last.outputs]
        return upstream(ends, {value for node in earlier for value in node.outputs})


def _works_on_rows(node: ir.Node) -> bool:
    """Whether each row of its result comes from the same row of its inputs."""
    operator, shape = operator_of(node), static_shape(node.outputs[0]) or ()
    if len(shape) < 3 or len(given(node.outputs)) != 1 or not is_float(node.outputs[0]):
        return False
    if not (inputs := given(node.inputs)) or None in map(static_shape, inputs):
        return False
    if operator in ELEMENTWISE:
        return all(need_shape(v)[:-1] == shape[:-1] or _is_one_row(v) for v in inputs)
    data, *rest = inputs
    if is_constant(data) or not all(map(is_constant, rest)) or len(need_shape(data)) < 3:
        return False
    if operator == "Reshape":
        return need_shape(data)[-1] == shape[-1]
    if operator == "MatMul":
        return len(need_shape(rest[0])) == 2
    if operator == "ReduceMean":
        axes = need_constant(rest[0]).tolist() if rest else attribute(node, "axes", ())
        return [*axes] in ([-1], [len(shape) - 1]) and shape[:-1] == need_shape(data)[:-1]
    is_norm = operator == "LayerNormalization" and all(map(_is_one_row, rest))
    return is_norm and attribute(node, "axis", -1) in (-1, len(shape) - 1)


def _is_one_row(value: ir.Value) -> bool:
    return is_constant(value) and math.prod(need_shape(value)[:-1]) == 1


def _swaps_last_axes(node: ir.Node | None) -> bool:
    is_transpose = node is not None and operator_of(node) == "Transpose"
    return bool(node and is_transpose and [*attribute(node, "perm", ())] == [0, 2, 1])


def _keeps_channels(image: ir.Value | None, flat: ir.Value | None) -> bool:
    shape = static_shape(image) or ()
    return len(shape) == 4 and shape[:2] == need_shape(flat)[:2]


def _flattening(tokens: ir.Value) -> ir.Node | None:
    """The Reshape, if it and a Transpose make the tokens of an image with its channels first."""
    swap = tokens.producer()
    reshape = made_by(swap.inputs[0], "Reshape") if swap and _swaps_last_axes(swap) else None
    return reshape if reshape and _keeps_channels(reshape.inputs[0], reshape.outputs[0]) else None


def _unflattenings(tokens: ir.Value) -> list[ir.Node]:
    """The same in the other direction."""
    swapped = (node.outputs[0] for node in tokens.consumers() if _swaps_last_axes(node))
    reshapes = filter(None, (read_by(value, "Reshape") for value in swapped))
    return [node for node in reshapes if _keeps_channels(node.outputs[0], node.inputs[0])]


def _grid_of(image: ir.Value | None) -> Grid:
    batch, _, height, width = need_shape(image)
    return batch, height, width


@family("NF729", "MatMul", "keeps the tokens as an image, for speed", _find, drops_layers=True)
def tokens_as_image(new: Attempt, variant: Variant) -> dict[ir.Value, ir.Value]:
    """Where a chip stores channels in blocks, each Reshape between a list of tokens and an image is
    a copy. Norms, products and activations work on either, so a whole stage keeps the image. It is
    made only where the compiler's figures favour it."""
    stage = _Stage.at(new.node)
    writer = _Writer(new, stage.grid()[0], {*stage.nodes})
    results: dict[ir.Value, ir.Value] = {}
    for node in stage.nodes:
        first = len(new.nodes)
        writer.write(node)
        results |= writer.leaving(node.outputs[0])
        new.stands_for |= dict.fromkeys(new.nodes[first:], node)
    return results


class _Writer:
    def __init__(self, new: Attempt, grid: Grid, inside: set[ir.Node]) -> None:
        self._new, self._grid, self._inside = new, grid, inside
        self._images: dict[ir.Value, ir.Value] = {}

    def write(self, node: ir.Node) -> None:
        new, (data, *rest) = self._new, node.inputs
        assert data is not None
        if node.op_type == "Reshape":
            made = self._image(data)
        elif node.op_type == "MatMul":
            made = new.again(node, self._image(data))
        elif node.op_type == "ReduceMean":
            made = (
                new.op("ReduceMean", self._image(data), [-1])
                if given(rest)
                else new.op("ReduceMean", self._image(data), axes=[-1])
            )
        else:
            axis = {"axis": -1} if node.op_type == "LayerNormalization" else {}
            inputs = (value and self._image(value) for value in node.inputs)
            made = new.op(node.op_type, *inputs, **{**node.attributes, **axis})
        self._images[node.outputs[0]] = made

    def leaving(self, tokens: ir.Value) -> dict[ir.Value, ir.Value]:
        """What the nodes outside the stage get of this tensor."""
        new, image, results = self._new, self._images[tokens], {}
        served = {*self._inside}
        for reshape in _unflattenings(tokens):
            if _grid_of(reshape.outputs[0]) == self._grid:
                results[reshape.outputs[0]] = new.op("Transpose", image, perm=[0, 3, 1, 2])
                served.update(reshape.predecessors())
        others = [reader for reader in tokens.consumers() if reader not in served]
        only_reshaped = all(operator_of(reader) == "Reshape" for reader in others)
        is_needed = tokens.is_graph_output() or not only_reshaped
        for value in [tokens] if is_needed else [reader.outputs[0] for reader in others]:
            results[value] = new.reshape(image, need_shape(value))
        return results

    def _image(self, value: ir.Value) -> ir.Value:
        if value in self._images:
            return self._images[value]
        new, fixed, shape = self._new, constant(value), need_shape(value)
        if fixed is not None and _is_one_row(value):
            return value if len(shape) < 2 else new.constant(fixed.ravel())
        if (reshape := _flattening(value)) and _grid_of(reshape.inputs[0]) == self._grid:
            made = new.op("Transpose", reshape.inputs[0], perm=[0, 2, 3, 1])
        else:
            made = new.reshape(source_of(value, "Reshape"), [*self._grid, shape[-1]])
        return self._images.setdefault(value, made)
