"""What a PC and a board send each other: JSON with arrays in it, as one zip file."""

from __future__ import annotations

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

# A key that no mapping of tensors has, as no tensor's name is empty.
_ARRAY, _CONTENT = "", "content.json"


def write_message(path: Path, content: Any) -> None:
    with zipfile.ZipFile(path, "w") as archive:

        def stored(array: Any) -> dict[str, str]:
            name = f"{len(archive.filelist)}.npy"
            with archive.open(name, "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
            return {_ARRAY: name}

        archive.writestr(_CONTENT, json.dumps(content, default=stored))


def read_message(path: Path) -> Any:
    """Nothing is unpickled or unpacked, so a board cannot run code or write files on the PC."""
    with zipfile.ZipFile(path) as archive:

        def restored(mapping: dict[str, Any]) -> Any:
            if _ARRAY not in mapping:
                return mapping
            return np.load(io.BytesIO(archive.read(mapping[_ARRAY])), allow_pickle=False)

        return json.loads(archive.read(_CONTENT), object_hook=restored)
