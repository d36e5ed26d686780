"""Generated samples. Each function draws one input, and its ground truth."""

import functools

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SHAPES = 4
LETTERS = "ABCDEFGHKMNPRSTX"
JOINTS = 5


@functools.cache
def font(size):
    # Pillow carries this font, so the samples do not depend on the machine's.
    return ImageFont.load_default(int(size))


def colour(rng, low, high):
    return tuple(int(value) for value in rng.integers(low, high, 3))


def pixels(image, rng, noise=8):
    """Returns the image with a sensor's noise, channels first, from 0 to 1."""
    values = np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1)
    return (values + rng.normal(0, noise, values.shape)).clip(0, 255).round() / 255


def _canvas(rng, size):
    corners = Image.fromarray(rng.integers(0, 110, (3, 3, 3), np.uint8))
    image = corners.resize((size, size), Image.Resampling.BILINEAR)
    return image, ImageDraw.Draw(image)


def _shape(pen, label, box, fill):
    left, top, right, bottom = box[0], box[1], box[2] - 1, box[3] - 1
    if label < 2:
        pen.ellipse((left, top, right, bottom), fill)
    elif label == 2:
        pen.rectangle((left, top, right, bottom), fill)
    else:
        pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], fill)


def _objects(rng, size):
    """Red discs, blue discs, rectangles and triangles: both colour and form tell the class."""
    image, pen = _canvas(rng, size)
    mask = Image.new("L", image.size)
    found = []
    for _ in range(5):
        sides = rng.integers(11, 21, 2)
        corner = rng.integers(0, size - sides + 1)
        box = [*map(int, corner), *map(int, corner + sides)]
        if any(a < box[2] and box[0] < c and b < box[3] and box[1] < d for a, b, c, d, _ in found):
            continue
        label = int(rng.integers(SHAPES))
        low, high = [((180, 40, 40), (256, 120, 120)), ((40, 40, 180), (120, 120, 256))][label % 2]
        _shape(pen, label, box, colour(rng, low, high) if label < 2 else colour(rng, 130, 256))
        _shape(ImageDraw.Draw(mask), label, box, label + 1)
        found.append([*box, label])
    return pixels(image, rng), np.array(found, np.float32), np.asarray(mask).astype(np.int64)


def boxes(rng):
    image, found, _ = _objects(rng, 48)
    return image, found


def segments(rng):
    image, _, mask = _objects(rng, 32)
    return image, mask


def letter(rng):
    image, pen = _canvas(rng, 32)
    label = int(rng.integers(len(LETTERS)))
    centre = tuple(16 + rng.uniform(-4, 4, 2))
    pen.text(centre, LETTERS[label], colour(rng, 130, 256), font(rng.integers(20, 29)), "mm")
    image = image.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR)
    return (pixels(image, rng) - 0.45) / 0.225, label


def digits(rng):
    image = Image.new("L", (64, 16), int(rng.integers(150, 256)))
    number = rng.integers(0, 10, rng.integers(3, 7))
    start = (rng.uniform(1, 8), rng.uniform(7, 9))
    text, ink = "".join(map(str, number)), int(rng.integers(90))
    ImageDraw.Draw(image).text(start, text, ink, font(rng.integers(13, 17)), "lm")
    return pixels(image, rng) * 2 - 1, number + 1


def figure(rng):
    """A stick figure; its keypoints are the head, the hands and the feet."""
    image, pen = _canvas(rng, 40)
    centre, lean = 20 + rng.uniform(-4, 4, 2), rng.uniform(-0.4, 0.4)

    def step(start, angle, length):
        return start + length * np.array([np.sin(angle + lean), -np.cos(angle + lean)])

    neck, hip = step(centre, 0, 5), step(centre, np.pi, 4)
    head = step(neck, 0, 5)
    hands = [step(neck, side * rng.uniform(1, 2.3), rng.uniform(9, 13)) for side in (-1, 1)]
    feet = [step(hip, side * rng.uniform(2.2, 2.9), rng.uniform(8, 11)) for side in (-1, 1)]
    shirt, trousers = colour(rng, 130, 256), colour(rng, 130, 256)
    for start, ends, fill in [(neck, [hip, *hands], shirt), (hip, feet, trousers)]:
        for end in ends:
            pen.line([*start, *end], fill, 2)
    pen.ellipse([*(head - 3), *(head + 3)], colour(rng, (200, 140, 100), (256, 200, 160)))
    return pixels(image, rng), np.array([head, *hands, *feet], np.float32)


def tone(rng):
    """A note with overtones and a swell, under white noise."""
    time = np.arange(256)
    pitch = rng.uniform(0.03, 0.12)
    waves = [rng.uniform(0.3, 1) / k * np.sin(k * pitch * time + rng.uniform(0, 7)) for k in (1, 2)]
    clean = sum(waves) * (0.5 + 0.2 * np.sin(time * rng.uniform(0.01, 0.03) + rng.uniform(0, 7)))
    noise = rng.normal(0, 0.12, time.shape)
    return (clean + noise)[None], (clean[None], noise[None])


def sensors(rng):
    """Friedman's function and three others, in units that differ as physical quantities do."""
    x = rng.random(10)
    friedman = 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]
    others = [40 + 30 * x[5] * x[6], 4 * np.hypot(x[7], x[0]), 6 * np.sin(3 * x[8]) * x[9] - 3]
    return x * 2 - 1, np.array([friedman, *others], np.float32)
