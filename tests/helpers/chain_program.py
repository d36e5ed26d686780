"""One chain of TVM's kernels as a program of its own, which needs no TVM and so runs under qemu.

    python chain_program.py MODEL MACHINE_AS_JSON FOLDER

FOLDER/main reads the chain's input and then FOLDER/constants, and writes the chain's output.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from tvm.tirx.script import builder as T

from npufit.backends.tvm.kernels import bands
from npufit.backends.tvm.kernels.chains import cut_out_chains
from npufit.backends.tvm.kernels.compiling import compile_functions, compile_kernels
from npufit.backends.tvm.machine import Machine
from npufit.graph.io import load_model
from npufit.graph.simplifying.simplify import simplify

machine, folder = Machine(**json.loads(sys.argv[2])), Path(sys.argv[3])
model = load_model(Path(sys.argv[1])).model
simplify(model)
(chain,) = cut_out_chains(model, machine, 1)
bands._rows_a_band = lambda _: 3


def main():
    sizes = [
        T.int64(int(np.prod(shape)) * np.dtype(kind).itemsize) for shape, kind in chain.tensors
    ]
    pointers = [T.alloc_buffer((size,), "uint8").data for size in sizes]
    for pointer, size in zip(pointers[:-1], sizes[:-1], strict=True):
        T.evaluate(T.call_extern("int64", "read", 0, pointer, size))
    rows = chain.images * chain.stages[-1].output.height
    for begin, end in (rows // 3, rows), (0, rows // 3):  # as two threads would
        bands.share(chain, machine, pointers, T.int64(begin), T.int64(end))
    T.evaluate(T.call_extern("int64", "write", 1, pointers[-1], sizes[-1]))
    T.evaluate(T.call_extern("void", "exit", 0))


_, *stages = compile_kernels([chain], machine, folder / "kernels")
compile_functions({"main": main}, machine, folder / "main.o")
command = [machine.linker(), "-static", folder / "main.o", *stages, "-o", folder / "main"]
subprocess.run(command, check=True)
np.concatenate([stage.constants for stage in chain.stages]).tofile(folder / "constants")
