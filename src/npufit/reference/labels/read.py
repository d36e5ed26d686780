"""From the path that `--labels` gives to its format and its metric."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from npufit.errors import NpufitError
from npufit.files import StrPath, is_visible
from npufit.kinds import Task
from npufit.reference.labels.box_files import read_coco, read_yolo
from npufit.reference.labels.boxes import MeanAveragePrecision
from npufit.reference.labels.classes import Top1
from npufit.reference.labels.examples import Example, list_examples
from npufit.reference.labels.labelled import Labels
from npufit.reference.labels.masks import MASKS, MeanOverlap
from npufit.reference.labels.matching import Label, Matched, match
from npufit.reference.labels.metric import Metric
from npufit.reference.labels.paths import CLASS_LIST, files_in
from npufit.reference.labels.table import read_table
from npufit.reference.labels.text import CharacterErrors
from npufit.tensors.camera import Camera
from npufit.tensors.folders import ARRAYS, PICTURES
from npufit.tensors.samples import Inputs, sample_files
from npufit.tensors.spec import TensorSpec
from npufit.verdict.meaning import Meaning
from npufit.verdict.reading import Reader

_TABLES = (".csv", ".tsv", ".txt")
_FORMATS = (
    "Give a folder for each class, a CSV, a folder of YOLO text files, COCO JSON, or a folder of "
    "masks as PNG."
)


def read_labels(
    path: StrPath,
    inputs: Inputs | None,
    specs: Sequence[TensorSpec],
    camera: Camera | None,
    meanings: Mapping[str, Meaning],
    alphabet: Sequence[str] = (),
    boxes: Reader | None = None,
) -> Labels:
    """The labels at `path`, matched with the samples of `inputs`. Class folders hold their own."""
    reader = _Reader(Path(path), inputs, specs, camera, meanings, alphabet, boxes)
    try:
        matched, metric = reader.read()
    except OSError as error:
        raise NpufitError(
            f"cannot read {error.filename or path}: {error.strerror}. Give --labels a path that "
            "you can read."
        ) from error
    return Labels(matched, metric, specs, camera, reader.notices)


@dataclass(frozen=True)
class _Reader:
    path: Path
    inputs: Inputs | None
    specs: Sequence[TensorSpec]
    camera: Camera | None
    meanings: Mapping[str, Meaning]
    alphabet: Sequence[str]
    boxes: Reader | None
    notices: list[str] = field(default_factory=list)

    def read(self) -> tuple[Matched, Metric]:
        path = self.path
        if not path.exists():
            raise NpufitError(f"--labels: {path} does not exist. {_FORMATS}")
        if path.is_dir():
            return self._folder()
        if path.suffix.lower() == ".json":
            output = self._output("boxes", "detections")
            return self._boxes(output, *read_coco(path))
        if path.suffix.lower() in _TABLES:
            return self._table()
        if path.suffix.lower() in (".ods", ".xls", ".xlsx"):
            raise NpufitError(f'--labels: {path} is a workbook. Save it as "CSV UTF-8".')
        raise NpufitError(f"--labels: {path} is not a kind of labels that npufit reads. {_FORMATS}")

    def _folder(self) -> tuple[Matched, Metric]:
        """The model's task decides, as one folder can hold pictures and text files."""
        path, tasks = self.path, {meaning.task for meaning in self.meanings.values()}
        texts = [file for file in files_in(path, [".txt"]) if file.name != CLASS_LIST]
        own = [file for file in files_in(path, (*ARRAYS, *PICTURES)) if file.parent != path]
        masks = files_in(path, MASKS)
        forms: dict[Task, list[Path]] = {"classes": own, "detections": texts, "mask": masks}
        present = [task for task, files in forms.items() if files]
        if not present:
            raise NpufitError(f"--labels: {path} holds no labels. {_FORMATS}")
        task = next((kind for kind in present if kind in tasks), None)
        if task is None and "detections" in tasks:
            raise NpufitError(
                f"--labels: {path} holds no text files, and the model finds boxes. Give the folder "
                "of YOLO text files, or COCO JSON."
            )
        if task is None and "classes" in tasks and not texts:
            raise NpufitError(
                f"--labels: {path} has no folder for each class. Sort its files into such folders, "
                "or give a CSV."
            )
        if (task := task or present[0]) == "classes":
            return self._class_folders(self._output("class folders", task), own)
        if task == "detections":
            return self._boxes(self._output("boxes", task), read_yolo(texts), ())
        output = self._output("masks", task)
        matched = self._match([Label(str(mask), mask) for mask in masks], self._examples())
        if any(e.file and e.file.samefile(mask[0]) for e, mask in matched.items()):
            raise NpufitError(
                f"the masks in {path} would be their own samples. Give --inputs the pictures that "
                "they label, in another folder."
            )
        return matched, MeanOverlap(output, self.meanings, self.notices, _truths(matched))

    def _output(self, held: str, *tasks: Task) -> str:
        fitting = [name for name, meaning in self.meanings.items() if meaning.task in tasks]
        if not fitting:
            seen = ", ".join(f"{name!r} as {m.task}" for name, m in self.meanings.items())
            raise NpufitError(
                f"--labels holds {held}, and npufit reads the model's outputs otherwise: {seen}. "
                f"Give --task OUTPUT={tasks[0]}, or labels for the model's own task."
            )
        if "detections" in tasks:  # several outputs make one answer
            return max(fitting, key=lambda name: self.meanings[name].form.startswith("box"))
        if fitting[1:]:
            self.notices.append(
                f"the labels were held against {fitting[0]!r}; for a later output, give --task "
                f"{fitting[0]}=values"
            )
        return fitting[0]

    def _examples(self) -> list[Example]:
        if self.inputs is None:
            raise NpufitError(f"{self.path} holds labels and no samples. Give those with --inputs.")
        if not (examples := list_examples(self.inputs, self.specs, self.camera)):
            raise NpufitError("--inputs holds no sample. Give those that the labels are for.")
        return examples

    def _match(self, labels: Sequence[Label], examples: Sequence[Example]) -> Matched:
        return match(self.path, labels, examples, self.notices)

    def _boxes(
        self, output: str, labels: Sequence[Label], categories: Sequence[int]
    ) -> tuple[Matched, Metric]:
        matched = self._match(labels, self._examples())
        return matched, MeanAveragePrecision(
            output, self.meanings, self.notices, _truths(matched), categories, self.boxes
        )

    def _table(self) -> tuple[Matched, Metric]:
        output, examples = self._output("classes or text", "classes", "sequence"), self._examples()
        labels = read_table(self.path, examples)
        matched, common = self._match(labels, examples), (output, self.meanings, self.notices)
        if self.meanings[output].task == "sequence":
            return matched, CharacterErrors(*common, [*_truths(matched)], self.alphabet)
        return matched, Top1(*common, [label.truth for label in labels], self.path.parent)

    def _class_folders(self, output: str, files: Sequence[Path]) -> tuple[Matched, Metric]:
        path = self.path
        # An empty folder is a class too, and moves the numbers of those after it.
        names = [f.name for f in path.iterdir() if f.is_dir() and is_visible(f.relative_to(path))]
        metric = Top1(output, self.meanings, self.notices, names, path)
        arrays, pictures = ([f for f in files if f.suffix.lower() in s] for s in (ARRAYS, PICTURES))
        files = max(arrays, pictures, key=len)
        classes = {file: file.relative_to(path).parts[0] for file in files}
        given = {file.resolve() for file in sample_files(self.inputs)}
        if self.inputs is not None and self.camera is None and files is pictures:
            # The user has made arrays of these pictures.
            labels = [Label(str(file), name) for file, name in classes.items()]
            return self._match(labels, self._examples()), metric
        # Other files may share a name with these by chance, as 001.jpg does.
        files = [file for file in files if file.resolve() in given] or files
        matched = {
            example: [classes[file]]
            for file in files
            for example in list_examples(file, self.specs, self.camera)
        }
        self.notices.append(f"{len(matched):,} samples were taken from the class folders in {path}")
        return matched, metric


def _truths(matched: Matched) -> Iterator[Any]:
    return (truth for truths in matched.values() for truth in truths)
