"""Whether a model can be built in windows, and with which of its sizes open."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from npufit.applications.windows.application import Windowed
from npufit.applications.windows.lengths import Lengths
from npufit.applications.windows.sizes import has_work_behind_open_size
from npufit.arguments import Model, Shapes
from npufit.errors import NpufitError
from npufit.files import StrPath
from npufit.graph.declined import Declined
from npufit.graph.queries import specs_of
from npufit.importing.source import Source, open_source
from npufit.job.target import choose_target
from npufit.options import Options
from npufit.profiles.schema import Profile
from npufit.transforms.placement.constraints import NPU

# These work on one static call, or on a stream of them.
_NOT_IN_WINDOWS = ("raw_outputs", "input_format", "tune", "labels", "state")


@dataclass
class OpenLengths:
    model: Model
    target: StrPath
    options: Options
    sets: Sequence[Shapes]
    scratch: Path
    # For the user, if a model of this kind is not built in windows.
    notices: list[str] = field(default_factory=list)

    def in_windows(self, pinned: Source | None, *, optional: bool) -> Windowed | None:
        """`pinned` has one set of shapes. `optional`: there is another way to build the model."""
        options, given = self.options, self.options.keywords()
        if pinned and not _may_gain(pinned):
            return None
        chosen = choose_target(self.target, options.target)
        if chosen.default_device != NPU or not chosen.profile.static_shapes:
            return None
        for source in filter(_may_gain, self._sources(chosen.profile, pinned)):
            if name := next((key for key in _NOT_IN_WINDOWS if given[key]), None):
                self._note(f"--{name.replace('_', '-')} does not work with them")
                return None
            try:
                lengths = Lengths(source, options.reference, chosen.settings.precision, self.sets)
                target = self.target, chosen
                return Windowed(source, lengths, target, options, self.scratch, optional=optional)
            except (Declined, NpufitError) as error:
                if isinstance(error, NpufitError) and not optional:
                    raise
                self._note(str(error).rstrip("."))
        return None

    def _note(self, reason: str) -> None:
        what = "the layers behind a size that depends on the data do not run in windows"
        self.notices = self.notices or [f"{what}: {reason}"]

    def _sources(self, profile: Profile, pinned: Source | None) -> Iterator[Source]:
        """First with each size open that is not the same in every --shape."""
        first = self.sets[0]
        inputs = specs_of(pinned.as_given.graph.inputs) if pinned else ()
        if not pinned or pinned.unpinned_batch or pinned.sized_by_samples:
            shapes = {
                n: shape for n, shape in first.items() if all(s[n] == shape for s in self.sets)
            }
            own, options = None, self.options.updated(shapes=shapes, state=None, input_format=None)
            with suppress(NpufitError):  # an importer may need every shape
                own = open_source(self.model, profile, options, any_length=True)
            if own and specs_of(own.as_given.graph.inputs) != inputs:
                yield own
        if pinned:
            yield pinned


def _may_gain(source: Source) -> bool:
    return has_work_behind_open_size(source.simplified.graph)
