"""A model as fused TVM functions, and those as machine code. This runs in a worker."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from graphlib import TopologicalSorter
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

from npufit.backends.tvm.kernels.chains import Chain
from npufit.backends.tvm.machine import Machine
from npufit.backends.tvm.schedules import scheduled, tiles
from npufit.graph.io import to_proto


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
            return relax.const(array.reshape([int(size) for size in call.ty.shape]))
        axes = call.attrs.axes
        return relax.const(np.ascontiguousarray(array.transpose(axes and [*map(int, axes)])))


def _with_chains(main: Any, chains: Sequence[Chain]) -> Any:
    """TVM imports no operator of ours. So a call of each chain closes the gap that it has left."""
    blocks, parameters = main.body.blocks, main.params[: -len(chains)]
    bindings = {binding.var: binding for block in blocks for binding in block.bindings}
    result = main.body.body
    fields = [*(bindings.pop(result).value if isinstance(result, relax.Var) else result).fields]
    count = len(fields) - sum(len(chain.tensors) - 2 for chain in chains)
    outputs, read = fields[:count], iter(fields[count:])
    for chain, variable in zip(chains, main.params[-len(chains) :], strict=True):
        constants = relax.const(np.concatenate([stage.constants for stage in chain.stages]))
        arguments = [*islice(read, len(chain.tensors) - 2), constants]
        call = relax.call_dps_packed(chain.name, arguments, variable.ty)
        bindings[variable] = relax.VarBinding(variable, call)
    result = relax.Tuple(outputs) if count > 1 else outputs[0]
    output = relax.Var("output", result.ty)
    bindings[output] = relax.VarBinding(output, result)
    reads = {name: relax.analysis.free_vars(binding.value) for name, binding in bindings.items()}
    order = [bindings[name] for name in TopologicalSorter(reads).static_order() if name in bindings]
    block = type(blocks[0]) if blocks else relax.BindingBlock
    function = relax.Function(parameters, relax.SeqExpr([block(order)], output), result.ty)
    return function.with_attr("global_symbol", "main")


def fused(model: ir.Model, chains: Sequence[Chain], target: Any) -> Any:
    """Channels last, where the vector lanes run along the channels."""
    module, passes = from_onnx(to_proto(model), sanitize_input_names=False), relax.transform
    if chains:
        module["main"] = _with_chains(module["main"], chains)
        module = passes.Normalize()(module)
    with target:
        module = passes.DecomposeOpsForInference()(module)
        with suppress(Exception):  # some operators have no other layout
            module = passes.ConvertLayout({"relax.nn.conv2d": ["NHWC", "HWIO"]})(module)
        module["main"] = _ArrangeWeights(module).visit_expr(module["main"])
        for transform in (
            passes.CanonicalizeBindings(),
            passes.DeadCodeElimination(),
            passes.LegalizeOps(),
            passes.AnnotateTIROpPattern(),
            passes.FoldConstant(),
            passes.FuseOps(),
            passes.FuseTIR(),
            passes.DeadCodeElimination(),
        ):
            module = transform(module)
    return module


def kernels(module: Any) -> dict[str, tuple[Any, int]]:
    """Each function with the number of its calls."""
    visited = list[Any]()
    relax.analysis.post_order_visit(module["main"], visited.append)
    calls = Counter(item.name_hint for item in visited if isinstance(item, tvm.ir.GlobalVar))
    functions = {name.name_hint: function for name, function in module.functions.items()}
    return {
        name: (function, calls[name] or 1)
        for name, function in sorted(functions.items())
        if isinstance(function, tvm.tirx.PrimFunc)
    }


def by_default(function: Any, machine: Machine) -> Any:
    with suppress(Exception):  # it has no tile that applies
        return scheduled(function, machine, tiles(function, machine)[0]).mod["main"]
    with suppress(Exception):  # a size is symbolic
        return scheduled(function, machine, None).mod["main"]
    return function


def compiled(module: Any, tuned: Mapping[str, Any], machine: Machine, target: Any) -> Any:
    module = module.clone()
    for name, (function, _) in kernels(module).items():
        chosen = tuned[name] if name in tuned else by_default(function, machine)
        module[name] = chosen.without_attr("global_symbol").with_attr("tirx.is_scheduled", True)
    return tvm.compile(module, target=target, relax_pipeline="default_build")
