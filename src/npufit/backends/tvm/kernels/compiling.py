"""The chains and their stages as object files."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tvm
from tvm.script.ir_builder import IRBuilder
from tvm.tirx import transform
from tvm.tirx.script import builder as T

from npufit.backends import cache
from npufit.backends.tvm.kernels.bands import asks_for_dot_products, chain_function
from npufit.backends.tvm.kernels.chains import Chain, symbol
from npufit.backends.tvm.kernels.kernel import Kernel
from npufit.backends.tvm.kernels.product import product
from npufit.backends.tvm.kernels.stages import Stage
from npufit.backends.tvm.kernels.windows import depthwise, patches
from npufit.backends.tvm.machine import Machine

_KERNELS = {"product": product, "depthwise": depthwise, "maximum": depthwise, "patches": patches}


def compile_kernels(chains: Sequence[Chain], machine: Machine, folder: Path) -> list[Path]:
    """The code holds no weights or scales, so the tries of an int8 search share one compile."""
    bodies = {chain.name: partial(chain_function, chain, machine) for chain in chains}
    key = cache.key_of([], [], [*bodies], machine, tvm.__version__)
    folder.mkdir()
    if chains and not cache.fetch(key, folder):
        packing = transform.MakePackedAPI(), transform.LowerTVMBuiltin()
        compile_functions(bodies, machine, folder / "chains.o", *packing)
        # Apart from their callers: TVM tells LLVM that two functions' pointers never overlap.
        stages = [stage for chain in chains for stage in chain.stages]
        _compile_stages(stages, machine, folder / "stages.o")
        if twice := [stage for stage in stages if asks_for_dot_products(stage, machine)]:
            _compile_stages(twice, machine.with_dot_products(), folder / "dot_products.o")
        cache.store(key, folder)
    return sorted(folder.glob("*.o"))


def _compile_stages(stages: Sequence[Stage], machine: Machine, file: Path) -> None:
    def body(stage: Stage) -> None:
        _KERNELS[stage.kind](Kernel(stage, machine))

    bodies = {symbol(stage.kind, stage, machine.int8): partial(body, stage) for stage in stages}
    compile_functions(bodies, machine, file)


def compile_functions(
    bodies: Mapping[str, Callable[[], None]], machine: Machine, file: Path, *passes: Any
) -> None:
    """The loops need no schedule, and TVM's usual passes would take several times as long."""
    module, target = tvm.IRModule(), tvm.target.Target({"kind": "llvm", **machine.llvm})
    for name, body in bodies.items():
        with IRBuilder() as builder, T.prim_func(s_tir=True):
            T.func_attr({"global_symbol": name, "tirx.noalias": True})
            body()
        module[name] = builder.get()
    first = transform.BindTarget(target.with_host(target)), transform.UnrollLoop()
    module = tvm.transform.Sequential([*first, *passes, transform.LowerIntrin()])(module)
    tvm.target.codegen.build_module(module, target).write_to_file(str(file))
