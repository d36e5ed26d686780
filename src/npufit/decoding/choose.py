"""A model's tail: the user's own, that of a family which is named, or what the graph shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from npufit.analysis.random_samples import seeded_samples
from npufit.decoding.families import pairs, scores, yolo, yolo_maps
from npufit.decoding.families.family import BOXES, Family, Found, NeedsOption, Wish
from npufit.decoding.names import read_anchors, read_names, stored_names
from npufit.decoding.own_file import load_tail
from npufit.decoding.tables import Outputs
from npufit.decoding.tracing import program_of
from npufit.errors import NpufitError, choices
from npufit.files import files_among
from npufit.graph.queries import name_of, spec_of, specs_of, static_shape
from npufit.graph.shapes import pin_batch
from npufit.graph.simplifying.simplify import simplify
from npufit.graph.stepwise import compute, feed
from npufit.kinds import Task
from npufit.options import DecodeOptions
from npufit.runtime.decoder import Decoder, Tail, role_of
from npufit.runtime.predicting import require_fractions
from npufit.runtime.program import Decoding
from npufit.tensors.camera import Camera, picture_inputs
from npufit.tensors.frames import Frame
from npufit.tensors.resizing import Resize
from npufit.tensors.spec import Sample, show_shape
from npufit.verdict.meaning import Meaning

_OTHER_NAMES = {"yolo11": "yolov8", "yolov11": "yolov8", "yolov26": "yolo26", "ctc": "text"}
NAMES = (*yolo.NAMES, "yolo11", *pairs.NAMES, *scores.TASKS, "none")
# PaddleOCR puts a line of text at the left, and pads with the middle grey.
_FOR_TEXT = Resize("line", antialias=False, fill=128)


@dataclass(frozen=True)
class Choice:
    """What is known before any sample has been read."""

    options: DecodeOptions = DecodeOptions()  # noqa: RUF009 (it is frozen too)
    # A name of --decode.
    name: str | None = None
    names: Sequence[str] = ()
    # The height and width of the model's picture. Empty: it takes none, or several.
    size: Sequence[int] = ()
    # Of a detector, or of the user's file. Other tails follow from the outputs' meanings.
    decoder: Decoder | None = None
    # How the makers of such models resize a picture.
    resize: Resize | None = None
    # What to give, where the graph does not show enough.
    advice: str | None = None

    @property
    def files(self) -> list[Path]:
        given = self.options.decode, self.options.names, self.options.anchors
        return files_among(given)

    def tasks(self, outputs: Sample) -> dict[str, Task]:
        """What the name says of the outputs' meanings."""
        if self.name not in scores.TASKS:
            return {}
        fitting = [name for name, array in outputs.items() if scores.fits(self.name, array.shape)]
        if self.name == "probability":
            fitting = sorted(fitting, key=lambda name: outputs[name].size)
        return dict.fromkeys(fitting[:1], scores.TASKS[self.name])

    def completed(
        self, meanings: Mapping[str, Meaning], outputs: Sample, *, takes_pictures: bool
    ) -> tuple[dict[str, Meaning], Decoder | None]:
        """The meanings as the result has them, and the decoder."""
        meanings = dict(meanings)
        if (own := self.decoder) and not own.agrees_with_graph(outputs):
            return meanings, replace(own, tail=replace(own.tail, program=None))
        if own or self.name == "none" or not (takes_pictures or self.name):
            return meanings, own
        if self.name == "text":
            meanings |= {name: replace(meanings[name], ctc=True) for name in self.tasks(outputs)}
        if made := scores.from_meanings(meanings, outputs, self.name):
            name, found = made
            decoder = self.decoder_of(found, found.family.name)
            if meanings[name].form.startswith("lone") and 0 < decoder.threshold < 1:
                meanings[name] = replace(meanings[name], threshold=decoder.threshold)
            return meanings, decoder
        if self.name:
            raise _misfit(self.name, {name: array.shape for name, array in outputs.items()})
        return meanings, None

    def decoder_of(self, found: Found, task: str) -> Decoder:
        family, graph, given = found.family, found.graph, self.options
        shapes = {role_of(name_of(v)): spec_of(v).shape or () for v in graph.graph.outputs}
        main = shapes.get("scores") or shapes.get("classes", ())
        maps = main if task == "mask" else shapes.get("prototypes", ())
        if not all(isinstance(size, int) for size in maps):
            raise NpufitError(
                f"--decode: the maps of {family.name} need a fixed size. Export it so."
            )
        count = (main or [None])[1 if task == "mask" else -1]
        points = shapes.get("keypoints", ())
        tail = Tail(
            self._names_for(None if "classes" in shapes else count, task),
            [*map(name_of, graph.graph.inputs)],
            self.size,
            [int(size or 0) for size in maps[2:]],
            3 if points[3:] == (3,) else 2 * ("keypoints" in shapes),
            program_of(graph),
        )
        decoding = Decoding(task, family.name, family.threshold, family.overlap)
        decoder = Decoder(decoding, tail, ir.to_proto(graph).SerializeToString())
        return decoder.with_limits(given.threshold, given.overlap)

    def _names_for(self, count: object, task: str) -> list[str]:
        """A text's first token is the blank, and PaddleOCR adds a space after its last."""
        names = [*self.names]
        if names and task == "text" and count is None:
            return ["", *names, " "]
        if not names or not isinstance(count, int):
            return names
        forms = [names, ["", *names], ["", *names, " "]] if task == "text" else [names]
        # The first class may be the background, and the last "no object".
        forms += [] if task == "text" else [["background", *names], names[:-1]]
        fitting = next((form for form in forms if len(form) == count), None)
        if fitting is None and self.options.names is not None:
            raise NpufitError(
                f"--names has {len(names):,} names, and the model has {count:,} classes. Give one "
                "line for each class, in the model's order."
            )
        return fitting or []


