"""A layer as the stages that compute it, and its constants in the order that they read them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from npufit.backends.tvm.kernels.epilogue import Step, dtype_of
from npufit.backends.tvm.kernels.layers import Layer, Window
from npufit.backends.tvm.machine import Machine
from npufit.tensors.spec import Array

_CACHE_LINE = 64


@dataclass(frozen=True)
class Image:
    """Its channels are last."""

    height: int
    width: int
    channels: int
    dtype: str
    # Unused values after each pixel.
    gap: int = 0

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def pitch(self) -> int:
        return self.channels + self.gap

    @property
    def row_bytes(self) -> int:
        return self.width * self.pitch * self.itemsize


@dataclass(frozen=True)
class Stage:
    """Equal stages share their code, whatever their constants are."""

    kind: Literal["product", "depthwise", "maximum", "patches"]
    input: Image
    output: Image
    window: Window
    # The epilogue's table and then the weights, as 32-bit words.
    constants: Array = field(compare=False, repr=False)
    steps: tuple[Step, ...] = ()
    # The types of the other tensors that the steps read.
    others: tuple[str, ...] = ()
    table_rows: int = 0
    # The output channels whose weights lie in one piece.
    panel: int = 0


def stages_of(layers: Sequence[Layer], machine: Machine) -> tuple[int, list[Stage]]:
    """Also gives the number of images that go through them."""
    images = layers[0].sizes(layers[0].input)[0]
    stages = [stage for layer in layers for stage in _stages(layer, machine)]
    first = stages[0]
    if len(stages) == 1 and first.kind == "product":
        # It needs no rows, so the threads can share the pixels of all images evenly.
        pixels = images * first.input.height * first.input.width
        source = replace(first.input, height=pixels, width=1)
        target = replace(first.output, height=pixels, width=1)
        return 1, [replace(first, input=source, output=target)]
    for number, reader in enumerate(stages[1:]):
        image = reader.input
        # A gap after each pixel keeps a window's many values out of one set of the cache.
        if reader.kind != "patches" and image.channels * image.itemsize % (4 * _CACHE_LINE) == 0:
            image = replace(image, gap=_CACHE_LINE // image.itemsize)
            stages[number] = replace(stages[number], output=image)
            stages[number + 1] = replace(reader, input=image)
    return images, stages


def _stages(layer: Layer, machine: Machine) -> Iterator[Stage]:
    source = Image(*layer.sizes(layer.input)[1:], dtype_of(layer.input))
    target = Image(*layer.sizes(layer.output)[1:], dtype_of(layer.output))
    window, weights, epilogue = layer.window, layer.weights, layer.epilogue
    vectors = -(-target.channels // machine.lanes)
    panel = machine.lanes
    if layer.kind == "product":
        assert weights is not None
        patches = replace(target, channels=len(weights), dtype=source.dtype)
        if window != Window() or patches != source:
            zero = _whole_lines([np.array(layer.zero, np.float32)])
            yield Stage("patches", source, patches, window, zero)
        source, window = patches, Window()
        widest = 2 if machine.registers <= 16 else 4
        panel *= 3 if vectors % widest and not vectors % 3 else min(widest, vectors)
    columns = vectors * machine.lanes
    table = np.stack([row.view(np.int32) for row in epilogue.table])
    panels = [] if weights is None else _panels(_widened(weights, columns), panel)
    constants = _whole_lines([_widened(table, columns), *panels])
    steps, others = tuple(epilogue.steps), tuple(map(dtype_of, epilogue.others))
    yield Stage(layer.kind, source, target, window, constants, steps, others, len(table), panel)


def _widened(matrix: Array, columns: int) -> Array:
    return np.pad(matrix, [(0, 0), (0, columns - matrix.shape[1])])


def _panels(weights: Array, panel: int) -> list[Array]:
    """Each panel of columns in one piece, and in int8 each four rows' bytes side by side."""
    words = weights.reshape(-1, 4 // weights.itemsize, weights.shape[1]).swapaxes(1, 2)
    return [words[:, start : start + panel] for start in range(0, weights.shape[1], panel)]


def _whole_lines(arrays: Sequence[Array]) -> Array:
    words = np.concatenate([array.ravel().view(np.int32) for array in arrays])
    return np.pad(words, (0, -words.nbytes % _CACHE_LINE // words.itemsize))
