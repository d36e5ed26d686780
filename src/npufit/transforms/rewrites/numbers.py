"""Flags and small integers as floats, from the inputs to the nodes that use them."""

import math
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from npufit.analysis.fills import FP16_LARGEST, KNOWN_FILL, MOVE_FILLS, ends_of_fill, fill_readers
from npufit.analysis.floors import scalar
from npufit.analysis.integer_bounds import MOVES, is_integer
from npufit.analysis.masks import is_mask
from npufit.graph.axes import axes_of
from npufit.graph.cut import upstream
from npufit.graph.declined import Declined, need, need_constant, need_shape
from npufit.graph.moves import replay
from npufit.graph.queries import (
    COMPARISONS,
    attribute,
    constant,
    given,
    is_constant,
    is_float,
    is_one_number,
    made_by,
    source_of,
)
from npufit.graph.work import VIEWS, gathers_in_order
from npufit.tensors.spec import Array
from npufit.transforms.rewrites.attempt import MOST_NEW_WEIGHTS, Attempt

LOGIC = ("And", "Not", "Or", "Xor")
ARITHMETIC = ("Add", "Concat", "CumSum", "Mul", "ReduceSum", "Sub", "Where")
_CARRY_NUMBERS = (*COMPARISONS, *LOGIC, *ARITHMETIC, *MOVES, "ArgMax", "Cast")
_KEEP_FINITE = (*MOVES, "Abs", "Add", "Cast", "Clip", "Concat", "GatherElements", "Mul", "Sub")
# Twice this gain takes fp16's smallest number to 1.
_GAIN = 4096.0
# A comparison with a smaller number needs more gain than fp16 holds.
_LEAST_THRESHOLD = 2.0**-10
_MOST_PICKS = 16


def ramp(new: Attempt, x: ir.Value, low: float) -> ir.Value:
    x = new.op("Clip", x, low, 1.0)
    for _ in range(2):
        x = new.op("Clip", new.op("Mul", x, _GAIN), low, 1.0)
    return x


def is_finite(value: ir.Value) -> bool:
    """Whether it is built from matrix products, norms, flags and finite constants alone."""
    if (fixed := constant(value)) is not None:
        return bool(np.isfinite(fixed).all())
    if made_by(value, "Einsum", "LayerNormalization", "MatMul") or not is_float(value):
        return True
    node = made_by(value, "Where", *_KEEP_FINITE)
    if (division := made_by(value, "Div")) and is_constant(division.inputs[1]):
        node = division if need_constant(division.inputs[1]).all() else None
    return node is not None and all(map(is_finite, given(node.inputs)))


def _stays_finite(constants: Array) -> bool:
    """In fp16 too. Compilers know float32's extremes as masks, and put moderate values there."""
    sizes = np.abs(constants)
    return bool(((sizes <= FP16_LARGEST) | (sizes == np.finfo(np.float32).max)).all())


