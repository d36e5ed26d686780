"""Small detectors with the ends of the real families, and what each one's candidates are.

Each function gives a model, and a plain decoding of its outputs that shares no code with npufit:
boxes [N, 4], scores [N, classes], and perhaps keypoints or a mask's coefficients.
"""

import numpy as np
import onnx

HEIGHT, WIDTH, STRIDES, CLASSES = 64, 96, (8, 16, 32), 3
V5_ANCHORS = np.reshape(
    [10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326], (3, 3, 2)
)


class Net:
    def __init__(self):
        self.nodes, self.weights, self.random = [], [], np.random.default_rng(0)

    def op(self, kind, *inputs, **attributes):
        """A list of integers is int64, and other numbers are float32."""
        names = []
        for given in inputs:
            if not isinstance(given, str):
                array = np.asarray(given, np.int64 if isinstance(given, list) else np.float32)
                given = f"w{len(self.weights)}"
                self.weights.append(onnx.numpy_helper.from_array(array, given))
            names.append(given)
        name, count = f"{kind}{len(self.nodes)}", 1 + (kind == "TopK")
        outputs = [f"{name}_{number}" for number in range(count)]
        self.nodes.append(onnx.helper.make_node(kind, names, outputs, name, **attributes))
        return outputs if count > 1 else outputs[0]

    def head(self, stride, channels, bias=0.0, gain=1.0):
        """For pixels from 0 to 1, its values vary by about `gain` around `bias`."""
        colours = self.op("AveragePool", "x", kernel_shape=[stride] * 2, strides=[stride] * 2)
        weights = self.random.standard_normal((channels, 3, 1, 1)) * 3 * gain
        return self.op("Conv", colours, weights, bias - weights.sum((1, 2, 3)) / 2)

    def flat(self, channels, bias=0.0, gain=1.0):
        """[1, channels, cells]"""
        maps = [self.head(stride, channels, bias, gain) for stride in STRIDES]
        return self.op("Concat", *(self.op("Reshape", m, [1, channels, -1]) for m in maps), axis=2)

    def by_anchor(self, counts, fields, bias=0.0, gain=1.0):
        """[1, cells x anchors, fields], as SSD has it."""
        maps = [self.head(s, n * fields, bias, gain) for s, n in zip(STRIDES, counts, strict=True)]
        last = [self.op("Transpose", own, perm=[0, 2, 3, 1]) for own in maps]
        return self.op("Concat", *(self.op("Reshape", m, [1, -1, fields]) for m in last), axis=1)

    def part(self, value, start, end, axis):
        return self.op("Slice", value, [start], [end], [axis])

    def model(self, *outputs, integers=()):
        helper, kinds = onnx.helper, onnx.TensorProto
        ends = [
            helper.make_node("Identity", [v], [f"y{n}"], f"end{n}") for n, v in enumerate(outputs)
        ]
        graph = helper.make_graph(
            [*self.nodes, *ends],
            "detector",
            [helper.make_tensor_value_info("x", kinds.FLOAT, [1, 3, HEIGHT, WIDTH])],
            [
                helper.make_tensor_value_info(
                    f"y{n}", kinds.INT64 if n in integers else kinds.FLOAT, None
                )
                for n in range(len(outputs))
            ],
            self.weights,
        )
        made = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return onnx.shape_inference.infer_shapes(made, data_prop=True)


