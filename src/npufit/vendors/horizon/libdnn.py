"""The types and constants of libdnn 1.x, which x3, j5 and x5 boards have, for ctypes."""

from __future__ import annotations

import ctypes
from ctypes import Structure, c_int32, c_int64, c_uint32, c_uint64, c_void_p

from npufit.runtime.board import load_library

INVALIDATE, CLEAN = 1, 2
NV12, RGB, BGR = 1, 4, 5
# By hbDNNDataType. The first six are pictures, and the next two have four bits.
DTYPES = (
    *["uint8"] * 6,
    *[None] * 2,
    *("int8", "uint8", "float16", "int16", "uint16", "float32", "int32", "uint32"),
    *("float64", "int64", "uint64"),
)
_MOST_AXES, _UNWRITTEN = 8, -7
_FILES = ("libdnn.so", "/usr/lib/libdnn.so", "/usr/lib/hbbpu/libdnn.so")


class Shape(Structure):
    _fields_ = (("sizes", c_int32 * _MOST_AXES), ("rank", c_int32))

    def as_tuple(self) -> tuple[int, ...]:
        return tuple(self.sizes[: self.rank])


class _Numbers(Structure):
    _fields_ = (("count", c_int32), ("values", c_void_p))


class Properties(Structure):
    _fields_ = (
        ("valid_shape", Shape),
        ("aligned_shape", Shape),
        ("layout", c_int32),
        ("type", c_int32),
        ("shifts", _Numbers),
        ("scales", _Numbers),
        ("zero_points", _Numbers),
        ("quantization", c_int32),
        ("quantized_axis", c_int32),
        ("aligned_bytes", c_int32),
        ("strides", c_int32 * _MOST_AXES),
    )


class Memory(Structure):
    _fields_ = (("physical", c_uint64), ("address", c_void_p), ("size", c_uint32))


class Tensor(Structure):
    _fields_ = (("memory", Memory * 4), ("properties", Properties))


def has_strides(properties: Properties) -> bool:
    """Whether libdnn has written them, in an output's properties that `unwritten` made.

    In the manual for the RDK X3, hbDNNTensorProperties first ended with alignedByteSize, and later
    got `stride`. The first stride lies in the older structure's padding, so it can hold anything.
    """
    if properties.valid_shape.rank == 1 and properties.strides[0] in (1, 2, 4, 8):
        return True
    return bool(properties.strides[1] != _UNWRITTEN)


def unwritten() -> Properties:
    return Properties(strides=(_UNWRITTEN,) * _MOST_AXES)


def tensor_array(count: int, *, strides: bool) -> tuple[ctypes.Array[ctypes.c_char], list[Tensor]]:
    """As libdnn steps through it, and each item. Without `strides`, those lie in the next item."""
    step = ctypes.sizeof(Tensor) - (0 if strides else Properties.strides.size)
    array = ctypes.create_string_buffer(count * ctypes.sizeof(Tensor))
    return array, [Tensor.from_buffer(array, index * step) for index in range(count)]


class Control(Structure):
    """All zeros mean any core, at the lowest priority."""

    _fields_ = (
        *((name, c_int32) for name in ("bpu_core", "dsp_core", "priority", "more")),
        ("custom_id", c_int64),
        ("reserved", c_int32 * 2),
    )


def load() -> ctypes.CDLL:
    fix = "Install hobot-dnn, or put the folder of libdnn.so into LD_LIBRARY_PATH"
    return load_library(_FILES, "Horizon", fix)
