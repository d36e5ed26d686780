"""What any compiler can say of a model, as findings under the user's node names.

`conditions` names the toolchain and the precision, as "toolkit 1.2, fp16".
"""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from npufit.backends.worker import WorkerDied, WorkerError
from npufit.codes import CPU_LAYER, CRASH, REFUSAL
from npufit.graph.lineage import origins
from npufit.results import Actor, Finding, Symptom


def refused(
    nodes: Sequence[ir.Node],
    message: str,
    fix: str | None = None,
    *,
    code: str = REFUSAL,
    symptom: Symptom | None = None,
) -> Finding:
    operator = nodes[0].op_type if nodes else None
    return Finding(code, "refused", origins(*nodes), message, fix, operator, "compiler", symptom)


def failed(
    error: WorkerError | WorkerDied,
    actor: Actor,
    reason: str,
    nodes: Sequence[ir.Node],
    conditions: str,
    circumstance: str = "",
) -> Finding:
    """`reason` is in the toolchain's own words. A crash may have none, and a `circumstance`."""
    if isinstance(error, WorkerError):
        message = f'the {actor} stops with "{reason}" ({conditions})'
        return refused(nodes, message, symptom=Symptom.of(reason, actor))
    ending = str(error) + f', after "{reason}"' * bool(reason) + circumstance
    message = f"the {actor} {ending} ({conditions})"
    return refused(nodes, message, error.fix, code=CRASH, symptom=Symptom.of(ending, actor))


def on_cpu(
    nodes: Sequence[ir.Node], operator: str, name: str, conditions: str, detail: str = ""
) -> Finding:
    """`operator` and `name` are those of the compiler's layer, which it may have added itself."""
    added = not nodes or nodes[0].op_type != operator
    what = f"a {operator} layer of its own here" if added else "it"
    what = what if nodes else f"its {operator} layer {name!r}"
    message = f"the compiler puts {what} on the CPU{detail} ({conditions})"
    symptom = replace(Symptom.of(detail), added_layer=operator if added else None)
    operator = nodes[0].op_type if nodes else operator
    return Finding(CPU_LAYER, "cpu", origins(*nodes), message, None, operator, "compiler", symptom)


def no_layer_table(conditions: str) -> Finding:
    message = f"the compiler printed no layer table, so placement is unknown ({conditions})"
    return Finding(CPU_LAYER, "unknown", (), message, source="compiler")
