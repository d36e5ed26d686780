"""A worker for npufit's own code, where that loads an engine that may crash or hang."""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


class ObjectJob:
    def create(self, module: str, kind: str, arguments: dict[str, Any], paths: list[str]) -> None:
        sys.path[:0] = paths
        self._object = getattr(import_module(module), kind)(**arguments)

    def ask(self, method: str, arguments: dict[str, Any]) -> None:
        Path("answer.json").write_text(json.dumps(getattr(self._object, method)(**arguments)))


JOB = ObjectJob
