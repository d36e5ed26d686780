"""An object of npufit's that lives in a worker process."""

import json
import sys
from pathlib import Path
from typing import Any

from npufit.backends.worker import Worker


class Remote:
    """Arguments and answers are JSON. It raises WorkerError and WorkerDied."""

    def __init__(
        self, module: str, kind: str, seconds: float | None = None, **arguments: object
    ) -> None:
        self._job = Worker(Path(sys.executable), Path(__file__).with_name("own_job.py"), seconds)
        self.close = self._job.close
        try:
            self._job.call("create", module=module, kind=kind, arguments=arguments, paths=sys.path)
        except BaseException:
            self.close()
            raise

    def ask(self, method: str, **arguments: object) -> Any:
        self._job.call("ask", method=method, arguments=arguments)
        return json.loads((self._job.folder / "answer.json").read_bytes())
