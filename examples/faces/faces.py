"""MediaPipe's face detector and its landmark model in a row. README.md has the commands."""

import sys
from pathlib import Path

import numpy as np
import onnx
from PIL import Image, ImageOps

import npufit

# The landmark model takes a square of this many pixels, which is half as large again as the face.
SIDE, MARGIN = 192, 1.5
# To npufit, its result is one detection: the whole square, with 468 keypoints.
TAIL = """<ir_version: 8, opset_import: ["": 17]>
tail (float[1,1,1,1404] conv2d_21, float[1,1,1,1] conv2d_31)
  => (float[1,1,4] boxes, float[1,1,1] scores, float[1,1,468,2] keypoints)
<float[1,1,4] square = {0, 0, 192, 192}, int64[3] one = {1, 1, 1},
 int64[4] rows = {1, 1, 468, 3}, int64[2] x_and_y = {0, 1}> {
    boxes = Identity(square)
    logit = Reshape(conv2d_31, one)
    scores = Sigmoid(logit)
    points = Reshape(conv2d_21, rows)
    keypoints = Gather<axis = 3>(points, x_and_y)
}"""


def crops(detector, file):
    """Each face with its eyes level, and the matrix from that square's pixels to the photo's."""
    photo = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    for face in detector.predict(photo)["detections"]:
        corners, eyes = np.reshape(face["box"], (2, 2)), np.array(face["keypoints"][:2])
        angle = np.arctan2(*(eyes[1] - eyes[0])[::-1])
        scale = np.ptp(corners, axis=0).max() * MARGIN / SIDE
        turn = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        matrix = np.column_stack([turn, corners.mean(0) - turn @ [SIDE / 2, SIDE / 2]])
        filtered = Image.Resampling.BILINEAR
        yield (
            photo.transform((SIDE, SIDE), Image.Transform.AFFINE, matrix.ravel(), filtered),
            matrix,
        )


def landmarks(detector, mesh, file):
    """For each face: its points in the photo's pixels, and its size."""
    for crop, matrix in crops(detector, file):
        for face in mesh.predict(crop)["detections"]:
            size = np.linalg.norm(matrix[:, 0]) * SIDE / MARGIN
            yield np.array(face["keypoints"]) @ matrix[:, :2].T + matrix[:, 2], size


def prepare(detector, photos, folder, tail):
    """Writes what the second build needs: the faces that the detector finds, and the tail."""
    Path(folder).mkdir(exist_ok=True)
    with npufit.load(detector) as model:
        for file in sorted(Path(photos).iterdir()):
            for number, (crop, _) in enumerate(crops(model, file)):
                crop.save(Path(folder, f"{file.stem}-{number}.png"))
    onnx.save(onnx.parser.parse_model(TAIL), tail)


def compare(photos, *pairs):
    """The first pair's faces, how many of them the second finds, and their points' mean move."""
    results = []
    for first, second in pairs:
        with npufit.load(first) as detector, npufit.load(second) as mesh:
            files = sorted(Path(photos).iterdir())
            results.append([list(landmarks(detector, mesh, file)) for file in files])
    moves = [
        min((np.linalg.norm(points - own, axis=1).mean() / size for own, _ in got), default=1)
        for wanted, got in zip(*results, strict=True)
        for points, size in wanted
    ]
    found = [move for move in moves if move < 0.1]
    return len(moves), len(found), float(np.mean(found or [np.nan]))


if __name__ == "__main__":
    command, *paths = sys.argv[1:]
    if command == "prepare":
        prepare(*paths)
    else:
        faces, found, move = compare(paths[0], paths[1:3], paths[3:5])
        print(f"found {found} of {faces} faces; their points move by {move:.2%} of a face's size")
