"""A compiled file's tensors as each board's C library shows them, for the stand-ins in C.

They follow the vendors' manuals and tools, and not the layouts in the bundle's manifest.
"""

import json
import math
import struct
from dataclasses import dataclass, replace

import numpy as np

from npufit.backends.protocol import get_backend
from npufit.vendors.horizon.contents import read_contents
from npufit.vendors.rockchip.hybrid import Hybrid, higher_precision

PLAIN, CHANNELS_LAST, BLOCKED = range(3)
RKNN_TYPES = {"float32": 0, "float16": 1, "int8": 2, "int16": 4, "int32": 6, "int64": 8, "bool": 9}
# Of a picture's width, by the chip and the type.
RKNN_ALIGNMENTS = {("rk3588", "float16"): 8, ("rk3588", "int8"): 16, ("rv1106", "int8"): 16}
DNN_TYPES = {"nv12": 1, "rgb": 4, "bgr": 5, "int8": 8, "int16": 11, "float32": 13, "int32": 14}
ACL_TYPES = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int64": 9, "bool": 12}


@dataclass(frozen=True)
class Stored:
    """`place` is among the part's inputs or outputs. `axes` lead from the part's tensor to it."""

    name: str
    is_output: bool
    place: int
    code: int
    dtype: str
    shape: tuple
    padded: tuple
    axes: tuple = ()
    form: int = PLAIN
    scale: float = 0.0
    zero_point: int = 0

    @property
    def size(self):
        return math.prod(self.padded) * np.dtype(self.dtype).itemsize

    def packed(self):
        sizes = [size for shape in (self.shape, self.padded) for size in (*shape, *[0] * 8)[:8]]
        head = self.name.encode(), self.is_output, self.code, self.form, len(self.shape)
        return struct.pack("256s22if", *head, *sizes, self.size, self.zero_point, self.scale)

    def read(self, content, how, spec):
        """`how` is p for padded, d for dense, and b for a picture's bytes."""
        room = self.shape if how == "d" else self.padded
        if math.prod(spec.shape) * 2 == math.prod(self.shape):  # NV12
            assert room == self.shape
            return np.ndarray(spec.shape, "uint8", content)
        array = np.ndarray(room, "uint8" if how == "b" else self.dtype, content)
        array = array[tuple(map(slice, self.shape))]
        array = array.transpose(np.argsort(self.axes)) if self.axes else array
        if self.scale and how != "b":
            array = (array.astype(np.float32) - self.zero_point) * np.float32(self.scale)
        assert (how == "b") <= (spec.dtype == "uint8")
        return np.ascontiguousarray(array, spec.dtype).reshape(spec.shape)

    def written(self, array):
        if self.scale:
            ends = np.iinfo(self.dtype)
            array = np.clip(np.rint(array / self.scale) + self.zero_point, ends.min, ends.max)
        memory = np.full(self.padded, 85, self.dtype)
        memory[tuple(map(slice, self.shape))] = array.reshape(self.shape)
        return memory.tobytes()


def _sides(part):
    for is_output, specs in enumerate((part.inputs, part.outputs)):
        yield from ((bool(is_output), place, spec) for place, spec in enumerate(specs))


def _in_higher_precision(scales, chip):
    """The compiler's tables show such an output as int16 or as float16, and never as int8."""
    if higher_precision(chip) != "int16":
        return None
    zero_point = (scales.zero_point + 128) * 257 - 32768
    return replace(scales, scale=scales.scale / 257, zero_point=zero_point, dtype="int16")


def rknn(folder, manifest, part, _):
    hybrid = Hybrid.beside(folder / part.beside("sim/model.onnx")) or Hybrid()
    settings = manifest.settings
    scales = get_backend("rknn").scales(folder, manifest, part)
    for is_output, place, spec in _sides(part):
        frame = not is_output and place in settings.frame_places(part)
        own = scales.get(f"{spec.name}_int8") or scales.get(spec.name)
        if own and is_output and spec.name in hybrid.tensors:
            own = _in_higher_precision(own, settings.chip)
        real = frame or spec.dtype == "float32" or spec.name in manifest.raw_outputs
        dtype = spec.dtype if not real else own.dtype if own else "float16"
        made = Stored(spec.name, is_output, place, RKNN_TYPES[dtype], dtype, spec.shape, spec.shape)
        made = replace(made, scale=own.scale, zero_point=own.zero_point) if real and own else made
        if real and len(spec.shape) == 4 and is_output:
            made = replace(made, form=BLOCKED)
        elif real and len(spec.shape) == 4:
            axes = (0, 1, 2, 3) if frame else (0, 2, 3, 1)
            batch, height, width, channels = shape = tuple(spec.shape[axis] for axis in axes)
            form = CHANNELS_LAST if channels in (1, 3, 4) else BLOCKED
            width += -width % RKNN_ALIGNMENTS[settings.chip, dtype] if form == CHANNELS_LAST else 0
            padded = batch, height, width, channels
            made = replace(made, shape=shape, padded=padded, axes=axes, form=form)
        yield made


def horizon(folder, manifest, part, binary):
    file, ordered = read_contents(binary._mapper.folder), binary._contents
    padding = {
        tuple(feature["valid dim"]): tuple(feature["aligned dim"])
        for subgraph in json.loads((binary._mapper.folder / "features.json").read_bytes())
        for feature in subgraph["input features"] + subgraph["output features"]
    }
    for is_output, names in enumerate((file.inputs, file.outputs)):
        for name in names:
            tensor, form = file.tensors[name], file.formats.get(name, "featuremap")
            place = (ordered.outputs if is_output else ordered.inputs).index(name)
            code = DNN_TYPES[tensor.dtype if form == "featuremap" else form]
            dtype, shape = tensor.dtype if form == "featuremap" else "uint8", tensor.shape
            on_cpu = dtype == "float32" or form == "nv12"
            padded = shape if on_cpu else padding.get(shape, shape)
            planar = form in ("rgb", "bgr") and shape[-1] != 3
            axes = (0, 3, 1, 2) if planar else ()
            yield Stored(name, bool(is_output), place, code, dtype, shape, padded, axes)


def ascend(folder, manifest, part, _):
    """With the inputs in reverse, and the outputs in fp16 under atc's names."""
    found = []
    for is_output, place, spec in _sides(part):
        dtype = "float16" if is_output and spec.dtype == "float32" else spec.dtype
        name = f"node{place}:0:{spec.name}" if is_output else spec.name
        found.append(
            Stored(name, is_output, place, ACL_TYPES[dtype], dtype, spec.shape, spec.shape)
        )
    return [*found[: len(part.inputs)][::-1], *found[len(part.inputs) :]]
