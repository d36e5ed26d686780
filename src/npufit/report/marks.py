"""A result, drawn on its picture or put in words."""

from __future__ import annotations

import colorsys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from npufit.results import PredictResult
from npufit.runtime.predicting import Prediction
from npufit.tensors.spec import Array

if TYPE_CHECKING:
    from PIL.Image import Image

_SURE_POINT, _OPACITY = 0.5, 0.45
# Steps by the golden ratio keep the hues of near classes far apart.
_HUE_STEP = 0.618034


def label(found: Prediction) -> str:
    name = f"class {found['class']}" if found["name"] is None else found["name"]
    return f"{name}: {found['score']:.2f}"


def prediction_lines(result: PredictResult) -> Iterator[str]:
    for own in result.results:
        yield own["file"]
        yield from (f"  {line}" for line in (["not done"] if "error" in own else _in_words(own)))
    yield from (f"note: {notice}" for notice in result.notices)
    done = len(result.results) - len(result.errors)
    where = f", and drew them in {result.drawn}" if result.drawn and done else ""
    yield f"Did {done:,} of {len(result.results):,} pictures{where}."


def _in_words(result: Prediction) -> Iterator[str]:
    """A line for each thing in the result, whose masks are in their form for JSON."""
    for found in result.get("detections", ()):
        yield f"{label(found)} at {' '.join(f'{number:.0f}' for number in found['box'])}"
    if "mask" in result:
        mask = result["mask"]
        counts = np.bincount(mask["values"], mask["lengths"]) / (mask["width"] * mask["height"])
        yield from (f"class {n}: {counts[n]:.1%} of the pixels" for n in np.flatnonzero(counts))
    yield from _captions(result)
    if result.get("detections") == []:
        yield "nothing found"


def _captions(result: Prediction) -> list[str]:
    if "probability" in result:
        return [f"{'yes' if result['classes'] else 'no'} {result['probability']:.2f}"]
    if "classes" in result:
        return [*map(label, result["classes"])] or ["no class"]
    return [result["text"]] if "text" in result else []


def drawn(pixels: Array, result: Prediction) -> Image:
    """`pixels` are [height, width, 1 or 3]. Captions get a strip below the picture."""
    from PIL import Image, ImageDraw, ImageFont

    height, width = pixels.shape[:2]
    unit, captions = max(round(max(height, width) / 400), 1), _captions(result)
    font, line = ImageFont.load_default(6 * unit + 6), 8 * unit + 8
    widest = max([width, *(int(font.getlength(" ".join(c.split()))) + 4 for c in captions)])
    picture = Image.new("RGB", (widest, height + line * len(captions)), "white")
    picture.paste(Image.fromarray(_tinted(pixels, result)))
    draw = ImageDraw.Draw(picture)
    for number, caption in enumerate(captions):
        draw.text((2, height + line * number), " ".join(caption.split()), "black", font)
    for found in reversed(result.get("detections", ())):
        _draw_detection(draw, found, font, unit, line)
    return picture


def _draw_detection(draw: Any, found: Prediction, font: Any, unit: int, line: int) -> None:
    colour, (left, top, _, _) = _colour(found["class"]), found["box"]
    draw.rectangle(found["box"], outline=colour, width=unit)
    for x, y, *sure in found.get("keypoints", ()):
        if min(sure, default=1) >= _SURE_POINT:
            draw.ellipse((x - 1.5 * unit, y - 1.5 * unit, x + 1.5 * unit, y + 1.5 * unit), colour)
    words = " ".join(label(found).split())
    length = font.getlength(words) + 4
    left, top = max(min(left, draw.im.size[0] - length), 0), max(top - line, 0)
    draw.rectangle((left, top, left + length, top + line), colour)
    draw.text((left + 2, top), words, "black", font)


def _tinted(pixels: Array, result: Prediction) -> Array:
    if pixels.dtype != np.uint8:  # such as a depth
        pixels = (pixels - pixels.min()) * (255 / (np.ptp(pixels) or 1))
    rgb = np.array(np.broadcast_to(pixels, (*pixels.shape[:2], 3)), np.uint8)
    areas = [(d["mask"] > 0, d["class"]) for d in result.get("detections", ()) if "mask" in d]
    if "mask" in result:
        areas = [(result["mask"] == n, int(n)) for n in np.unique(result["mask"]) if n]
    for area, number in areas:
        rgb[area] = rgb[area] * (1 - _OPACITY) + np.array(_colour(number)) * _OPACITY
    return rgb


def _colour(number: int) -> tuple[int, ...]:
    shares = colorsys.hsv_to_rgb((0.3 + number * _HUE_STEP) % 1, 0.7, 1)
    return tuple(round(255 * share) for share in shares)
