"""A verified build that is asked for again, with nothing changed and its bundle still in place."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from npufit.backends import cache
from npufit.backends.protocol import get_backend
from npufit.errors import NpufitError
from npufit.files import files_among, sha256, whole_file
from npufit.results import BuildResult
from npufit.runtime.manifest import Manifest, read_manifest
from npufit.tensors.samples import sample_files

_NOTICE = "nothing has changed since this bundle was built and verified, so it stays as it is"
_LIBRARIES = ("numpy", "onnx", "onnxruntime")


class Record:
    """Only arguments that are plain data have one: arrays and functions can change unseen."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments, self._file = arguments, None
        # A profile file can inherit others, and these options depend on more than is kept here.
        others = arguments["labels"] or arguments["tune"] or arguments["engine"]
        with suppress(TypeError, ValueError):
            if not others and not os.fspath(arguments["target"]).lower().endswith(".toml"):
                text = json.dumps(arguments, default=os.fspath)
                key = cache.key_of([], [], text, Path.cwd(), [*map(metadata.version, _LIBRARIES)])
                self._file = cache.folder_for("builds") / f"{key}.json"

    def read(self) -> BuildResult | None:
        with suppress(OSError, ValueError, KeyError, NpufitError):
            if self._file and self._file.exists():
                content = json.loads(self._file.read_bytes())
                model = [*map(Path, content["files"])]
                if content["state"] == self._state(model, content["backend"]):
                    result = TypeAdapter(BuildResult).validate_python(content["result"])
                    return replace(result, notices=(*result.notices, _NOTICE))
        return None

    def write(self, result: BuildResult, files: Sequence[Path], backend: str) -> None:
        """An engine on this machine has no slow compile to spare."""
        if self._file is None or get_backend(backend).recipe is None:
            return
        with suppress(OSError, ValueError, NpufitError), whole_file(self._file) as file:
            content = {"files": [*map(str, files)], "backend": backend}
            made = TypeAdapter(BuildResult).dump_python(result, mode="json")
            state = self._state(files, backend, read_manifest(Path(self._arguments["output"])))
            file.write_text(
                json.dumps(content | {"state": state, "result": made}), encoding="utf-8"
            )

    def _state(
        self, model: Sequence[Path], backend: str, fresh: Manifest | None = None
    ) -> list[object]:
        """A manifest that was just written has the hashes of the large files."""
        given = self._arguments
        samples = [*sample_files(given["inputs"]), *sample_files(given["expected"])]
        samples += files_among(given[key] for key in ("decode", "names", "anchors"))
        roots = [*samples, bundle := Path(given["output"])]
        files = [path for root in roots for path in (sorted(root.rglob("*")) or [root])]
        files = [file for file in files if not file.is_dir()]
        toolkit = get_backend(backend).installed_version(given["toolkit"])
        known = {bundle / name: file for name, file in fresh.files.items()} if fresh else {}
        hashes = {str(file): known.get(file) or sha256(file) for file in files}
        return [toolkit, fresh.source["sha256"] if fresh else sha256(*model), hashes]
