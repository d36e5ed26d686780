"""Recurrent layers, step by step."""

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need, need_constant, need_shape
from npufit.graph.queries import attribute, input_at
from npufit.profiles.patterns.others import MERGED_ACTIVATION
from npufit.tensors.spec import Array
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.rule import rule

_MOST_STEPS, _MOST_STEPS_APART, _CELL = 64, 256, 2
_DEFAULT_ACTIVATIONS = {
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
    "RNN": ["Tanh"],
}


@rule("NF575", "GRU LSTM RNN", "unrolls its steps")
def unroll(new: Attempt) -> dict[ir.Value, ir.Value]:
    """Up to 64 steps become 1x1 Convs and activations, with the state as the channels."""
    return _unrolled(new, _Direction, _MOST_STEPS)


@rule("NF619", "LSTM", "unrolls it, with each Tanh apart", asked_by=(MERGED_ACTIVATION,))
def unroll_apart(new: Attempt) -> dict[ir.Value, ir.Value]:
    """A compiler merges the Tanh of the cell into the sum before it, which is ten times less
    precise. Up to 256 steps are written out, with a LeakyRelu of slope 1 before that Tanh."""
    return _unrolled(new, _LstmApart, _MOST_STEPS_APART)


def _unrolled(new: Attempt, kind: "type[_Direction]", most_steps: int) -> dict[ir.Value, ir.Value]:
    node = new.node
    steps, batch, size = need_shape(new.x)
    unusual = input_at(node, 4) or attribute(node, "layout") or "clip" in node.attributes
    need(steps <= most_steps and not unusual, "it is long, or has lengths, a layout or a clip")
    need(not input_at(node, 7) and not attribute(node, "input_forget"), "its gates are coupled")
    direction = attribute(node, "direction", "forward")
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    images = new.reshape(new.x, [steps * batch, size, 1, 1])
    directions = [kind(new, way) for way in range(len(ways))]
    runs = [cell.run(images, batch, back) for cell, back in zip(directions, ways, strict=True)]
    states = [new.reshape(run[step], [1, batch, -1]) for step in range(steps) for run in runs]
    results = {}
    for index, old in enumerate(node.outputs):
        if old.name:
            last = [states[way if back else way - len(ways)] for way, back in enumerate(ways)]
            if index == _CELL:
                last = [new.reshape(cell.cell, [1, batch, -1]) for cell in directions]
            joined = new.op("Concat", *(last if index else states), axis=0)
            results[old] = new.reshape(joined, need_shape(old))
    return results


class _Direction:
    def __init__(self, new: Attempt, way: int) -> None:
        node, usual = new.node, _DEFAULT_ACTIVATIONS[new.node.op_type]
        self._new, self._way = new, way
        self._input, self._state = (need_constant(tensor)[way] for tensor in node.inputs[1:3])
        bias = need_constant(value)[way] if (value := input_at(node, 3)) else None
        self._biases = np.split(np.zeros(2 * len(self._input)) if bias is None else bias, 2)
        names = attribute(node, "activations", usual * 2)
        self._activations = list(names[way * len(usual) :][: len(usual)])
        need({*self._activations} <= {"Relu", "Sigmoid", "Tanh"}, "it has another activation")
        products = self._count_products()
        self._from_state = [
            self._filters(*pair)
            for pair in zip(
                np.split(self._state, products), np.split(self._biases[1], products), strict=True
            )
        ]

    def _count_products(self) -> int:
        """Of the state, in one step. Each gate has its own, as a Split needs aligned channels."""
        return int(len(self._state) // self._state.shape[1])

    def _filters(self, weights: Array, bias: Array) -> list[ir.Value]:
        new = self._new
        return [new.constant(new.weights(array)) for array in (weights[..., None, None], bias)]

    def run(self, images: ir.Value, batch: int, backwards: bool) -> dict[int, ir.Value]:
        """The state after each step."""
        new, hidden = self._new, self._state.shape[1]
        fed = new.op("Conv", images, *self._filters(self._input, self._biases[0]))
        state, self.cell = (self._initial(place, [batch, hidden, 1, 1]) for place in (5, 6))
        states = {}
        for step in sorted(range(need_shape(images)[0] // batch), reverse=backwards):
            now = new.slice(fed, 0, step * batch, (step + 1) * batch)
            size = len(self._input) // len(self._from_state)
            gates = [new.slice(now, 1, at, at + size) for at in range(0, len(self._input), size)]
            state = states[step] = self._step(gates, state)
        return states

    def _initial(self, place: int, shape: list[int]) -> ir.Value:
        new = self._new
        if initial := input_at(new.node, place):
            return new.reshape(new.slice(initial, 0, self._way, self._way + 1), shape)
        return new.constant(new.weights(np.zeros(shape)))

    def _step(self, fed: list[ir.Value], state: ir.Value) -> ir.Value:
        new = self._new

        def gate(index: int, activation: int = 0) -> ir.Value:
            total = new.op("Add", fed[index], new.op("Conv", state, *self._from_state[index]))
            return new.op(self._activations[activation], total)

        if new.node.op_type == "RNN":
            return gate(0)
        if new.node.op_type == "LSTM":  # its gates are input, output, forget and cell
            kept, added = new.op("Mul", gate(2), self.cell), new.op("Mul", gate(0), gate(3, 1))
            self.cell = new.op("Add", kept, added)
            return new.op("Mul", gate(1), new.op(self._activations[2], self.cell))
        keep, reset = gate(0), gate(1)
        if attribute(new.node, "linear_before_reset"):
            recalled = new.op("Mul", reset, new.op("Conv", state, *self._from_state[2]))
        else:
            recalled = new.op("Conv", new.op("Mul", reset, state), *self._from_state[2])
        fresh = new.op(self._activations[1], new.op("Add", fed[2], recalled))
        return new.op("Add", fresh, new.op("Mul", keep, new.op("Sub", state, fresh)))


class _LstmApart(_Direction):
    """One product serves all gates. The Split keeps their activations from being merged into it."""

    def _count_products(self) -> int:
        return 1

    def _step(self, fed: list[ir.Value], state: ir.Value) -> ir.Value:
        new, (of_gate, of_input, of_cell) = self._new, self._activations
        total = new.op("Add", fed[0], new.op("Conv", state, *self._from_state[0]))
        *gates, fresh = new.op_outputs("Split", 4, total, axis=1, num_outputs=4)
        enter, leave, keep = (new.op(of_gate, gate) for gate in gates)
        added = new.op("Mul", enter, new.op(of_input, fresh))
        self.cell = new.op("Add", new.op("Mul", keep, self.cell), added)
        return new.op("Mul", leave, new.op(of_cell, new.op("LeakyRelu", self.cell, alpha=1.0)))