class Numbers:
    """With `floats`, it also takes those comparisons of floats that are not exact."""

    def __init__(self, new: Attempt, *, floats: bool = False) -> None:
        self._new, self._floats, self._integers = new, floats, new.integers
        self._numbers: dict[ir.Value, ir.Value] = {}
        self._opposites: dict[ir.Value, ir.Value] = {}

    def replace_uses(self, start: ir.Value) -> dict[ir.Value, ir.Value]:
        """The floats that are made from these integers or flags, and what stands for each."""
        integers, results = [start], dict[ir.Value, ir.Value]()
        for value in integers:
            need(not value.is_graph_output(), "the integers are an output")
            for node in [r for r in value.consumers() if r.graph is self._new.node.graph]:
                output = node.outputs[0]
                if _hides_scores(node):
                    results |= self.hidden(node)
                elif is_float(output):
                    results[output] = results.get(output) or self.use(node)
                else:
                    need(node.op_type in _CARRY_NUMBERS, "another operator reads the integers")
                    integers += [output] if output not in integers else []
        need(results, "no floats are made from it")
        return results

    def use(self, node: ir.Node) -> ir.Value:
        need(node.outputs[0].dtype == ir.DataType.FLOAT, "the result is no float32")
        if node.op_type == "Cast":
            return self._whole(given(node.inputs)[0])
        if node.op_type == "Where":
            return self._choice(node)
        need(node.op_type in ("Gather", "GatherND"), "the integers have another use")
        return self._lookup(node) if is_constant(node.inputs[0]) else self._pick(node)

    def hidden(self, where: ir.Node) -> dict[ir.Value, ir.Value]:
        """Each Softmax behind a mask of -inf. It gets a fill that a product with 0 can clear."""
        new, ends = self._new, need(ends_of_fill(where), "the fill's own value counts")
        need(not _looks_for_nan(ends), "the model counts on the NaN of a hidden row")
        made = {where.outputs[0]: self._terms(where, lowest=-KNOWN_FILL)}

        def again(value: ir.Value) -> ir.Value:
            if value not in made and where in fill_readers(value) and (node := value.producer()):
                operands = [*map(again, given(node.inputs))]
                if node.op_type in MOVE_FILLS:
                    operands[0] = new.expanded(operands[0], need_shape(node.inputs[0]))
                made[value] = new.op(node.op_type, *operands, **node.attributes)
            return made.get(value, value)

        scores = {end: given(end.inputs)[0] for end in ends}
        return {
            end.outputs[0]: new.again(end, new.expanded(again(value), need_shape(value)))
            for end, value in scores.items()
        }

    def number(self, value: ir.Value) -> ir.Value:
        """It may be smaller than `value`, and broadcast to it."""
        if value not in self._numbers:
            self._numbers[value] = self._convert(value)
        return self._numbers[value]

    def _whole(self, value: ir.Value) -> ir.Value:
        return self._new.expanded(self.number(value), need_shape(value))

    def _is_one_member(self, value: ir.Value) -> bool:
        """Whether its number is that of one member of the batch, as all are alike."""
        shape = need_shape(value)
        return bool(shape) and need_shape(self.number(value)) == (1, *shape[1:])

    def negation(self, number: ir.Value) -> ir.Value:
        if number in self._opposites:
            return self._opposites[number]
        made = self._new.op("Add", self._new.op("Mul", number, -1.0), 1.0)
        self._opposites |= {number: made, made: number}
        return made

    def _choice(self, node: ir.Node) -> ir.Value:
        return self._new.expanded(self._terms(node), need_shape(node.outputs[0]))

    def _terms(self, node: ir.Node, lowest: float | None = None) -> ir.Value:
        """Of a Where, with `lowest` in place of -inf. It may broadcast to the result."""
        new, (flag, *branches), terms = self._new, given(node.inputs), []
        if lowest is not None:
            branches = [
                new.constant(np.float32(lowest)) if scalar(value) == -math.inf else value
                for value in branches
            ]
        for branch, chosen in zip(branches, (True, False), strict=True):
            # Zero times infinity is NaN, and a branch of data may hold one just where it is unused.
            fixed = constant(branch)
            sampled = self._floats and math.isfinite(
                sum(new.ranges.get(branch.name or "", [math.inf]))
            )
            finite = (sampled or is_finite(branch)) if fixed is None else _stays_finite(fixed)
            need(finite, "a branch may be infinite")
            if fixed is None or fixed.any():
                gate = self.number(flag) if chosen else self.negation(self.number(flag))
                terms.append(
                    new.op("Mul", gate, branch if is_float(branch) else self.number(branch))
                )
        need(terms, "both branches are zero")
        return new.chain("Add", terms)

    def _lookup(self, node: ir.Node) -> ir.Value:
        """Each index becomes a channel of its own that is 1, and a Conv holds the table."""
        new, table, indices = self._new, need_constant(node.inputs[0]), given(node.inputs)[1]
        by_rows = table.ndim and attribute(node, "axis", 0) % table.ndim == 0
        need(by_rows and node.op_type == "Gather", "it picks no rows")
        need(np.abs(table).max(initial=0) <= FP16_LARGEST, "the table is not finite")
        chosen = self._one_hot(self._line(indices, len(table)), len(table))
        filters = table.reshape(len(table), -1).T[..., None, None].copy()
        columns = new.op("Conv", chosen, filters, kernel_shape=[1, 1])
        picked = new.op("Transpose", columns, perm=[0, 3, 2, 1])
        return new.reshape(picked, need_shape(node.outputs[0]))

    def _pick(self, node: ir.Node) -> ir.Value:
        """One row for each member of the batch, such as a text's last token, as a MatMul."""
        new, (table, indices), lines = self._new, given(node.inputs), list[ir.Value]()
        shape, columns = need_shape(new.floats(table)), [indices]
        need(not attribute(node, "axis") and not attribute(node, "batch_dims"), "it picks no rows")
        need(is_finite(table), "zero times a row that is not picked may be NaN")
        if node.op_type == "GatherND" and (depth := need_shape(indices)[-1]) > 1:
            join = need(made_by(indices, "Concat"), "its columns are not known apart")
            columns = given(join.inputs)
            need([need_shape(value)[-1] for value in columns] == [1] * depth, "it joins otherwise")
        sizes, count = shape[: len(columns)], math.prod(need_shape(columns[0]))
        rows = math.prod(sizes)
        need(count <= _MOST_PICKS and rows - 1 <= new.largest_integer, "it picks or has many rows")
        for place, (column, size) in enumerate(zip(columns, sizes, strict=True)):
            if size > 1 or not self._integers.bounds.within(column, (-1, 0)):
                stride = math.prod(sizes[place + 1 :])
                line = self._line(column, size)
                lines.append(new.op("Mul", line, float(stride)) if stride > 1 else line)
        need(lines, "it has one row")
        casts = [given(cast.inputs)[0] for cast in new.nodes if cast.op_type == "Cast"]
        from_inputs = all(source_of(value, *MOVES).is_graph_input() for value in casts)
        need(from_inputs, "the CPU finds the index, and picks the row with less work")
        chosen = self._one_hot(new.chain("Add", lines), rows)
        weights = new.reshape(new.op("Transpose", chosen, perm=[0, 3, 2, 1]), [1, count, rows])
        picked = new.op("MatMul", weights, new.reshape(source_of(table, *VIEWS), [1, rows, -1]))
        return new.reshape(picked, need_shape(node.outputs[0]))

    def _line(self, indices: ir.Value, rows: int) -> ir.Value:
        """The indices side by side, counted from the start."""
        new, count = self._new, math.prod(need_shape(indices))
        held = 0 < rows - 1 <= new.largest_integer and self._is_exact(indices)
        need(held, "the chip's numbers do not hold each index")
        in_table = self._integers.bounds.within(indices, (-rows, rows - 1))
        need(in_table, "an index past the table would give numbers, and no error")
        need(count, "it has no index")
        line = new.reshape(self._whole(indices), [1, 1, 1, count])
        if self._integers.bounds.of(indices)[0] < 0:  # those count from the end
            below = new.op("Clip", line, -1.0, 0.0)
            line = new.op("Add", line, new.op("Mul", below, -float(rows)))
        return line

    def _one_hot(self, line: ir.Value, rows: int) -> ir.Value:
        new = self._new
        ones, places = np.ones((rows, 1, 1, 1), np.float32), np.arange(rows, dtype=np.float32)
        distances = new.op("Abs", new.op("Conv", line, ones, -places, kernel_shape=[1, 1]))
        return new.op("Relu", self.negation(distances))

    def _place_of_largest(self, node: ir.Node) -> ir.Value:
        """The number of values before the first largest one."""
        new, source = self._new, given(node.inputs)[0]
        *others, length = need_shape(source)
        plain = axes_of(node) == (len(others),) and not attribute(node, "select_last_index")
        short = 1 < length <= new.largest_integer
        need(plain and short and not is_float(source), "it searches no short row of integers")
        need(self._is_exact(source), "the chip's numbers may not hold the integers")
        rows = new.reshape(self._whole(source), [1, math.prod(others), 1, length])
        gaps = new.op("Sub", rows, new.op("ReduceMax", rows, [3]))
        misses = new.reshape(new.op("Clip", gaps, -1.0, 0.0), [math.prod(others), length, 1, 1])
        # Each channel gets 1, less the number of largest values up to its own.
        so_far = np.tril(np.full((length, length), -1, np.float32))[..., None, None]
        left = new.op("Conv", misses, so_far, -np.arange(length, dtype="f"), kernel_shape=[1, 1])
        ones = np.ones((1, length, 1, 1), np.float32)
        place = new.op("Conv", new.op("Relu", left), ones, kernel_shape=[1, 1])
        return new.reshape(place, need_shape(node.outputs[0]))

    def _convert(self, value: ir.Value) -> ir.Value:
        new, node = self._new, made_by(value, *_CARRY_NUMBERS)
        if (fixed := constant(value)) is not None:
            need(self._is_exact(value), "the chip's numbers do not hold the constant")
            return new.constant(fixed.astype(np.float32))
        if node is None or (node.op_type == "Cast" and not self._keeps_values(node)):
            return new.op("Cast", value, to=ir.DataType.FLOAT)
        operator, (first, *rest) = node.op_type, given(node.inputs)
        if operator == "ArgMax":
            with suppress(Declined):
                return self._place_of_largest(node)
            # The new nodes would share that node's name, and follow it to the CPU.
            need(new.node not in upstream([value]), "the ArgMax and the nodes before it must stay")
            return new.op("Cast", value, to=ir.DataType.FLOAT)
        if operator == "Cast":
            if value.dtype != ir.DataType.BOOL:
                return self.number(first)
            number = self._operand(first)
            low, high = self._integers.bounds.of(first) if is_integer(first) else (-1, 1)
            if 0 <= low <= high <= 1:
                return number
            return self._positive(number if low >= 0 else new.op("Abs", number), first)
        if operator in COMPARISONS:
            return self._compare(operator, first, rest[0])
        if operator in MOVES:
            return self._move(node)
        if operator in ARITHMETIC:
            return self._compute(node)
        if operator == "Not":
            return self.negation(self.number(first))
        if operator == "And":
            return self._product(node)
        a, b = self._both(node)
        if operator == "Or":
            return new.op("Clip", new.op("Add", a, b), 0.0, 1.0)
        return new.op("Abs", new.op("Sub", a, b))

    def _product(self, node: ir.Node) -> ir.Value:
        """Compilers drop a product with ones, and then miss the shape that it gave."""
        for ones, other in (given(node.inputs), given(node.inputs)[::-1]):
            if (fixed := constant(ones)) is not None and (fixed == 1).all():
                return self.number(other)
        return self._new.op("Mul", *self._both(node))

    def _both(self, node: ir.Node) -> list[ir.Value]:
        """A chip broadcasts one operand, and not each along another axis."""
        numbers = [*map(self.number, given(node.inputs))]
        shape = np.broadcast_shapes(*map(need_shape, numbers))
        if shape not in map(need_shape, numbers) and math.prod(shape) <= MOST_NEW_WEIGHTS:
            for place, fixed in enumerate(map(constant, numbers)):
                if fixed is not None:
                    numbers[place] = self._new.constant(np.broadcast_to(fixed, shape).copy())
        return numbers

    def _keeps_values(self, cast: ir.Node) -> bool:
        source, dtype = given(cast.inputs)[0], cast.outputs[0].dtype
        if dtype == ir.DataType.BOOL:
            return True
        if is_float(source) or dtype is None or not dtype.is_integer():
            return False
        (low, high), limits = self._integers.bounds.of(source), np.iinfo(dtype.numpy())
        return dtype == ir.DataType.INT64 or limits.min <= low <= high <= limits.max

    def _is_exact(self, value: ir.Value) -> bool:
        return self._integers.keep_within(value, self._new.largest_integer)

    def _move(self, node: ir.Node) -> ir.Value:
        new, (source, *rest) = self._new, given(node.inputs)
        need(all(map(is_constant, rest)), "it moves them by the data")
        if node.op_type == "Expand":
            return self.number(source)
        shape, old = need_shape(node.outputs[0]), need_shape(source)
        if node.op_type in VIEWS and shape[:1] == old[:1] and self._is_one_member(source):
            return new.reshape(self.number(source), [1, *shape[1:]])
        number = self._whole(source)
        same_size = math.prod(shape) == math.prod(need_shape(source))
        if node.op_type in VIEWS or (same_size and _keeps_order(node)):
            return new.reshape(number, shape)
        need(node.op_type != "GatherND", "it reorders")
        return new.again(node, number)

    def _compute(self, node: ir.Node) -> ir.Value:
        new, operands = self._new, given(node.inputs)
        sums = node.op_type in ("CumSum", "ReduceSum")
        tensors = [*node.outputs, *(operands[:1] if sums else operands)]
        exact = (new.largest_integer > 1 and _only_counts(node)) or all(
            map(self._is_exact, tensors)
        )
        need(exact, "the chip's numbers may not hold the integers")
        if node.op_type == "Where":
            return self._choice(node)
        if node.op_type == "Mul":
            return self._product(node)
        if not sums:
            numbers = map(self._whole, operands) if node.op_type == "Concat" else self._both(node)
            return new.op(node.op_type, *numbers, **node.attributes)
        number, shape = self._whole(operands[0]), need_shape(operands[0])
        if node.op_type == "CumSum" and axes_of(node) == (len(shape) - 1,):
            need(shape[-1] ** 2 <= MOST_NEW_WEIGHTS, "the matrix would be too large")
            rows = new.reshape(number, [1, math.prod(shape[:-1]), shape[-1]])
            return new.reshape(new.op("MatMul", rows, summing_matrix(node, shape[-1])), shape)
        return new.again(node, number)

    def _operand(self, value: ir.Value) -> ir.Value:
        """Of a comparison. Floats keep the order of larger integers, and int8 does not."""
        if value.dtype == ir.DataType.FLOAT:
            need(self._floats, "it compares floats")
            return value
        need(value.dtype and not is_float(value), "it compares other floats")
        need(self._new.largest_integer > 1 or self._is_exact(value), "int8 would round them")
        return self.number(value)

    def _positive(self, difference: ir.Value, of: ir.Value) -> ir.Value:
        if of.dtype == ir.DataType.FLOAT:
            return ramp(self._new, difference, 0.0)
        return self._new.op("Clip", difference, 0.0, 1.0)

    def _against_threshold(self, operator: str, x: ir.Value, bound: ir.Value) -> ir.Value | None:
        """A probability or the like, against a constant. Floats differ from that by a share of it
        at least, or not at all, so a steep enough ramp is exact."""
        new, threshold = self._new, scalar(bound)
        if x.dtype != ir.DataType.FLOAT or operator == "Equal" or new.largest_integer == 1:
            return None
        if not threshold or self._integers.bounds.largest(x) > 1:
            return None
        if not _LEAST_THRESHOLD <= abs(threshold) <= 1 or not is_one_number(bound):
            return None
        gain = 2.0 ** math.ceil(math.log2(2 / abs(threshold)))
        gain *= -1 if operator in ("Less", "GreaterOrEqual") else 1
        beyond = ramp(new, new.op("Mul", new.op("Sub", self._unrepeated(x), bound), gain), 0.0)
        return beyond if operator in ("Greater", "Less") else self.negation(beyond)

    def _unrepeated(self, x: ir.Value) -> ir.Value:
        """Without the copies that a Tile has made for each head, along the first axis."""
        source, shape = source_of(x, *VIEWS, "Expand", "Tile"), need_shape(x)
        places = np.arange(math.prod(need_shape(source)), dtype=np.int32)
        nodes = upstream([x], stop={source})
        fixed = all(is_constant(value) for node in nodes for value in given(node.inputs[1:]))
        if not fixed or not shape or shape[0] == 1 or math.prod(shape[1:]) != places.size:
            return x
        moved = replay(nodes, {source: places.reshape(need_shape(source))}, self._new.opset)[x]
        alike = (moved.reshape(shape[0], -1) == places).all()
        return self._new.reshape(source, [1, *shape[1:]]) if alike else x

    def _all(self, operator: str, total: ir.Value, bound: ir.Value) -> ir.Value | None:
        """Whether the sum of flags is their number. It counts those that are missing, as a small
        sum is exact however many they are."""
        new, summing = self._new, made_by(total, "ReduceSum")
        if operator != "Equal" or summing is None or new.largest_integer == 1:
            return None
        flags = given(summing.inputs)[0]
        count = math.prod(need_shape(flags)) // math.prod(need_shape(total))
        are_flags = is_integer(flags) and self._integers.bounds.within(flags, (0, 1))
        if not are_flags or scalar(bound) != count or is_integer(total, below=32):
            return None
        by_member = 0 not in (axes_of(summing) or [0]) and self._is_one_member(flags)
        number = self.number(flags) if by_member else self._whole(flags)
        missing = new.again(summing, self.negation(number))
        return self.negation(new.op("Clip", missing, 0.0, 1.0))

    def _compare(self, operator: str, a: ir.Value, b: ir.Value) -> ir.Value:
        if known := self._against_threshold(operator, a, b) or self._all(operator, a, b):
            return known
        # The integer after the largest exact one is rounded to it.
        new, largest = self._new, max(self._new.largest_integer - 1, 1)
        sides = sorted((a, b), key=self._integers.bounds.largest)
        small = is_float(a) or self._integers.keep_within(sides[0], largest)
        need(small, "fp16 may round both")
        difference = new.op("Sub", self._operand(a), self._operand(b))
        if operator == "Equal":
            difference = new.op("Abs", difference)
        elif operator in ("Less", "GreaterOrEqual"):
            difference = new.op("Mul", difference, -1.0)
        result = self._positive(difference, a)
        return result if operator in ("Greater", "Less") else self.negation(result)


