"""A model as fused TVM functions, and those as machine code. This runs in a worker."""

import sys
import types
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import tvm
from tvm import relax, te
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

from npufit.backends.tvm.kernels.chains import CHAIN, Chain
from npufit.backends.tvm.machine import Machine
from npufit.backends.tvm.schedules import scheduled, tiles
from npufit.graph.io import to_proto
from npufit.graph.queries import opset_of

# MetaSchedule would load every GPU's intrinsics, which takes most of a minute.
sys.modules.setdefault("tvm.s_tir.tensor_intrin", types.ModuleType("tensor_intrin"))


@relax.expr_functor.mutator
class _ArrangeWeights(relax.PyExprMutator):  # type: ignore[misc]
    """TVM's own folding compiles a kernel for each weight."""

    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        name, source = getattr(call.op, "name", ""), (call.args or [call])[0]
        if isinstance(source, relax.Var):
            source = self.lookup_binding(source)
        if name not in ("relax.permute_dims", "relax.reshape") or not hasattr(source, "value"):
            return call
        array = source.value.numpy()
        if name == "relax.reshape":
            return relax.const(array.reshape([int(each) for each in call.ty.shape]))
        axes = call.attrs.axes
        return relax.const(np.ascontiguousarray(array.transpose(axes and [*map(int, axes)])))


class _Importer(ONNXGraphImporter):  # type: ignore[misc]
    """A chain becomes a call of its C++."""

    def __init__(self, chains: Sequence[Chain]) -> None:
        super().__init__({}, "float32")
        self._chains = chains

    def _check_for_unsupported_ops(self, graph: onnx.GraphProto) -> None:
        others = [each for each in graph.node if each.op_type != CHAIN]
        super()._check_for_unsupported_ops(types.SimpleNamespace(node=others))

    def _convert_operator(self, op_name: str, inputs: Any, attrs: Any, opset: int) -> Any:
        if op_name != CHAIN:
            return super()._convert_operator(op_name, inputs, attrs, opset)
        chain, (first, *others) = self._chains[attrs["number"]], inputs
        function = chain.function

        def body(ins: Sequence[Any], outs: Sequence[Any]) -> Any:
            pointers = [each.data for each in (*ins, *outs)]
            return tvm.tirx.call_extern("int32", function.name, function.band, *pointers)

        def call(*tensors: Any) -> Any:
            return te.extern(chain.shape, [*tensors], body, dtype=chain.dtype)

        tensors = first, relax.const(function.constants), *others
        return self.bb.emit_te(call, *tensors, primfunc_name_hint=chain.name)


def fused(model: ir.Model, chains: Sequence[Chain], target: Any) -> Any:
    """Channels last, where the vector lanes run along the channels."""
    module = _Importer(chains).from_onnx(to_proto(model).graph, opset_of(model))
    passes = relax.transform
    with target:
        module = passes.DecomposeOpsForInference()(module)
        with suppress(Exception):  # some operators have no other layout
            module = passes.ConvertLayout({"relax.nn.conv2d": ["NHWC", "HWIO"]})(module)
        module["main"] = _ArrangeWeights(module).visit_expr(module["main"])
        for each in (
            passes.CanonicalizeBindings(),
            passes.DeadCodeElimination(),
            passes.LegalizeOps(),
            passes.AnnotateTIROpPattern(),
            passes.FoldConstant(),
            passes.FuseOps(),
            passes.FuseTIR(),
            passes.DeadCodeElimination(),
        ):
            module = each(module)
    return module


def kernels(module: Any) -> dict[str, tuple[Any, int]]:
    """Each function with the number of its calls."""
    calls: Counter[str] = Counter()

    def visit(expression: Any) -> None:
        if isinstance(expression, tvm.ir.GlobalVar):
            calls[expression.name_hint] += 1

    relax.analysis.post_order_visit(module["main"], visit)
    functions = {name.name_hint: each for name, each in module.functions.items()}
    return {
        name: (each, calls[name] or 1)
        for name, each in sorted(functions.items())
        if isinstance(each, tvm.tirx.PrimFunc)
    }


def by_default(function: Any, machine: Machine) -> Any:
    for index in (0, 1):
        with suppress(Exception):  # a schedule that does not apply, or a symbolic size
            tile = next(iter(tiles(function, machine)), None) if index == 0 else None
            return scheduled(function, machine, tile).mod["main"]
    return function


def compiled(module: Any, tuned: Mapping[str, Any], machine: Machine, target: Any) -> Any:
    module = module.clone()
    for name, (function, _) in kernels(module).items():
        chosen = tuned[name] if name in tuned else by_default(function, machine)
        module[name] = chosen.without_attr("global_symbol").with_attr("tirx.is_scheduled", True)
    return tvm.compile(module, target=target, relax_pipeline="default_build")
