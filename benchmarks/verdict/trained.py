"""The subjects that are trained here, for some seconds each, on generated samples."""

import io
import warnings

import metrics
import nets
import numpy as np
import onnx
import scenes
import torch
from subject import draw, from_generator
from torch import nn
from torch.nn import functional

POOL = 3000
BATCH = 24


def _train(build, sample, loss, rng, steps, rate=0.01):
    """`loss` takes the network's outputs and the list of the batch's truths."""
    torch.set_num_threads(1)
    torch.manual_seed(int(rng.integers(2**31)))
    net = build()
    inputs, truths = draw(sample, rng, POOL)
    optimizer = torch.optim.AdamW(net.parameters(), rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    for batch in rng.integers(POOL, size=(steps, BATCH)):
        optimizer.zero_grad()
        loss(net(torch.from_numpy(inputs[batch])), [truths[i] for i in batch]).backward()
        optimizer.step()
        schedule.step()
    return net, torch.from_numpy(inputs[:1])


def _export(net, example, source, *outputs):
    file = io.BytesIO()
    with warnings.catch_warnings():
        # The older exporter is deprecated, but takes a tenth of the time.
        warnings.simplefilter("ignore")
        names = {"input_names": [source], "output_names": list(outputs)}
        torch.onnx.export(net.eval(), example, file, opset_version=17, dynamo=False, **names)
    return onnx.load_from_string(file.getvalue())


def _tensor(truths):
    return torch.from_numpy(np.stack(truths))


def _cross_entropy(logits, truths):
    return functional.cross_entropy(logits, _tensor(truths))


def regressor(rng):
    values = _tensor(draw(scenes.sensors, rng, 500)[1])
    mean, deviation = values.mean(0), values.std(0)

    def loss(found, truths):
        return ((found - _tensor(truths)) / deviation).square().mean()

    trained = _train(lambda: nets.Regressor(10, mean, deviation), scenes.sensors, loss, rng, 1500)
    model = _export(*trained, "sensors", "values")
    return from_generator("values", metrics.explained, model, scenes.sensors, rng, 500)


def denoiser(rng):
    def loss(found, truths):
        return functional.mse_loss(found, _tensor([clean for clean, _ in truths]).float())

    model = _export(*_train(nets.denoiser, scenes.tone, loss, rng, 400), "noisy", "audio")
    return from_generator("signal", metrics.noise_removed, model, scenes.tone, rng, 100)


def resnet(rng):
    classes = len(scenes.LETTERS)
    trained = _train(lambda: nets.resnet(classes), scenes.letter, _cross_entropy, rng, 400)
    model = _export(*trained, "image", "logits")
    return from_generator("classes", metrics.top1, model, scenes.letter, rng, 300)


def mobilenet(rng):
    classes = len(scenes.LETTERS)
    net, example = _train(lambda: nets.mobilenet(classes), scenes.letter, _cross_entropy, rng, 600)
    model = _export(nn.Sequential(net, nn.Softmax(1)), example, "image", "probabilities")
    return from_generator("classes", metrics.top1, model, scenes.letter, rng, 300)


def unet(rng):
    classes = scenes.SHAPES + 1
    trained = _train(lambda: nets.unet(classes), scenes.segments, _cross_entropy, rng, 400, 0.02)
    model = _export(*trained, "image", "logits")
    return from_generator("mask", metrics.segments, model, scenes.segments, rng, 120)


def pose(rng):
    centres = nets.cell_centres(20, 2)

    def loss(heat, truths):
        distances = (_tensor(truths)[..., None] - centres).square().sum(2)
        return functional.mse_loss(heat.flatten(2), torch.exp(-distances / 12))

    trained = _train(lambda: nets.pose(scenes.JOINTS), scenes.figure, loss, rng, 400)
    model = _export(*trained, "image", "heatmaps")
    return from_generator("keypoints", metrics.keypoints, model, scenes.figure, rng, 120)


def crnn(rng):
    def loss(logits, truths):
        steps, lengths = [logits.shape[1]] * len(truths), list(map(len, truths))
        targets = torch.from_numpy(np.concatenate(truths))
        return functional.ctc_loss(logits.log_softmax(2).transpose(0, 1), targets, steps, lengths)

    model = _export(*_train(lambda: nets.Crnn(11), scenes.digits, loss, rng, 500), "line", "logits")
    return from_generator("sequence", metrics.characters, model, scenes.digits, rng, 150)


def _detection_loss(cells, stride, one_peak):
    """Cells near an object's centre learn its box; they, or the nearest alone, learn its class."""
    centres = nets.cell_centres(cells, stride).numpy()

    def loss(outputs, truths):
        boxes, logits = outputs
        corners = np.zeros(boxes.shape, np.float32)
        classes = np.zeros(logits.shape, np.float32)
        for index, objects in enumerate(truths):
            for row in objects:
                distances = np.abs(centres - (row[:2, None] + row[2:4, None]) / 2).max(0)
                near = distances <= 5
                corners[index][:, near] = row[:4, None]
                classes[index, int(row[4]), distances.argmin() if one_peak else near] = 1
        corners, classes = torch.from_numpy(corners), torch.from_numpy(classes)
        near = corners.any(1)
        weight = torch.tensor(4.0 if one_peak else 1.0)
        wrong = functional.binary_cross_entropy_with_logits(logits, classes, pos_weight=weight)
        return 30 * wrong + 0.5 * (boxes - corners).abs().mean(1)[near].mean()

    return loss


def yolo(rng):
    loss = _detection_loss(6, 8, one_peak=False)
    trained = _train(lambda: nets.Yolo(scenes.SHAPES), scenes.boxes, loss, rng, 700)
    model = _export(*trained, "images", "output0")
    return from_generator("detections", metrics.dense_boxes, model, scenes.boxes, rng, 150)


def centernet(rng):
    loss = _detection_loss(12, 4, one_peak=True)
    trained = _train(lambda: nets.CenterNet(scenes.SHAPES), scenes.boxes, loss, rng, 600)
    model = _export(*trained, "image", "boxes", "scores", "labels")
    return from_generator("detections", metrics.listed_boxes, model, scenes.boxes, rng, 150)
