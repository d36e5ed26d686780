"""An object of npufit's that lives in a worker process."""

import json
import sys
from pathlib import Path
from typing import Any

from npufit.backends.worker import Worker


class Remote:
    """Arguments and answers are JSON. It raises WorkerError and WorkerDied."""

    def __init__(
        self, module: str, kind: str, timeout: float | None = None, **arguments: object
    ) -> None:
        self._worker = Worker(Path(sys.executable), Path(__file__).with_name("own_job.py"), timeout)
        self.close = self._worker.close
        try:
            self._worker.call(
                "create", module=module, kind=kind, arguments=arguments, paths=sys.path
            )
        except BaseException:
            self.close()
            raise

    def ask(self, method: str, **arguments: object) -> Any:
        self._worker.call("ask", method=method, arguments=arguments)
        return json.loads((self._worker.folder / "answer.json").read_bytes())
