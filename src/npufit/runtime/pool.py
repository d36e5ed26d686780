"""Several copies of a bundle, each with a thread and an NPU core of its own."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np

from npufit.errors import NpufitError
from npufit.runtime.loaded import LoadedModel
from npufit.runtime.stream import require_by_name
from npufit.tensors.spec import Arrays, Sample


class Pool:
    """Runs calls that do not depend on each other. The next free copy takes each."""

    def __init__(self, models: Sequence[LoadedModel]) -> None:
        self._models, self._closed = models, False
        self._free: SimpleQueue[LoadedModel] = SimpleQueue()
        for model in models:
            self._free.put(model)
        self._threads = ThreadPoolExecutor(len(models), "npufit")
        self.workers = len(models)
        self.inputs, self.outputs = models[0].inputs, models[0].outputs

    def submit(self, inputs: Arrays, *, raw: bool = False) -> Future[Sample]:
        """The arrays are copied, so a camera may fill its buffer again at once."""
        if self._closed:
            raise NpufitError("this pool is closed. Load it again.")
        require_by_name(inputs, self.inputs)
        copies = {name: np.array(buffer) for name, buffer in inputs.items()}
        return self._threads.submit(self._run, copies, raw)

    def map(self, samples: Iterable[Arrays], *, raw: bool = False) -> Iterator[Sample]:
        """The outputs in order. It reads one sample more than there are workers, and no more."""
        waiting: deque[Future[Sample]] = deque()
        for sample in samples:
            waiting.append(self.submit(sample, raw=raw))
            while waiting and (len(waiting) > self.workers or waiting[0].done()):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

    def _run(self, inputs: Arrays, raw: bool) -> Sample:
        model = self._free.get()
        try:
            return model.run(inputs, raw=raw)
        finally:
            self._free.put(model)

    def close(self) -> None:
        """Waits for the calls that were submitted."""
        self._closed = True
        self._threads.shutdown()
        for model in self._models:
            model.close()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
