"""Boxes from YOLO's text files and COCO's JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, FiniteFloat, PositiveFloat, ValidationError

from npufit.errors import NpufitError
from npufit.reference.labels.matching import Label
from npufit.reference.labels.paths import text_of

# Exporters round, and some let a box stand out of its picture a little.
_MOST_SHARE = 1.5


class Box(NamedTuple):
    """In shares of the picture's sides."""

    category: int
    left: float
    top: float
    width: float
    height: float
    crowd: bool = False


def read_yolo(files: Sequence[Path]) -> list[Label]:
    labels = []
    for file in files:
        lines = enumerate(text_of(file).splitlines(), start=1)
        boxes = [_yolo_box(line, f"line {n} of {file}") for n, line in lines if line.strip()]
        labels.append(Label(str(file), boxes))
    return labels


def _yolo_box(line: str, where: str) -> Box:
    try:
        category, x, y, width, height = map(float, line.split())
        if category < 0 or not category.is_integer():
            raise ValueError(category)
    except ValueError:
        raise NpufitError(
            f"{where} is {line[:60]!r}, which is not a YOLO box. Write five numbers: the class, "
            "the centre's x and y, the width and the height."
        ) from None
    if not all(0 <= share <= _MOST_SHARE for share in (x, y, width, height)):
        raise NpufitError(
            f"{where} has a number that is not from 0 to 1. Divide pixels by the picture's width "
            "and height."
        )
    return Box(int(category), x - width / 2, y - height / 2, width, height)


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: PositiveFloat
    height: PositiveFloat


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool = False


class _Category(BaseModel):
    id: int


class _Coco(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category] = []


def read_coco(path: Path) -> tuple[list[Label], list[int]]:
    """Also the ids of all its categories, in order."""
    try:
        coco = _Coco.model_validate_json(text_of(path))
    except ValidationError as error:
        fault = error.errors()[0]
        raise NpufitError(
            f"{path} is not COCO JSON ({'.'.join(map(str, fault['loc'])) or 'the file'}: "
            f'{fault["msg"]}). Give a file with "images" and "annotations", as '
            "instances_val2017.json has."
        ) from error
    images = {str(picture.id): picture for picture in coco.images}
    if not images or len(images) < len(coco.images):
        cause = "two images with one id" if images else "no images"
        raise NpufitError(f"{path} lists {cause}. Give each picture an entry with its own id.")
    boxes: dict[str, list[Box]] = {key: [] for key in images}
    for number, annotation in enumerate(coco.annotations):
        if (image := images.get(str(annotation.image_id))) is None:
            raise NpufitError(
                f"annotation {number} of {path} is for the image {annotation.image_id}, which "
                "the file does not list. Add that image, or remove the annotation."
            )
        if min(annotation.bbox[2:]) < 0:
            raise NpufitError(
                f"annotation {number} of {path} has a negative size. Write each bbox as left, top, "
                "width and height."
            )
        left, width = (size / image.width for size in annotation.bbox[::2])
        top, height = (size / image.height for size in annotation.bbox[1::2])
        boxes[str(image.id)].append(
            Box(annotation.category_id, left, top, width, height, annotation.iscrowd)
        )
    categories = {c.id for c in coco.categories} | {a.category_id for a in coco.annotations}
    return [Label(p.file_name, boxes[key]) for key, p in images.items()], sorted(categories)
