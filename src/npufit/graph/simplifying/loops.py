"""A Loop or Scan whose count is known, written out turn by turn."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from npufit.graph.cut import copy_as_model, free_inputs, upstream
from npufit.graph.edit import Draft, Editor
from npufit.graph.io import plain_session
from npufit.graph.queries import (
    attribute,
    constant,
    given,
    input_at,
    is_constant,
    is_random,
    name_of,
    opset_of,
    subgraphs,
)
from npufit.graph.simplifying.sequences import stack

# Past this a compile takes hours, so the loop stays a loop.
MOST_UNROLLED_NODES = 10_000


class Unroller:
    def __init__(self, editor: Editor) -> None:
        self._editor, self._room = editor, MOST_UNROLLED_NODES

    def unroll(self, node: ir.Node) -> bool:
        """The turns follow the node's place, so that a pass over the graph meets them next."""
        if node.domain or node.op_type not in ("Loop", "Scan"):
            return False
        body, opset = attribute(node, "body"), opset_of(self._editor.model)
        size = sum(1 for _ in body.all_nodes()) + len(node.inputs) + len(node.outputs)
        most = self._room // size
        count = (
            _loop_count(node, most, opset) if node.op_type == "Loop" else _scan_count(node, opset)
        )
        # With no turn, the shapes of the stacked outputs are unknown.
        if not count or count > most:
            return False
        self._room -= count * size
        draft = self._editor.draft(node)
        results = (_loop if node.op_type == "Loop" else _scan)(draft, count)
        draft.follow_with(results)
        return True


def _scan_count(scan: ir.Node, opset: int) -> int | None:
    if opset < 9:  # then it has a batch, with a length for each row
        return None
    first = given(scan.inputs)[-attribute(scan, "num_scan_inputs")]
    size = first.shape and first.shape[attribute(scan, "scan_input_axes", [0])[0]]
    return size if isinstance(size, int) else None


def _loop_count(loop: ir.Node, most: int, opset: int) -> int | None:
    """Runs the part of the body that decides whether to go on, if constants alone feed it."""
    body: ir.Graph = attribute(loop, "body")
    limit, start = input_at(loop, 0), input_at(loop, 1)
    if not all(map(is_constant, given([limit, start]))):
        return None
    turns = most + 1 if (array := constant(limit)) is None else min(int(array.item()), most + 1)
    if (array := constant(start)) is not None and not array.item():
        return 0
    counter, condition = body.inputs[:2]
    # Each of the body's inputs but the first, with its first value and its next.
    firsts = dict(zip(body.inputs[2:], loop.inputs[2:], strict=True))
    updates = dict(zip(body.inputs[1:], body.outputs, strict=False))
    needed = [condition]
    for variable in needed:
        sources = free_inputs(nodes := upstream([updates[variable]]))
        for source in sources if nodes or is_constant(updates[variable]) else [updates[variable]]:
            if source is not counter and source not in needed:
                if not is_constant(firsts.get(source)):
                    return None
                needed.append(source)
    results = [updates[variable] for variable in needed]
    nodes = upstream(results)
    if any(is_random(node) or list(subgraphs(node)) for node in nodes):
        return None
    known = {name_of(variable): np.asarray(constant(firsts[variable])) for variable in needed[1:]}
    known[name_of(condition)] = np.array(True)
    model = copy_as_model(nodes, [counter, *needed], results, {"": opset})
    known[name_of(counter)] = np.array(0)
    for value in model.graph.inputs:  # a body need not declare their types
        value.dtype, value.shape = ir.tensor(known[name_of(value)]).dtype, None
    try:
        session = plain_session(model, threads=1)
        for turn in range(turns):
            arrays = session.run(None, known | {name_of(counter): np.array(turn, np.int64)})
            if not arrays[0].item():
                return turn + 1
            known = dict(zip(map(name_of, needed), arrays, strict=True))
    except Exception:  # no kernel for this type: the loop stays
        return None
    return turns


def _loop(draft: Draft, count: int) -> list[ir.Value]:
    body: ir.Graph = attribute(draft.node, "body")
    carried, rows = given(draft.node.inputs[2:]), []
    for turn in range(count):
        controls = [
            draft.constant(np.full([1] * len(value.shape or ()), start))
            for value, start in zip(body.inputs, (np.int64(turn), True), strict=False)
        ]
        results = draft.copy_of(body, [*controls, *carried])[1:]
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return [*carried, *(stack(draft, column, 0) for column in zip(*rows, strict=True))]


def _scan(draft: Draft, count: int) -> list[ir.Value]:
    scan, inputs = draft.node, given(draft.node.inputs)
    split = len(inputs) - attribute(scan, "num_scan_inputs")
    carried, scanned, rows = inputs[:split], inputs[split:], []

    def ways(side: str, values: Sequence[object]) -> list[tuple[int, int]]:
        """For each, the axis and whether it runs backwards."""
        lists = (
            attribute(scan, f"scan_{side}_{k}", [0] * len(values)) for k in ("axes", "directions")
        )
        return list(zip(*lists, strict=True))

    for turn in range(count):
        slices = [
            draft.op("Gather", value, np.array(count - 1 - turn if back else turn), axis=axis)
            for value, (axis, back) in zip(scanned, ways("input", scanned), strict=True)
        ]
        results = draft.copy_of(attribute(scan, "body"), [*carried, *slices])
        carried = results[:split]
        rows.append(results[split:])
    columns = list(zip(*rows, strict=True))
    return carried + [
        stack(draft, column[::-1] if back else column, axis)
        for column, (axis, back) in zip(columns, ways("output", columns), strict=True)
    ]
