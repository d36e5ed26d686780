"""Labels in each format, against metrics that are worked out in the test."""

import json
import sys

import numpy as np
import pytest
from PIL import Image

from npufit import NpufitError
from npufit.reference.labels.read import read_labels
from npufit.tensors.camera import Camera
from npufit.tensors.spec import TensorSpec
from npufit.verdict.meaning import Meaning

HEIGHT, WIDTH = 40, 80
SPECS = [TensorSpec("x", "float32", (1, 3, HEIGHT, WIDTH))]
CAMERA = Camera("x", (1, 3, HEIGHT, WIDTH), (0, 0, 0), (1, 1, 1), "rgb", None)
CLASSES = {"y": Meaning("classes", "logits", 1)}
TEXT = {"y": Meaning("sequence", "probabilities", 2, ctc=True)}
BOXES = {"y": Meaning("detections", "box, score and class", 2, corners=True)}
MASK = {"y": Meaning("mask", "logits", 1)}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    for module in ("jiwer", "pycocotools", "sklearn"):
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            Image.fromarray(content).save(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def pictures(write):
    """Each picture has its place in `names` as its grey, and is not of the model's size."""

    def pictures(*names, folder="photos"):
        for grey, name in enumerate(names):
            write(f"{folder}/{name}", np.full((100, 50, 3), grey, np.uint8))

    return pictures


def read(path, meanings, inputs="photos", **more):
    return read_labels(path, inputs, SPECS, CAMERA, meanings, **more)


def measure(labels, before, after=None):
    """`before` and `after` hold each model's output for the sample of each grey."""
    greys = [int(sample["x"].flat[0]) for sample in labels.samples()]
    pairs = (({"y": before[grey]}, {"y": (after or before)[grey]}) for grey in greys)
    (result,) = labels.measure(pairs)
    return result.metric, pytest.approx(result.before), pytest.approx(result.after), result.samples


def scores(*classes, count=3):
    return [np.eye(count, dtype="f")[[label]] for label in classes]


def stacked(count):
    return {"x": np.arange(count, dtype="f").reshape(-1, 1, 1, 1) * np.ones((3, HEIGHT, WIDTH))}


@pytest.mark.parametrize("inputs", [None, "set", "photos"])
def test_class_folders_are_their_own_inputs(pictures, write, inputs):
    pictures("ant/1.png", "ant/2.png", "bee/1.png", "cat/1.png", folder="set")
    pictures("2.png")
    write("set/.cache/1.png", b"")
    labels = read("set", CLASSES, inputs)
    assert measure(labels, scores(0, 0, 1, 2), scores(0, 1, 1, 2)) == ("top-1", 1, 0.75, 4)
    assert "'ant' as 0" in labels.notices[0]


@pytest.mark.parametrize("suffix", [".gif", ".jfif", ".pnm"])
def test_class_folders_hold_any_picture_that_is_a_sample(pictures, suffix):
    pictures("ant/1.png", f"bee/1{suffix}", "cat/1.png", folder="set")
    assert measure(read("set", CLASSES, None), scores(0, 0, 2)) == ("top-1", 2 / 3, 2 / 3, 3)


def test_folders_take_their_numbers_from_their_names_or_from_a_list(pictures, write):
    pictures("10/a.png", "2/a.png", folder="numbers")
    assert measure(read("numbers", CLASSES, None), scores(10, 2, count=11))[1] == 1
    pictures("ant/a.png", "cat/a.png", folder="names")
    with pytest.raises(NpufitError, match=r"names 2 classes and 'y' has 3.*classes\.txt"):
        measure(read("names", CLASSES, None), scores(2, 0))
    write("names/classes.txt", "\ufeffcat\r\nbee\r\nant\r\n")
    assert measure(read("names", CLASSES, None), scores(2, 0))[1] == 1


@pytest.mark.parametrize(
    "listed",
    [
        "\ncat\nbee\n\nant\n\n",
        "# my classes\ncat\nbee\nant",
        "Class names\ncat\nbee\nant",
        "0 cat\n1 bee\n2 ant",
        "1. cat\n2. bee\n3. ant",
        "id,name\n2,ant\n1,bee\n0,cat",
        "0: 'cat',\n1: 'bee',\n2: 'ant'",
        "ant\t2\nbee\t1\ncat\t0",
    ],
)
def test_a_list_of_classes_as_people_write_it(pictures, write, listed):
    pictures("ant/a.png", "cat/a.png", folder="names")
    write("names/classes.txt", listed)
    assert measure(read("names", CLASSES, None), scores(2, 0))[1] == 1


def test_a_list_with_a_line_too_many_moves_no_class(pictures, write):
    pictures("bee/a.png", "cat/a.png", folder="names")
    write("names/classes.txt", "Animals of the garden\ncat\nbee\nant")
    with pytest.raises(NpufitError, match="lists 4 classes and 'y' has 3"):
        measure(read("names", CLASSES, None), scores(1, 0))


@pytest.mark.parametrize("heading", ["Labels\n", "Test set,\n,\n", "May, 2024\nby Li; v2\n\n"])
@pytest.mark.parametrize(
    ("table", "is_stacked"),
    [
        ("file,label\na.png,cat\nb.png,ant\nc.png,bee", False),
        ("photo;animal\na.png;cat\nb.png;ant\nc.png;bee", False),
        ("id,label,note\na,cat,x\nb,ant,\nc,bee,", False),
        ("a.png 2\nb.png 0\nc.png 1", False),
        ("label\ncat\nant\nbee", True),
        ("2\n0\n1", True),
    ],
)
def test_a_heading_above_a_table(pictures, write, heading, table, is_stacked):
    pictures("a.png", "b.png", "c.png")
    inputs = stacked(3) if is_stacked else "photos"
    labels = read(write("labels.csv", heading + table), CLASSES, inputs)
    assert measure(labels, scores(2, 0, 1)) == ("top-1", 1, 1, 3)
    assert not any("skipped" in notice for notice in labels.notices)


def test_arrays_made_from_class_folders_are_matched_by_name(pictures, tmp_path):
    pictures("0/a.png", "1/b.png", folder="set")
    for name, array in zip("ba", stacked(2)["x"], strict=True):
        np.save(tmp_path / name, array)
    assert (
        measure(read_labels("set", ["a.npy", "b.npy"], SPECS, None, CLASSES), scores(1, 0))[1] == 1
    )


@pytest.mark.parametrize(
    "content",
    [
        "a.png,2\nb.png,0\nc.png,1\n",
        "file,label\nc.png,1\nb.png,0\na.png,2",
        "\ufeffa.png;2\r\nb.png;0\r\nc.png;1\r\n",
        "\ufeffDatei;Klasse;\r\na.png;2;\r\nb.png;0;\r\nc.png;1;\r\n;;\r\n",
        'sep=;\r\n"a.png";"2"\r\n"b.png";"0"\r\n"c.png";"1"\r\n',
        "a.png\t2\r\nb.png\t0\r\nc.png\t1\r\n".encode("utf-16"),
        "a.png,2\rb.png,0\rc.png,1\r",
        ",image,label,note\n0,a,2.0,x\n1,b,0.0,y\n2,c,1.0,z\n",
        "2, C:\\photos\\A.PNG\n0, photos/b.png\n1, ./c.jpg\n",
        "a.png 2\nb.png 0\nc.png 1\n",
        "\ufeffname;kind\r\na.png;cat\r\nb.png;ant\r\nc.png;bee\r\n",
        "a.png;cat\r\nb.png;ant\r\nc.png;bee\r\n",
    ],
)
def test_a_table_gives_the_same_however_it_is_saved(pictures, write, content):
    pictures("a.png", "b.png", "c.png")
    labels = read(write("labels.csv", content), CLASSES)
    assert measure(labels, scores(2, 0, 1), scores(2, 0, 0)) == ("top-1", 1, 2 / 3, 3)
    assert not any("skipped" in notice for notice in labels.notices)


def test_what_is_skipped_is_said(pictures, write):
    pictures("a.png", "b.png")
    write("photos/b.png", b"never read")
    labels = read(write("labels.csv", "a.png,1\nlost.png,0\n"), CLASSES)
    assert measure(labels, scores(1)) == ("top-1", 1, 1, 1)
    assert [notice.split()[-1] for notice in labels.notices[1:]] == ["b.png", "lost.png"]


def test_files_of_one_name_are_told_apart_by_their_folders(pictures, write):
    pictures("day/1.png", "night/1.png", "dusk/1.png")
    labels = read(write("labels.csv", "night/1.png,2\nday/1.png,1\n"), CLASSES)
    assert measure(labels, scores(1, 2, 0)) == ("top-1", 1, 1, 2)
    with pytest.raises(NpufitError, match="fits both"):
        read(write("labels.csv", "1.png,2\n"), CLASSES)


@pytest.mark.parametrize(
    "content",
    ["2\n0\n1\n", "\ufeffKlasse\r\n2\r\n0\r\n1\r\n", "id;label\n0;2\n1;0\n2;1", "cat\nant\nbee\n"],
)
@pytest.mark.parametrize("batch", [1, "N"])
def test_stacked_samples_are_matched_in_order(write, tmp_path, content, batch):
    np.save(tmp_path / "x.npy", stacked(3)["x"])
    specs = [TensorSpec("x", "float32", (batch, 3, HEIGHT, WIDTH))]
    labels = read_labels(write("labels.csv", content), "x.npy", specs, None, CLASSES)
    answers = scores(2, 0, 0) if batch == 1 else [np.concatenate(scores(2, 0, 0))]
    assert measure(labels, answers) == ("top-1", 2 / 3, 2 / 3, 3)


def test_a_dataset_list_names_its_samples(pictures, write):
    pictures("a.png", "b.png")
    listed = write("dataset.txt", "photos/b.png\nphotos/a.png\nphotos/b.png\n")
    labels = read(write("labels.csv", "a.png,1\nb.png,2\n"), CLASSES, listed)
    assert measure(labels, scores(1, 2)) == ("top-1", 1, 1, 3)


def steps(*rows):
    return [np.eye(6, dtype="f")[None, row] for row in rows]


@pytest.mark.parametrize(
    ("content", "alphabet"),
    [
        ('file,text\na.png,"a,a"\nb.png,1 é\n', "a,1é"),
        ("\ufeffa.png;a,a\r\nb.png;1 e\u0301\r\n", "a,1é"),
        ('a.png\t"," \nb.png\t1 é\n', '",1é'),
        ("a.png,1 2 1\nb.png,3 5 4\n", ""),
    ],
)
def test_the_character_error_rate(pictures, write, content, alphabet):
    pictures("a.png", "b.png")
    labels = read(write("labels.csv", content), TEXT, alphabet=list(alphabet))
    right, wrong = steps([1, 1, 0, 2, 1], [3, 5, 0, 4, 4]), steps([1, 0, 0, 0, 1], [3, 5, 1, 0, 0])
    assert measure(labels, right, wrong) == ("character error rate", 0, 2 / 6, 2)


def found(*boxes, unit=(WIDTH, HEIGHT)):
    """Of each box: its corners in shares of the picture, and its class."""
    rows = [[*np.multiply(box[:4], unit * 2), 0.9, box[4]] for box in boxes]
    return np.array(rows, "f").reshape(1, -1, 6)


def coco(**changes):
    images = [
        {"id": number, "file_name": name, "width": 50, "height": 100}
        for number, name in enumerate(["a.png", "b.png", "empty.png"])
    ]
    annotations = [
        {"id": 0, "image_id": 0, "category_id": 1, "bbox": [5, 20, 20, 40]},
        {"id": 1, "image_id": 1, "category_id": 7, "bbox": [25, 0, 25, 50]},
    ]
    annotations[0] |= changes
    return json.dumps({"images": images, "annotations": annotations})


@pytest.mark.parametrize("unit", [(WIDTH, HEIGHT), (1, 1)])
@pytest.mark.parametrize(
    ("path", "classes"), [("yolo", (0, 1)), *(("c.json", p) for p in [(0, 1), (1, 7), (0, 6)])]
)
def test_boxes_follow_the_stretched_picture(pictures, write, capsys, path, classes, unit):
    pictures("a.png", "b.png", "empty.png")
    write("c.json", coco())
    files = {"a": "0 .3 .4 .4 .4\r\n", "b": "1 .75 .25 .5 .5", "empty": "", "classes": "ant\nbee"}
    for name, content in files.items():
        write(f"yolo/{name}.txt", content)
    first = found((0.1, 0.2, 0.5, 0.6, classes[0]), unit=unit)
    right = [first, found((0.5, 0, 1, 0.5, classes[1]), unit=unit), found()]
    # An overlap of 0.72 passes five of the ten thresholds.
    narrow = [first, found((0.64, 0, 1, 0.5, classes[1]), unit=unit), found()]
    assert measure(read(path, BOXES), right, narrow) == ("mAP", 1, 0.75, 3)
    assert measure(read(path, BOXES), right, [found()] * 3) == ("mAP", 1, 0, 3)
    assert capsys.readouterr().out == ""


def test_boxes_of_stacked_arrays_take_their_size_from_the_input(write):
    write("yolo/2.txt", "0 .25 .25 .5 .5")
    write("yolo/10.txt", "")
    labels = read_labels("yolo", stacked(2), SPECS, None, BOXES)
    assert measure(labels, [found((0, 0, 0.5, 0.5, 0)), found()]) == ("mAP", 1, 1, 2)


def columns(*classes):
    return np.eye(3, dtype="f")[np.tile(classes, (2, 1))].transpose(2, 0, 1)[None]


@pytest.mark.parametrize("mode", ["L", "P", "RGB"])
def test_the_mean_overlap_of_masks(pictures, tmp_path, mode):
    pictures("a.jpg")
    mask = np.tile(np.repeat(np.array([0, 0, 2, 255], np.uint8), 10), (100, 1))
    (tmp_path / "masks").mkdir()
    Image.fromarray(mask).convert(mode).save("masks/a.png")
    result = measure(read("masks", MASK), [columns(0, 0, 2, 1)], [columns(0, 2, 2, 2)])
    assert result == ("mIoU", 1, 0.5, 1)


def test_white_is_the_object_in_a_black_and_white_mask(pictures, write):
    pictures("a.png")
    write("masks/a.png", np.array([[0, 255], [0, 255]], np.uint8))
    labels = read("masks", {"y": Meaning("mask", "lone probabilities")})
    right, full = np.array([[[[0.1, 0.9], [0.1, 0.9]]]]), np.ones((1, 1, 2, 2))
    assert measure(labels, [right], [full]) == ("mIoU", 1, 0.25, 1)


GREY, COLOUR = np.full((4, 4), 7, np.uint8), np.full((4, 4, 3), (1, 2, 3), np.uint8)
MISTAKES = [
    ("l.csv", "", CLASSES, "is empty"),
    ("l.csv", "file,label\n", CLASSES, "titles and no labels"),
    ("l.csv", "a.png,caf\xe9\n".encode("cp1252"), CLASSES, "CSV UTF-8"),
    ("l.csv", "x.png,1\ny.png,2\n", CLASSES, r"names none.*a\.png.*x\.png"),
    ("l.csv", "1\n2\n", CLASSES, "no column of their names"),
    ("l.csv", "a.png,1\na.png,2\n", CLASSES, "two different labels"),
    ("l.csv", "a.png,1\nb.png,\n", CLASSES, "without a class"),
    ("l.csv", "a.png,1\nb.png,3\n", CLASSES, "class 3.*from 0 to 2"),
    ("l.csv", "a.png,1,2\nb.png,2,1\n", CLASSES, "3 columns"),
    ("l.csv", "a.png,1\nb.png,2\nc.png,so, what\n", CLASSES, "line 3 .* has 3 cells"),
    ("l.csv", "a.png,hello\n", TEXT, "token numbers"),
    ("l.csv", "a.png,1\n", {"y": Meaning()}, "'y' as values.*--task OUTPUT=classes"),
    ("l.xlsx", "", CLASSES, "workbook"),
    ("l.xml", "", BOXES, "not a kind"),
    ("l.json", "{", BOXES, "not COCO JSON"),
    ("l.json", "[]", BOXES, "not COCO JSON"),
    ("l.json", coco(bbox=[1, 2]), BOXES, r"annotations\.0\.bbox"),
    ("l.json", coco(image_id=9), BOXES, "image 9"),
    ("l.json", coco(), CLASSES, "--task OUTPUT=detections"),
    ("l/a.txt", "0 .5 .5 .2", BOXES, r"line 1 of .*a\.txt"),
    ("l/a.txt", "0 25 50 10 10", BOXES, "Divide pixels"),
    ("l/a.txt", "0 nan .5 .2 .2", BOXES, "from 0 to 1"),
    ("l/a.txt", "", BOXES, "no box"),
    ("l/a.png", GREY, BOXES, "no text files"),
    ("l/a.png", GREY, CLASSES, "no folder for each class"),
    ("l/a.png", GREY, MASK, "value 7.*from 0 to 2"),
    ("l/a.png", COLOUR, MASK, "in colour"),
    ("l/a.png", b"no picture", MASK, "cannot read"),
    ("l/readme.md", "", MASK, "holds no labels"),
]


@pytest.mark.parametrize(
    ("name", "content", "meanings", "message"), MISTAKES, ids=[mistake[-1] for mistake in MISTAKES]
)
def test_mistakes(pictures, write, name, content, meanings, message):
    pictures("a.png", "b.png")
    write(name, content)
    with pytest.raises(NpufitError, match=message):
        answers = [columns(0, 1)] * 2 if meanings is MASK else scores(0, 1)
        measure(read(name.split("/")[0], meanings), answers)


def test_mistakes_in_the_inputs(write):
    path = write("labels.csv", "1\n2\n")
    with pytest.raises(NpufitError, match="does not exist"):
        read("nowhere", CLASSES)
    with pytest.raises(NpufitError, match="Give those with --inputs"):
        read(path, CLASSES, None)
    with pytest.raises(NpufitError, match="their own samples"):
        read(write("masks/a.png", GREY).parent, MASK, "masks")
    with pytest.raises(NpufitError, match="2 labels, and --inputs 5"):
        read(path, CLASSES, stacked(5))


def test_a_missing_library_names_the_extra_before_any_model_runs(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.metrics", None)
    with pytest.raises(NpufitError, match=r"npufit\[labels\]"):
        read(write("labels.csv", "1\n2\n"), CLASSES, stacked(2))
