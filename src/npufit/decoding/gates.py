"""Which stored values decide, without any arithmetic, that a row cannot reach the threshold."""

from collections.abc import Sequence

from npufit.tensors.rows import Gate, Operation


def gate_of(steps: Sequence[Operation], place: int, *, sigmoid: bool = False) -> Gate | None:
    """For the largest value of that operation, or with `sigmoid` for the Sigmoid of that."""
    step = steps[place]
    if step.op == "Read":
        return Gate(place, sigmoid)
    if step.op == "Sigmoid" and not sigmoid:
        return gate_of(steps, step.inputs[0], sigmoid=True)
    inputs = list(step.inputs)
    if step.op in ("Max", "Pick", "ReduceMax"):
        # A threshold is over 0, so a constant that is not over 0 never passes it.
        inputs = [n for n in inputs if sigmoid or _range(steps, n)[1] > 0]
        inputs = inputs if len(inputs) == 1 else []
    elif step.op == "Mul" and not sigmoid:
        inputs = inputs if all(0 <= end <= 1 for n in inputs for end in _range(steps, n)) else []
    elif step.op != "Min":
        return None
    gates = filter(None, (gate_of(steps, n, sigmoid=sigmoid) for n in inputs))
    return min(gates, key=lambda gate: steps[gate.read].width, default=None)


def _range(steps: Sequence[Operation], place: int) -> tuple[float, float]:
    step = steps[place]
    if step.op == "Constant":
        return min(step.values), max(step.values)
    if step.op in ("Sigmoid", "Softmax"):
        return 0, 1
    if step.op in ("Max", "Min", "Mul", "Pick"):
        lows, highs = zip(*(_range(steps, n) for n in step.inputs), strict=True)
        if step.op != "Mul":
            return (max if step.op == "Max" else min)(lows), (min if step.op == "Min" else max)(
                highs
            )
        if min(lows) >= 0 and max(highs) <= 1:
            return 0, 1
    return float("-inf"), float("inf")
