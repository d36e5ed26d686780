"""The kinds of processor that TVM builds for."""

import shutil
import sys
from dataclasses import dataclass, replace
from typing import Literal

from npufit.errors import NpufitError
from npufit.runtime import processor


@dataclass(frozen=True)
class Machine:
    """What LLVM calls it, and what a processor needs to run its code."""

    llvm: dict[str, object]
    needs: tuple[str, ...]
    lanes: int
    registers: int
    # Its instructions for products of bytes. Only "pairs" can saturate: it adds two in 16 bits.
    # With "neon", the library still uses dot products where the processor has them.
    int8: Literal["pairs", "vnni", "neon", "dot"] | None = None
    parallel: bool = False

    @property
    def is_arm(self) -> bool:
        return self.needs[0] == "aarch64"

    @property
    def is_foreign(self) -> bool:
        return self.needs[0] != processor.architecture()

    def linker(self) -> str:
        names = ["aarch64-linux-gnu-g++"] if self.is_foreign else ["g++", "clang++", "c++"]
        for found in filter(None, map(shutil.which, names)):
            return found
        raise NpufitError(
            f"TVM's library is linked with {names[0]}, which is not on PATH. Install it."
        )

    def with_vnni(self, llvm_name: str, linux_name: str) -> "Machine":
        llvm = {**self.llvm, "mattr": [llvm_name]}
        return replace(self, llvm=llvm, needs=(*self.needs, linux_name), int8="vnni")

    def with_dot_products(self) -> "Machine":
        return replace(self, llvm={**self.llvm, "mattr": ["+neon", "+dotprod"]}, int8="dot")


_AVX2 = ("x86_64", "avx2", "fma", "bmi1", "bmi2", "f16c", "movbe")
_AVX512 = ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_V3 = Machine({"mcpu": "x86-64-v3"}, _AVX2, 8, 16, "pairs")
_V4 = Machine({"mcpu": "x86-64-v4"}, (*_AVX2, *_AVX512), 16, 32, "pairs")
# The fastest first.
X86 = (_V4.with_vnni("+avx512vnni", "avx512_vnni"), _V3.with_vnni("+avxvnni", "avx_vnni"), _V4, _V3)
_ARM = Machine({}, ("aarch64",), 4, 32, "neon")


def machine_for(chip: str, *, quantized: bool) -> Machine:
    """A library in floats asks for no VNNI, so that it runs on more machines."""
    host = processor.architecture()
    if host == "aarch64":
        # Only Linux can be asked for dot products, and all of Apple's processors have them.
        return _ARM.with_dot_products() if sys.platform == "darwin" else _ARM
    if chip == "aarch64":
        return replace(_ARM, llvm={"mtriple": "aarch64-linux-gnu", "mattr": ["+neon"]})
    known = (machine for machine in X86 if quantized or machine.int8 != "vnni")
    plain = Machine({}, (host,), 4, 16)
    return next((machine for machine in known if not processor.lacking(machine.needs)), plain)
