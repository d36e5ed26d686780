"""The types of libbmrt and libcviruntime, for ctypes."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, Structure, c_bool, c_char_p, c_int, c_void_p

from npufit.runtime.board import load_library

# By bm_data_type_t, and by CVI_FMT. npufit builds no file that has bf16 at its edges.
BM_TYPES = ("float32", "float16", "int8", "uint8", "int16", "uint16", "int32", "uint32")
CVI_TYPES = ("float32", "int32", "uint32", None, "int16", "uint16", "int8", "uint8")
_FOLDERS = ("", "/opt/sophon/libsophon-current/lib/", "/mnt/system/lib/")


class BmShape(Structure):
    _fields_ = (("rank", c_int), ("sizes", c_int * 8))

    def as_tuple(self) -> tuple[int, ...]:
        return tuple(self.sizes[: self.rank])


class BmStage(Structure):
    _fields_ = (("input_shapes", POINTER(BmShape)), ("output_shapes", POINTER(BmShape)))


class BmSide(Structure):
    _fields_ = (
        ("count", c_int),
        ("names", POINTER(c_char_p)),
        ("types", POINTER(c_int)),
        ("scales", c_void_p),
    )


class BmNet(Structure):
    """The start of bm_net_info_t, which all releases share."""

    _fields_ = (
        ("name", c_char_p),
        ("is_dynamic", c_bool),
        *((f"input_{name}", kind) for name, kind in BmSide._fields_),
        *((f"output_{name}", kind) for name, kind in BmSide._fields_),
        ("stage_count", c_int),
        ("stages", POINTER(BmStage)),
    )


class CviTensor(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("sizes", c_int * 6),
        ("rank", ctypes.c_size_t),
        ("type", c_int),
        ("count", ctypes.c_size_t),
        ("bytes", ctypes.c_size_t),
        ("memory", c_void_p),
        ("physical", ctypes.c_uint64),
        ("memory_type", c_int),
        ("scale", ctypes.c_float),
        ("zero_point", c_int),
        ("pixel_format", c_int),
        ("aligned", c_bool),
        ("mean_and_scale", ctypes.c_float * 6),
        ("owner", c_void_p),
        ("reserved", ctypes.c_char * 32),
    )


def load(name: str) -> ctypes.CDLL:
    files = [folder + name for folder in _FOLDERS]
    return load_library(files, "Sophgo", f"Put the folder of {name} into LD_LIBRARY_PATH")
