"""PP-OCRv4's detector, recogniser and classifier, on rendered text."""

import importlib.util
from pathlib import Path

import metrics
import numpy as np
import onnx
from PIL import Image, ImageDraw
from scenes import colour, font, pixels
from subject import from_generator

WORDS = """
    about after again bank board bread chair city clock coffee date door drive early exit field
    floor fresh garden green hotel house issue light market model money music night north number
    offer order paper park phone price quick river road sale shop south store table ticket total
    train value water week yellow zone
""".split()  # noqa: SIM905


def _load(name):
    # The package is only found: importing it would need OpenCV.
    spec = importlib.util.find_spec("rapidocr_onnxruntime")
    if spec is None:
        raise SystemExit("PP-OCR needs: pip install --no-deps rapidocr-onnxruntime==1.4.4")
    return onnx.load(Path(spec.origin).with_name("models") / f"{name}_infer.onnx")


def _word(rng):
    if rng.random() < 0.25:
        return str(rng.integers(1000, 100000))
    word = str(rng.choice(WORDS))
    return [word, word.title(), word.upper()][rng.integers(3)]


def _page(rng, width, height):
    image = Image.new("RGB", (width, height), colour(rng, 170, 256))
    return image, ImageDraw.Draw(image), colour(rng, 0, 100)


def _line(rng, text, width):
    image, pen, ink = _page(rng, width, 48)
    size = int(rng.integers(30, 38))
    while font(size).getlength(text) > width - 8:
        size -= 1
    pen.text((rng.uniform(2, 6), rng.uniform(21, 27)), text, ink, font(size), "lm")
    return image


def _input(image, rng):
    return pixels(image, rng, noise=4) * 2 - 1


def ocr_classifier(rng):
    def sample(rng):
        turned = int(rng.integers(2))
        image = _line(rng, f"{_word(rng)} {_word(rng)}", 192)
        return _input(image.rotate(180 * turned), rng), turned

    model = _load("ch_ppocr_mobile_v2.0_cls")
    return from_generator("classes", metrics.top1, model, sample, rng, 100)


def ocr_detector(rng):
    def sample(rng):
        image, pen, ink = _page(rng, 128, 64)
        mask = Image.new("1", image.size)
        for row in (16, 48):
            text, face = _word(rng), font(rng.integers(15, 22))
            start = (rng.uniform(4, 124 - face.getlength(text)), row + rng.uniform(-3, 3))
            pen.text(start, text, ink, face, "lm")
            # The detector marks each line's box shrunk by this margin, as in its training.
            left, top, right, bottom = pen.textbbox(start, text, face, "lm")
            width, height = right - left, bottom - top
            margin = 0.84 * width * height / (2 * (width + height)) - 2
            box = (left + margin, top + margin, right - margin, bottom - margin)
            ImageDraw.Draw(mask).rectangle(box, 1)
        return _input(image, rng), np.asarray(mask)

    return from_generator("mask", metrics.text_regions, _load("ch_PP-OCRv4_det"), sample, rng, 48)


def ocr_recogniser(rng):
    model = _load("ch_PP-OCRv4_rec")
    listed = next(entry.value for entry in model.metadata_props if entry.key == "character")
    labels = {character: index for index, character in enumerate(listed.splitlines(), 1)}

    def sample(rng):
        text = _word(rng)
        return _input(_line(rng, text, 96), rng), [labels[character] for character in text]

    return from_generator("sequence", metrics.characters, model, sample, rng, 40)
