"""A model's inner tensors and how far they reach, in one pass over any number of samples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir

from npufit.errors import NpufitError
from npufit.graph.session import running
from npufit.tensors.spec import Sample
from npufit.transforms.quantization.ranges import Ends


@contextmanager
def sample_runs(model: ir.Model, names: Sequence[str]) -> Iterator[Callable[[Sample], Sample]]:
    with running(model, names) as runner:

        def run(sample: Sample) -> Sample:
            try:
                return runner.run(sample)
            except NpufitError as error:
                raise NpufitError(
                    f"the model does not run on one of the samples ({error}). Remove it."
                ) from error

        yield run


def tensor_values(
    model: ir.Model, names: Sequence[str], samples: Iterable[Sample]
) -> Iterator[Sample]:
    with sample_runs(model, names) as run:
        yield from map(run, samples)


def ends_of(model: ir.Model, names: Sequence[str], samples: Iterable[Sample]) -> dict[str, Ends]:
    found = {name: Ends() for name in names}
    for tensors in tensor_values(model, names, samples):
        for name, values in tensors.items():
            found[name].add(values)
    return found
