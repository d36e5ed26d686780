"""The names of a model's classes, and a detector's anchors: from the user, or from the model."""

import ast
import json
import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from npufit.errors import NpufitError, summary
from npufit.files import StrPath, files_among, read_text
from npufit.tensors.spec import Array

_MOST_CLASSES, _MOST_PACKED_BYTES = 1 << 20, 1 << 22


def read_names(given: StrPath | Sequence[str]) -> list[str]:
    if not isinstance(given, str | os.PathLike):
        return [*map(str, given)]
    try:
        text = read_text(path := Path(given))
        is_json = path.suffix.lower() == ".json"
        names = _listed(json.loads(text)) if is_json else text.rstrip("\n").split("\n")
    except (OSError, ValueError) as error:
        raise NpufitError(
            f"--names: cannot read {given} ({summary(error)}). Give a UTF-8 file with one name a "
            "line, or JSON with a list, `names` or `id2label`."
        ) from error
    return names


def stored_names(metadata: Mapping[str, str], file: Path | None) -> list[str]:
    """PaddleOCR's and Ultralytics's, which in a TFLite file lie in a zip archive at its end."""
    if "character" in metadata:
        return metadata["character"].rstrip("\n").split("\n")
    texts = [metadata.get("names", "")]
    if file and file.suffix.lower() == ".tflite":
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
            members = [m for m in archive.infolist() if m.file_size < _MOST_PACKED_BYTES]
            texts += [archive.read(member).decode(errors="replace") for member in members]
    for text in filter(None, texts):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return _listed(parse(text))
    return []


def _listed(content: Any) -> list[str]:
    """From a list, or from names by their numbers."""
    if isinstance(content, dict):
        content = content.get("names", content.get("id2label", content))
    if isinstance(content, dict):
        by_number = {int(number): name for number, name in content.items()}
        count = min(max(by_number, default=-1) + 1, _MOST_CLASSES)
        content = [by_number.get(number, number) for number in range(count)]
    if not isinstance(content, list):
        raise ValueError("it lists no names")
    return [*map(str, content)]


def read_anchors(given: StrPath | Sequence[float]) -> Array:
    """Numbers, or a .npy or text file of them."""
    try:
        numbers: Any = given
        if isinstance(given, str | os.PathLike):
            if os.fspath(given).lower().endswith(".npy"):
                numbers = np.load(given)
            else:
                text = read_text(Path(given)) if files_among([given]) else os.fspath(given)
                numbers = re.findall(r"[^\s,;\[\]()]+", text)
        if not np.isfinite(anchors := np.ravel(np.asarray(numbers, float))).all():
            raise ValueError("some are not finite")
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise NpufitError(
            f"--anchors: cannot read them ({summary(error)}). Give numbers such as 10,13,16,30, or "
            "a .npy or text file of them."
        ) from error
    return anchors