def cells(strides=STRIDES, repeats=(1, 1, 1)):
    """For each row: its cell's x and y, and its stride."""
    rows = [
        (x, y, stride)
        for stride, count in zip(strides, repeats, strict=False)
        for y in range(HEIGHT // stride)
        for x in range(WIDTH // stride)
        for _ in range(count)
    ]
    return np.array(rows, float)[:, :2], np.array(rows, float)[:, 2:]


def corners(centres, sizes):
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def softmax(values):
    return np.exp(values) / np.exp(values).sum(-1, keepdims=True)


def rows_of(*maps):
    return np.vstack([own[0].reshape(own.shape[1], -1).T for own in maps])


def _v8_boxes(net):
    """Centres and sizes in pixels, [1, 4, cells]."""
    (grid, strides), bins = cells(), net.op("Reshape", net.flat(64), [1, 4, 16, -1])
    odds = net.op("Softmax", net.op("Transpose", bins, perm=[0, 2, 1, 3]), axis=1)
    means = net.op("Conv", odds, np.arange(16).reshape(1, 16, 1, 1) / 4)
    sides = net.op("Reshape", means, [1, 4, -1])
    low = net.op("Sub", (grid + 0.5).T[None], net.part(sides, 0, 2, 1))
    high = net.op("Add", (grid + 0.5).T[None], net.part(sides, 2, 4, 1))
    centres = net.op("Div", net.op("Add", low, high), 2.0)
    return net.op("Mul", net.op("Concat", centres, net.op("Sub", high, low), axis=1), strides.T)


def yolov8(kind="boxes", *, shares=False, fields_last=False):
    net, (grid, strides) = Net(), cells()
    sides = np.array([WIDTH, HEIGHT]) if shares else np.ones(2)
    boxes = net.op("Div", _v8_boxes(net), np.tile(sides, 2)[:, None])
    parts, more = [boxes, net.op("Sigmoid", net.flat(CLASSES, -2))], []
    if kind == "pose":
        raw = net.op("Reshape", net.flat(6), [1, 2, 3, -1])
        moved = net.op("Add", net.op("Mul", net.part(raw, 0, 2, 2), 2.0), grid.T)
        points = net.op("Mul", moved, strides.T / sides[:, None])
        both = net.op("Concat", points, net.op("Sigmoid", net.part(raw, 2, 3, 2)), axis=2)
        parts.append(net.op("Reshape", both, [1, 6, -1]))
    if kind == "masks":
        parts, more = [*parts, net.flat(6)], [net.head(4, 6)]
    joined = net.op("Concat", *parts, axis=1)

    def plain(y):
        rows = y[0][0] if fields_last else y[0][0].T
        rest = rows[:, 4 + CLASSES :]
        rest = rest.reshape(-1, 2, 3) * [*sides, 1] if kind == "pose" else rest
        return corners(rows[:, :2] * sides, rows[:, 2:4] * sides), rows[:, 4 : 4 + CLASSES], rest

    return net.model(
        net.op("Transpose", joined, perm=[0, 2, 1]) if fields_last else joined, *more
    ), plain


def yolov8_cut(kind="boxes", *, joined=False, bins=16):
    """As Rockchip's zoo cuts it; or with one map for each stride. With one bin it is YOLO26."""
    net, outputs, (grid, strides) = Net(), [], cells()
    for stride in STRIDES:
        boxes, logits = net.head(stride, 4 * bins, 2, 0.3), net.head(stride, CLASSES, -3)
        if joined:
            outputs.append(net.op("Concat", boxes, logits, axis=1))
            continue
        scores = net.op("Sigmoid", logits)
        outputs += [boxes, scores, net.op("Clip", net.op("ReduceSum", scores, [1]), 0.0, 1.0)]
        outputs += [net.head(stride, 6)] if kind != "boxes" else []
    outputs += [net.head(4, 6)] if kind == "masks" else []

    def plain(y):
        step = len(y) // 3
        rows = np.hstack([rows_of(*y[n : 3 * step : step]) for n in range(step)])
        sides, scores = rows[:, : 4 * bins], rows[:, 4 * bins :][:, :CLASSES]
        sides = softmax(sides.reshape(-1, 4, 16)) @ np.arange(16) if bins > 1 else sides
        boxes = np.hstack([grid + 0.5 - sides[:, :2], grid + 0.5 + sides[:, 2:]]) * strides
        rest = rows[:, 4 * bins + CLASSES + 1 :]
        if kind == "pose":
            raw = rest.reshape(-1, 2, 3)
            points = (raw[..., :2] * 2 + grid[:, None]) * strides[:, None]
            rest = np.dstack([points, sigmoid(raw[..., 2:])])
        return boxes, sigmoid(scores) if joined else scores, rest

    return net.model(*outputs), plain


def yolov5(*, cut=False):
    net, fields = Net(), 5 + CLASSES
    maps = [net.op("Sigmoid", net.head(stride, 3 * fields)) for stride in STRIDES]
    grids = [np.tile(cells([stride])[0], (3, 1)) for stride in STRIDES]
    sizes = [own.repeat(len(grid) // 3, 0) for own, grid in zip(V5_ANCHORS, grids, strict=True)]

    def plain(y):
        rows = y[0][0]
        if cut:
            levels = [m.reshape(3, fields, -1).transpose(0, 2, 1).reshape(-1, fields) for m in y]
            for own, grid, size, stride in zip(levels, grids, sizes, STRIDES, strict=True):
                own[:, :2] = (own[:, :2] * 2 - 0.5 + grid) * stride
                own[:, 2:4] = (own[:, 2:4] * 2) ** 2 * size
            rows = np.vstack(levels)
        return corners(rows[:, :2], rows[:, 2:4]), rows[:, 4:5] * rows[:, 5:]

    if cut:
        return net.model(*maps), plain
    levels = []
    for own, grid, size, stride in zip(maps, grids, sizes, STRIDES, strict=True):
        turned = net.op("Transpose", net.op("Reshape", own, [1, 3, fields, -1]), perm=[0, 1, 3, 2])
        rows = net.op("Reshape", turned, [1, -1, fields])
        doubled = net.op("Mul", net.part(rows, 0, 4, 2), 2.0)
        centres = net.op(
            "Mul", net.op("Add", net.part(doubled, 0, 2, 2), grid - 0.5), float(stride)
        )
        sides = net.op("Mul", net.op("Pow", net.part(doubled, 2, 4, 2), 2.0), size)
        levels.append(net.op("Concat", centres, sides, net.part(rows, 4, fields, 2), axis=2))
    return net.model(net.op("Concat", *levels, axis=1)), plain


def yolox(*, cut=False):
    net, (grid, strides) = Net(), cells()
    maps = [
        net.op(
            "Concat",
            net.head(stride, 4, 0.5, 0.3),
            *(net.op("Sigmoid", net.head(stride, count)) for count in (1, CLASSES)),
            axis=1,
        )
        for stride in STRIDES
    ]

    def plain(y):
        rows = rows_of(*y) if cut else y[0][0]
        boxes = corners((rows[:, :2] + grid) * strides, np.exp(rows[:, 2:4]) * strides)
        return boxes, rows[:, 4:5] * rows[:, 5:]

    if cut:
        return net.model(*maps), plain
    flat = net.op("Concat", *(net.op("Reshape", m, [1, 5 + CLASSES, -1]) for m in maps), axis=2)
    return net.model(net.op("Transpose", flat, perm=[0, 2, 1])), plain


def with_class_numbers(*, best=0):
    """Corners, a score and a class in each row. With `best`, only so many rows, as in YOLO26."""
    net = Net()
    boxes, scores = _v8_boxes(net), net.op("Sigmoid", net.flat(CLASSES, -5, 2))
    centres, halves = net.part(boxes, 0, 2, 1), net.op("Div", net.part(boxes, 2, 4, 1), 2.0)
    top, classes = net.op("ReduceMax", scores, axes=[1]), net.op("ArgMax", scores, axis=1)
    ends = net.op("Sub", centres, halves), net.op("Add", centres, halves)
    rows = net.op("Concat", *ends, top, net.op("Cast", classes, to=1), axis=1)
    if best:
        _, places = net.op("TopK", net.op("Reshape", top, [-1]), [best])
        rows = net.op("Gather", rows, places, axis=2)

    def plain(y):
        rows = y[0][0]
        return rows[:, :4], np.eye(CLASSES)[rows[:, 5].astype(int)] * rows[:, 4:5]

    return net.model(net.op("Transpose", rows, perm=[0, 2, 1])), plain


def listed():
    """The best rows as three outputs, with boxes that may stand out of the picture."""
    net = Net()
    top = net.op("ReduceMax", scores := net.op("Sigmoid", net.flat(CLASSES)), axes=[1], keepdims=0)
    best, places = net.op("TopK", top, [12])
    places, sizes = net.op("Reshape", places, [-1]), net.op("Exp", net.flat(2, 4, 0.2))
    centres = net.op("Add", net.flat(2), np.full((2, 1), 20))
    ends = net.op("Concat", net.op("Sub", centres, sizes), net.op("Add", centres, sizes), axis=1)
    boxes = net.op("Gather", net.op("Transpose", ends, perm=[0, 2, 1]), places, axis=1)
    classes = net.op("Gather", net.op("ArgMax", scores, axis=1, keepdims=0), places, axis=1)

    def plain(y):
        return y[0][0], np.eye(CLASSES)[y[2][0]] * y[1].T

    return net.model(boxes, best, classes, integers=[2]), plain


def mediapipe(*, idle=False):
    """With `idle`, most anchors have no size, as in its detector of poses."""
    net, counts = Net(), (2, 6, 1)
    grid, strides = cells(repeats=counts)
    sizes = np.tile([0, 0, 20, 20, 0, 0, 0, 0], (len(grid), 1)) - 2 * idle
    sizes[np.arange(len(grid)) % 4 > (0 if idle else 3), 2:4] = -2
    regressors = net.op("Add", net.by_anchor(counts, 8, 0, 2), sizes)

    def plain(y):
        rows, centres = y[0][0], (grid + 0.5) * strides
        points = rows[:, 4:].reshape(-1, 2, 2) + centres[:, None]
        return corners(rows[:, :2] + centres, rows[:, 2:4]), sigmoid(y[1][0]), points

    return net.model(regressors, net.by_anchor(counts, 1, -2)), plain


def mediapipe_shuffled():
    """As its full-range detector of faces: one map, which a DepthToSpace makes finer."""
    net, (grid, strides) = Net(), cells([8])

    def rows(fields, bias):
        maps = net.op("DepthToSpace", net.head(16, 4 * fields, bias), blocksize=2)
        return net.op("Reshape", net.op("Transpose", maps, perm=[0, 2, 3, 1]), [1, -1, fields])

    def plain(y):
        own, centres = y[0][0], (grid + 0.5) * strides
        points = own[:, None, 4:] + centres[:, None]
        return corners(own[:, :2] + centres, own[:, 2:4]), sigmoid(y[1][0]), points

    return net.model(rows(6, np.tile([0, 0, 20, 20, 0, 0], 4)), rows(1, -2)), plain


def taking_bytes(model, dtype, scale=1 / 255):
    """As a quantized TFLite model: its input is integers, of which the lowest stands for 0."""
    graph, zero = model.graph, np.array(np.iinfo(dtype).min, dtype)
    graph.input[0].name = "bytes"
    graph.input[0].type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(zero.dtype)
    graph.node.insert(
        0, onnx.helper.make_node("DequantizeLinear", ["bytes", "step", "zero"], ["x"])
    )
    for name, array in (("step", np.array(scale, "f")), ("zero", zero)):
        graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


SSD_ANCHORS = [10, 12, 16, 20, 30, 40, 50, 60]


def ssd(*, y_first=False):
    net, counts = Net(), (2, 1, 1)
    (grid, strides), kinds = cells(repeats=counts), np.reshape(SSD_ANCHORS, (4, 2))
    sizes = np.vstack(
        [np.tile(kinds[:2], (96, 1)), np.tile(kinds[2], (24, 1)), np.tile(kinds[3], (6, 1))]
    )
    logits = net.op("Add", net.by_anchor(counts, 1 + CLASSES), np.eye(1 + CLASSES)[0] * 4)

    def plain(y):
        rows = y[0][0][:, [1, 0, 3, 2]] if y_first else y[0][0]
        centres = rows[:, :2] * 0.1 * sizes + (grid + 0.5) * strides
        scores = softmax(y[1][0]) * (np.arange(1 + CLASSES) > 0)
        return corners(centres, np.exp(rows[:, 2:] * 0.2) * sizes), scores

    return net.model(net.by_anchor(counts, 4), logits), plain


def detr():
    net = Net()
    queries = net.op("Reshape", net.head(16, 8), [1, 24, 8])
    logits, boxes = (
        net.op("MatMul", queries, net.random.standard_normal((8, n)) / 2) for n in (4, 4)
    )

    def plain(y):
        rows = y[1][0] * [WIDTH, HEIGHT, WIDTH, HEIGHT]
        return corners(rows[:, :2], rows[:, 2:]), softmax(y[0][0])[:, :-1]

    return net.model(
        net.op("Add", logits, np.eye(4)[3] * 3), net.op("Sigmoid", boxes), queries
    ), plain


def red_finder():
    """A YOLOv8 without training: each red cell of 8 x 8 pixels is a box of class 1."""
    net, (grid, _) = Net(), cells([8])
    colours = net.op("AveragePool", "x", kernel_shape=[8, 8], strides=[8, 8])
    redness = np.reshape([[0, 0, 0], [20, -10, -10]], (2, 3, 1, 1))
    scores = net.op("Sigmoid", net.op("Conv", colours, redness, np.array([-9, -15])))
    wobble = net.op("Reshape", net.op("Conv", colours, np.full((4, 3, 1, 1), 0.01)), [1, 4, -1])
    boxes = net.op("Add", wobble, np.hstack([(grid + 0.5) * 8, np.full(grid.shape, 8)]).T)
    return net.model(net.op("Concat", boxes, net.op("Reshape", scores, [1, 2, -1]), axis=1))


def picture(seed=0, height=HEIGHT, width=WIDTH):
    """Patches of colour."""
    patches = np.random.default_rng(seed).integers(256, size=(-(-height // 16), -(-width // 16), 3))
    noise = np.random.default_rng(seed).integers(-30, 30, size=(-(-height // 4), -(-width // 4), 3))
    whole = patches.repeat(16, 0).repeat(16, 1)[:height, :width]
    return np.clip(whole + noise.repeat(4, 0).repeat(4, 1)[:height, :width], 0, 255).astype(
        np.uint8
    )
