"""Prints the text in pictures of one line each, or writes them for `npufit build --inputs`."""

import argparse
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

import npufit

HEIGHT, WIDTHS = 48, (160, 320, 640)


def prepared(path: Path) -> np.ndarray:
    """In the narrowest width that holds it. A longer line is squeezed."""
    picture = Image.open(path).convert("RGB")
    width = min(max(round(picture.width * HEIGHT / picture.height), 1), WIDTHS[-1])
    bgr = np.asarray(picture.resize((width, HEIGHT)), np.float32)[..., ::-1] / 127.5 - 1
    missing = min(length for length in WIDTHS if length >= width) - width
    return np.pad(bgr.transpose(2, 0, 1), [(0, 0), (0, 0), (0, missing)])[None]


def text_of(scores: np.ndarray, keys: list[str]) -> str:
    """Repeats count once, and class 0 is the blank between them."""
    characters = ["", *keys, " "]
    return "".join(characters[number] for number, _ in groupby(scores[0].argmax(-1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="+", type=Path)
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("--samples", type=Path, help="the folder to write")
    job.add_argument("--bundle")
    parser.add_argument("--keys", type=Path, default="ppocr_keys_v1.txt")
    given = parser.parse_args()
    if given.samples:
        given.samples.mkdir(exist_ok=True)
        for path in given.pictures:
            np.savez(given.samples / f"{path.stem}.npz", x=prepared(path))
        return
    keys = given.keys.read_text(encoding="utf-8").splitlines()
    with npufit.load(given.bundle) as model:
        for path in given.pictures:
            (scores,) = model.run({"x": prepared(path)}).values()
            print(f"{path}: {text_of(scores, keys)}")


if __name__ == "__main__":
    main()
