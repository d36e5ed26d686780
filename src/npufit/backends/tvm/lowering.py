"""An ONNX file as fused TVM functions, and those as a shared library. This runs in a worker."""

import sys
import types
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

from npufit.backends.tvm.schedules import Machine, scheduled, tiles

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


def fused(file: str, target: Any) -> Any:
    """Channels last, where the vector lanes run along the channels."""
    module, passes = from_onnx(onnx.load(file)), relax.transform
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


def export(
    module: Any, tuned: Mapping[str, Any], machine: Machine, target: Any, file: str, linker: str
) -> None:
    module = module.clone()
    for name, (function, _) in kernels(module).items():
        chosen = tuned[name] if name in tuned else by_default(function, machine)
        module[name] = chosen.without_attr("global_symbol").with_attr("tirx.is_scheduled", True)
    built = tvm.compile(module, target=target, relax_pipeline="default_build")
    built.export_library(file, cc=linker)
