"""The kinds of processor that TVM builds for."""

import shutil
from dataclasses import dataclass, replace

from npufit.errors import NpufitError
from npufit.runtime import processor


@dataclass(frozen=True)
class Machine:
    """What LLVM and a C++ compiler call it, and what a processor needs to run its code."""

    llvm: dict[str, object]
    flags: tuple[str, ...]
    needs: tuple[str, ...]
    lanes: int
    registers: int
    # How it sums products of bytes: "exact", "pairs" (two at a time in 16 bits), or "" for slowly.
    int8: str = ""
    parallel: bool = False

    @property
    def is_arm(self) -> bool:
        return self.needs[0] == "aarch64"

    @property
    def is_foreign(self) -> bool:
        return self.needs[0] != processor.architecture()

    def compiler(self) -> str:
        names = ["aarch64-linux-gnu-g++"] if self.is_foreign else ["g++", "clang++", "c++"]
        for found in filter(None, map(shutil.which, names)):
            return found
        raise NpufitError(
            f"TVM's library is made with {names[0]}, which is not on PATH. Install it."
        )

    def with_vnni(self, flag: str, feature: str) -> "Machine":
        return replace(self, flags=(*self.flags, flag), needs=(*self.needs, feature), int8="exact")


_AVX2 = ("x86_64", "avx2", "fma", "bmi1", "bmi2", "f16c", "movbe")
_AVX512 = ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_V3 = Machine({"mcpu": "x86-64-v3"}, ("-mavx2", "-mfma"), _AVX2, 8, 16, "pairs")
_V4_FLAGS = (*_V3.flags, *(f"-m{each}" for each in _AVX512))
_V4 = Machine({"mcpu": "x86-64-v4"}, _V4_FLAGS, (*_AVX2, *_AVX512), 16, 32, "pairs")
_WITH_VNNI = (_V4.with_vnni("-mavx512vnni", "avx512_vnni"), _V3.with_vnni("-mavxvnni", "avx_vnni"))
_ARM = Machine({}, (), ("aarch64",), 4, 32, "exact")


def machine_for(chip: str, *, quantized: bool) -> Machine:
    """A library in floats asks for no VNNI, so that it runs on more machines."""
    own = processor.architecture()
    if own == "aarch64":
        return _ARM
    if chip == "aarch64":
        return replace(_ARM, llvm={"mtriple": "aarch64-linux-gnu", "mattr": ["+neon"]})
    known = (*(_WITH_VNNI if quantized else ()), _V4, _V3)
    plain = Machine({}, (), (own,), 4, 16)
    return next((each for each in known if not processor.lacking(each.needs)), plain)
