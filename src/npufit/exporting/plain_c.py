"""An ONNX part as plain C, by emx-onnx-cgen, for a board that has no onnxruntime."""

import math
import re
from pathlib import Path

import onnx
import onnx_ir as ir

from npufit.errors import NpufitError, summary
from npufit.graph.queries import given, static_shape

# How the compiler allocates a large tensor.
_ALLOCATION = re.compile(
    r"^( +)([\w ]+?) \(?\*(\w+)\)?((?:\[\d+\])*) = malloc\(sizeof\(\*\3\) \* (\d+)\);\n"
    r"\s*if \(\3 == NULL\) \{\s*return;\s*\}",
    re.MULTILINE,
)
_SMALL_TYPES = {"float": 4, "int32_t": 4, "int8_t": 1, "uint8_t": 1, "bool": 1, "_Bool": 1}
_FIX = "Export with --no-plain-c and bring onnxruntime."
_ENDING = """
static void run(void *const *ports, char *room) {{
    {name}_compute(room, {arguments});
}}

const npufit_plain_part {name} = {{run, {room}}};
"""


def plain_c(file: Path, name: str) -> str:
    """It defines one symbol, `name`, and allocates nothing."""
    from emx_onnx_cgen.compiler import Compiler, CompilerOptions  # slow

    model = _anonymous(ir.load(file))
    graph = model.graph
    for value in (*graph.inputs, *graph.outputs):
        if static_shape(value) is None:
            raise NpufitError(f"in {file.name}, a size depends on the data. {_FIX}")
    options = CompilerOptions(model_name=f"{name}_compute", large_weight_threshold=0)
    try:
        code: str = Compiler(options).compile(onnx.shape_inference.infer_shapes(ir.to_proto(model)))
    except Exception as error:  # its errors share no base class
        raise NpufitError(
            f"{file.name} cannot be compiled to C ({summary(error)}). {_FIX}"
        ) from error
    room, tensors = 0, list[str]()

    def in_the_room(found: re.Match[str]) -> str:
        nonlocal room
        indent, kind, tensor, sizes, first = found.groups()
        count = int(first) * math.prod(map(int, re.findall(r"\d+", sizes)))
        start, room = room, room + -(-count * _SMALL_TYPES.get(kind, 8) // 16) * 16
        tensors.append(tensor)
        return f"{indent}{kind} (*{tensor}){sizes} = (void *)(room + {start});"

    head, entry, body = code.rpartition(f"\nvoid {name}_compute(")
    body = _ALLOCATION.sub(in_the_room, body)
    body = re.sub(
        r" *free\((\w+)\);\n", lambda found: "" if found[1] in tensors else found[0], body
    )
    head = re.sub(r"^(extern )?const (?=.*\bweight\d+_)", "static const ", head, flags=re.MULTILINE)
    ports = ", ".join(f"ports[{n}]" for n in range(len(graph.inputs) + len(graph.outputs)))
    return (
        f'#include "plain.h"\n\n{head}\nstatic {entry.strip()}char *room, {body}'
        + _ENDING.format(name=name, arguments=ports, room=room)
    )


def _anonymous(model: ir.Model) -> ir.Model:
    """The compiler puts names and notes into comments as they are."""
    for graph in model.graphs():
        graph.name, graph.doc_string = "part", None
    values = [v for g in model.graphs() for v in (*g.inputs, *g.initializers.values())]
    for node in model.graph.all_nodes():
        node.name = node.doc_string = None
        values += given(node.outputs)
    taken = {v.name for v in values}
    free = (f"t{number}" for number in range(2 * len(values) + 1) if f"t{number}" not in taken)
    for value in dict.fromkeys(values):
        value.name = next(free)
    bare = ir.Model(model.graph, ir_version=model.ir_version, functions=[*model.functions.values()])
    bare.graph.metadata_props.clear()
    return bare
