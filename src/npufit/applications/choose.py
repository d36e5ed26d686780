"""Which kind of application the options and the model ask for."""

from collections.abc import Sequence
from pathlib import Path

from npufit.applications.application import Application
from npufit.applications.decoders.application import DecoderApplication
from npufit.applications.shapes import ShapesApplication
from npufit.applications.state import StateApplication
from npufit.applications.windows.open_lengths import OpenLengths
from npufit.arguments import Model, Shapes
from npufit.errors import NpufitError
from npufit.files import StrPath
from npufit.graph.shapes import OpenSizes
from npufit.importing.sizes import SeveralSizes
from npufit.job.job import Job
from npufit.options import Options

# These options work on one static call.
_FOR_ONE_CALL = ("raw_outputs", "input_format", "tune", "labels", "expected")


def choose_application(
    model: Model, target: StrPath, options: Options, sets: Sequence[Shapes], scratch: Path
) -> Application:
    """`sets` are the user's shapes. `scratch` is for derived models, and lasts for the build."""
    state = options.model.state
    if options.model.max_length is not None:
        require_no_option_for_one_call(options, "--max-length")
        if sets[1:]:
            raise NpufitError("--max-length takes one shape for each input. Give one --shape each.")
        return DecoderApplication(model, target, options, sets[0], scratch)
    if state:
        require_no_option_for_one_call(options, "--state")
    lengths, job = OpenLengths(model, target, options, sets, scratch), None
    try:
        if not sets[1:]:
            job = Job(model, target, options.updated(shapes=sets[0]), bundles=True)
    except SeveralSizes as found:
        sets = [{**sets[0], **shapes} for shapes in found.sets]
    except OpenSizes as error:
        if windowed := lengths.in_windows(None, optional=False):
            return windowed
        notes = "".join(f". Note: {notice}." for notice in lengths.notices)
        raise NpufitError(str(error).rstrip(".") + notes if notes else str(error)) from None
    # Windows come first, as one bundle then takes any length.
    if windowed := lengths.in_windows(job.source if job else None, optional=True):
        return windowed
    if not job:
        require_no_option_for_one_call(options, "several shapes")
    application = Application([job]) if job else ShapesApplication(model, target, options, sets)
    application.jobs[0].notices += lengths.notices
    return StateApplication(application, state) if state else application


def require_no_option_for_one_call(options: Options, kind: str) -> None:
    for name in _FOR_ONE_CALL:
        if options.keywords()[name] not in (None, False):
            option = "--" + name.replace("_", "-")
            raise NpufitError(f"{option} does not work with {kind}. Leave out one of the two.")
