"""Small networks of well-known architectures."""

import torch
from torch import nn
from torch.nn import functional


def conv(inputs, outputs, kernel=3, stride=1, groups=1, activation=nn.ReLU):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), activation())


def pooled(inputs, outputs):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, outputs))


class Residual(nn.Module):
    def __init__(self, *layers, shortcut=None):
        super().__init__()
        self.body = nn.Sequential(*layers)
        self.shortcut = shortcut or nn.Identity()

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


class Skip(nn.Module):
    """Joins a branch at half the size to its own input, as U-Net and feature pyramids do."""

    def __init__(self, *layers):
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x):
        return torch.cat([x, functional.interpolate(self.body(x), scale_factor=2.0)], 1)


def basic_block(inputs, outputs, stride=1):
    shortcut = conv(inputs, outputs, 1, stride, activation=nn.Identity) if stride > 1 else None
    body = conv(inputs, outputs, 3, stride), conv(outputs, outputs, activation=nn.Identity)
    return nn.Sequential(Residual(*body, shortcut=shortcut), nn.ReLU())


def resnet(classes):
    blocks = basic_block(16, 16), basic_block(16, 24, 2), basic_block(24, 48, 2)
    return nn.Sequential(conv(3, 16, 3, 2), *blocks, pooled(48, classes))


def inverted_block(inputs, outputs, stride):
    wide = 3 * inputs
    layers = [
        conv(inputs, wide, 1, activation=nn.ReLU6),
        conv(wide, wide, 3, stride, wide, nn.ReLU6),
        conv(wide, outputs, 1, activation=nn.Identity),
    ]
    return Residual(*layers) if stride == 1 else nn.Sequential(*layers)


def mobilenet(classes):
    sizes = [(8, 16, 2), (16, 16, 1), (16, 24, 2), (24, 24, 1)]
    return nn.Sequential(
        conv(3, 8, 3, 2, activation=nn.ReLU6),
        *(inverted_block(*size) for size in sizes),
        conv(24, 64, 1, activation=nn.ReLU6),
        pooled(64, classes),
    )


def unet(classes):
    bottom = Skip(nn.MaxPool2d(2), conv(16, 24), conv(24, 24))
    middle = Skip(nn.MaxPool2d(2), conv(8, 16), bottom, conv(40, 8))
    return nn.Sequential(conv(3, 8), middle, conv(16, 8), nn.Conv2d(8, classes, 1))


def pose(joints):
    """Simple Baselines: a ResNet, then transposed convolutions up to the heat maps."""

    def up(inputs, outputs):
        layer = nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False)
        return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())

    blocks = basic_block(12, 16, 2), basic_block(16, 32, 2)
    return nn.Sequential(
        conv(3, 12, 3, 2), *blocks, up(32, 16), up(16, 12), nn.Conv2d(12, joints, 1)
    )


def denoiser():
    """Dilated residual convolutions, as in WaveNet and Conv-TasNet."""
    blocks = [
        Residual(nn.Conv1d(16, 16, 3, padding=d, dilation=d), nn.LeakyReLU(0.1))
        for d in (1, 2, 4, 8, 16)
    ]
    return nn.Sequential(nn.Conv1d(1, 16, 9, padding=4), *blocks, nn.Conv1d(16, 1, 5, padding=2))


class Regressor(nn.Module):
    def __init__(self, inputs, mean, deviation):
        super().__init__()
        blocks = [Residual(nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 48)) for _ in range(2)]
        self.body = nn.Sequential(
            nn.Linear(inputs, 48), nn.Tanh(), *blocks, nn.Linear(48, len(mean))
        )
        self.mean, self.deviation = mean, deviation

    def forward(self, x):
        return self.body(x) * self.deviation + self.mean


class Crnn(nn.Module):
    """Convolutions over a line of text, an LSTM in both directions, and CTC's logits."""

    def __init__(self, classes):
        super().__init__()
        self.features = nn.Sequential(conv(1, 12, 3, 2), conv(12, 24, 3, 2), basic_block(24, 24))
        self.columns = nn.Linear(96, 32)
        self.context = nn.LSTM(32, 16, batch_first=True, bidirectional=True)
        self.head = nn.Linear(32, classes)

    def forward(self, x):
        x = self.columns(self.features(x).flatten(1, 2).transpose(1, 2)).relu()
        return self.head(x + self.context(x)[0])


def cell_centres(cells, stride):
    steps = (torch.arange(cells) + 0.5) * stride
    return torch.stack([steps.repeat(cells), steps.repeat_interleave(cells)])


class Detector(nn.Module):
    """In training, gives each cell's box as corners and its classes' logits."""

    def __init__(self, body, width, classes, cells, stride, activation):
        super().__init__()
        self.body, self.cells, self.stride = body, cells, stride
        self.sides, self.classes = (
            nn.Sequential(conv(width, 16, activation=activation), nn.Conv2d(16, outputs, 1))
            for outputs in (4, classes)
        )
        nn.init.constant_(self.sides[1].bias, 8 / stride)
        nn.init.constant_(self.classes[1].bias, -3)
        self.centres = cell_centres(cells, stride)

    def forward(self, x):
        x = self.body(x)
        sides = self.sides(x).flatten(2) * self.stride
        near, far = self.centres - sides[:, :2], self.centres + sides[:, 2:]
        logits = self.classes(x)
        if self.training:
            return torch.cat([near, far], 1), logits.flatten(2)
        return self.decode(near, far, logits.sigmoid())


class Yolo(Detector):
    """Gives YOLOv8's one output, with boxes in pixels beside scores below 1."""

    def __init__(self, classes):
        def silu(*sizes):
            return conv(*sizes, activation=nn.SiLU)

        body = nn.Sequential(
            silu(3, 12, 3, 2),
            silu(12, 16, 3, 2),
            silu(16, 32, 3, 2),
            Residual(silu(32, 16, 1), silu(16, 32)),
            Skip(silu(32, 32, 3, 2)),
            silu(64, 32, 1),
        )
        super().__init__(body, 32, classes, 6, 8, nn.SiLU)

    def decode(self, near, far, scores):
        return torch.cat([(near + far) / 2, far - near, scores.flatten(2)], 1)


class CenterNet(Detector):
    """Gives the boxes, scores and labels of the heat map's ten highest peaks."""

    def __init__(self, classes):
        body = conv(3, 12, 3, 2), conv(12, 16, 3, 2), Skip(basic_block(16, 32, 2)), conv(48, 24, 1)
        super().__init__(nn.Sequential(*body), 24, classes, 12, 4, nn.ReLU)

    def decode(self, near, far, heat):
        peaks = heat * (functional.max_pool2d(heat, 3, 1, 1) == heat)
        scores, places = peaks.flatten(1).topk(10)
        boxes = torch.cat([near, far], 1).transpose(1, 2)
        area = self.cells**2
        return boxes[:, places[0] % area], scores, places // area