def _hides_scores(node: ir.Node) -> bool:
    return node.op_type == "Where" and -math.inf in map(scalar, node.inputs[1:])


def _looks_for_nan(ends: list[ir.Node]) -> bool:
    """Behind these nodes. The guard of a later attention does not clear a NaN from its values."""
    checks = [node for node in ends[0].graph or () if node.op_type == "IsNaN"]
    checked = [given(node.inputs)[0] for node in checks]
    own = [v for v in checked if v.producer() in ends or not made_by(v, "Softmax")]
    return not set(ends).isdisjoint(upstream(own))


def _only_counts(node: ir.Node) -> bool:
    """Whether it sums or multiplies masks for a Cast to float, which would round the result too."""
    result, read = node.outputs[0], given(node.inputs)[: 1 + (node.op_type == "Mul")]
    if node.op_type not in ("Mul", "ReduceSum") or is_integer(result, below=32):
        return False
    ends = [result]
    for value in ends:
        ends += [user.outputs[0] for user in value.consumers() if user.op_type in MOVES]
    users = (user for value in ends for user in value.consumers() if user.graph is node.graph)
    cast = all(
        user.op_type in MOVES or (user.op_type == "Cast" and is_float(user.outputs[0]))
        for user in users
    )
    return cast and all(map(is_mask, read))


def summing_matrix(cumsum: ir.Node, length: int) -> Array:
    """Each column has ones for the values up to its own."""
    triangle = np.triu(np.ones((length, length), np.float32), attribute(cumsum, "exclusive", 0))
    return triangle.T.copy() if attribute(cumsum, "reverse") else triangle


def _keeps_order(node: ir.Node) -> bool:
    """Of a move that keeps the size. Exporters write a Reshape of a mask in these ways."""
    if node.op_type == "Tile":
        return True
    if node.op_type != "Gather":
        return gathers_in_order(node)
    shape, indices = need_shape(node.inputs[0]), need_constant(node.inputs[1])
    return np.array_equal(indices.ravel(), range(shape[attribute(node, "axis", 0)]))