def choose_tail(
    model: ir.Model, file: Path | None, camera: Camera | None, options: DecodeOptions
) -> Choice:
    """`file` is the user's model, and `model` its simplified graph."""
    require_fractions(options.threshold, options.overlap)
    given = options.decode
    is_file = given is not None and (files_among([given]) or str(given).lower().endswith(".onnx"))
    name = None if given is None or is_file else _name_of(str(given))
    stored = stored_names(model.metadata_props, file)
    names = stored if options.names is None else read_names(options.names)
    choice = Choice(options, name, names, _picture_size(model))
    if given is not None and is_file:
        tail = load_tail(Path(given), specs_of(_for_one_picture(model).graph.outputs))
        return replace(choice, decoder=choice.decoder_of(*_own(tail, Path(given).name)))
    if name == "text" or (name is None and "character" in model.metadata_props):
        return replace(choice, name="text" if camera else name, resize=_FOR_TEXT)
    if name in ("none", *scores.TASKS):
        return choice
    anchors = None if options.anchors is None else read_anchors(options.anchors)
    try:
        found = _detector(model, choice.size, camera, Wish(name, anchors, len(names)))
    except NeedsOption as advice:
        return replace(choice, advice=str(advice))
    if found is None and name:
        raise _misfit(name, {spec.name: spec.shape for spec in specs_of(model.graph.outputs)})
    if found is None:
        return choice
    decoder = choice.decoder_of(found, "detections")
    return replace(choice, decoder=decoder, resize=found.family.resize)


def _name_of(given: str) -> str:
    if (name := _OTHER_NAMES.get(given.lower(), given.lower())) not in NAMES:
        raise NpufitError(
            f"--decode is {given!r}, which is no ONNX file and no name. {choices(name, NAMES, 20)}"
        )
    return name


def _misfit(name: str, shapes: Mapping[str, Sequence[int | str | None] | None]) -> NpufitError:
    seen = ", ".join(f"{output!r} is {show_shape(shape)}" for output, shape in shapes.items())
    return NpufitError(
        f"--decode {name} does not fit the model's outputs: {seen}. Pin any open size with "
        "--shape, or give another name, or a graph of your own as --decode FILE.onnx."
    )


def _own(tail: ir.Model, name: str) -> tuple[Found, str]:
    shapes = {role_of(name_of(v)): spec_of(v).shape or () for v in tail.graph.outputs}
    if "boxes" in shapes:
        return Found(replace(BOXES, name=name), tail), "detections"
    task = {3: "text", 4: "mask"}.get(len(shapes["scores"]), "classes")
    task = "probability" if shapes["scores"] == (1, 1) else task
    return Found(Family(name, 0.5 * (task in ("mask", "probability")), 1.0), tail), task


def _for_one_picture(model: ir.Model) -> ir.Model:
    if all(static_shape(value) is not None for value in model.graph.inputs):
        return model
    pin_batch((model := model.clone()).graph)
    simplify(model)
    return model


def _picture_size(model: ir.Model) -> tuple[int, ...]:
    pictures = picture_inputs(specs_of(model.graph.inputs))
    if len(pictures) != 1 or pictures[0][1][0] != 1:
        return ()
    _, shape, channels = pictures[0]
    return shape[2:] if shape[1] == channels else shape[1:3]


def _detector(
    model: ir.Model, size: Sequence[int], camera: Camera | None, wish: Wish
) -> Found | None:
    if not size or not (wish.name or any(map(_may_have_rows, model.graph.outputs))):
        return None
    model = _for_one_picture(model)
    outputs = Outputs(model, size, partial(_run, model, camera))
    found = (family.recognise(outputs, wish) for family in (pairs, yolo, yolo_maps))
    try:
        return next(filter(None, found), None)
    except (NpufitError, RecursionError):  # what cannot run shows no family
        if wish.name or wish.anchors is not None:
            raise
        return None


def _may_have_rows(value: ir.Value) -> bool:
    return value.shape is None or len(value.shape) > 2


def _run(model: ir.Model, camera: Camera | None) -> Sample:
    """On a picture of nothing. What its values show is the same for any."""
    graph = model.graph
    sample = seeded_samples(graph, 1)[0]
    if camera:
        blurs = Frame(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8))
        values = replace(camera, resize=Resize()).values_of(blurs)
        sample[camera.input] = values.astype(sample[camera.input].dtype)
    made = compute(model, graph.outputs, feed(graph, sample))
    return {name_of(value): np.nan_to_num(array) for value, array in made.items()}
