"""Architectures of the sweep that no library of the benchmark has, in the forms that their papers give."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

Make = Callable[[int], nn.Module]


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def convolution(rank: int, inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return (nn.Conv1d, nn.Conv2d, nn.Conv3d)[rank - 1](inputs, outputs, size, stride, size // 2)


class UNet(nn.Module):
    """Two convolutions at each level. It upsamples by a transposed convolution unless `mode` names an interpolation."""

    def __init__(self, rank: int, widths: list[int], norm: Make, size: int = 3, mode: str = "") -> None:
        super().__init__()

        def level(inputs: int, outputs: int, stride: int) -> nn.Module:
            first = convolution(rank, inputs, outputs, size, stride), norm(outputs), nn.LeakyReLU()
            return nn.Sequential(*first, convolution(rank, outputs, outputs, size), norm(outputs), nn.LeakyReLU())

        def enlarge(inputs: int, outputs: int) -> nn.Module:
            if mode:
                return nn.Sequential(convolution(rank, inputs, outputs, 1), nn.Upsample(scale_factor=2, mode=mode))
            return (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)[rank - 1](inputs, outputs, 2, 2)

        self.down = nn.ModuleList([level(1, widths[0], 1), *(level(a, b, 2) for a, b in pairwise(widths))])
        self.enlarge = nn.ModuleList(enlarge(a, b) for a, b in pairwise(reversed(widths)))
        self.up = nn.ModuleList(level(2 * width, width, 1) for width in reversed(widths[:-1]))
        self.head = convolution(rank, widths[0], 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [x := level(x) for level in self.down]
        for enlarge, level, skip in zip(self.enlarge, self.up, reversed(skips[:-1]), strict=True):
            x = level(torch.cat([enlarge(x), skip], 1))
        return self.head(x).softmax(1)


class DenseBlock(nn.Module):
    """ESRGAN's."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(convolution(2, 64 + 32 * i, 32) for i in range(4))
        self.last = convolution(2, 192, 64)

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self.layers:
            features.append(nn.functional.leaky_relu(layer(torch.cat(features, 1)), 0.2))
        return x + 0.2 * self.last(torch.cat(features, 1))


def esrgan() -> nn.Module:
    larger = [m for _ in range(2) for m in (nn.Upsample(scale_factor=2), convolution(2, 64, 64), nn.LeakyReLU(0.2))]
    body = Residual(*(DenseBlock() for _ in range(6)), convolution(2, 64, 64))
    return nn.Sequential(convolution(2, 3, 64), body, *larger, convolution(2, 64, 3))


def edsr() -> nn.Module:
    body = Residual(*(Residual(convolution(2, 64, 64), nn.ReLU(), convolution(2, 64, 64)) for _ in range(8)))
    larger = [m for _ in range(2) for m in (convolution(2, 64, 256), nn.PixelShuffle(2))]
    return nn.Sequential(convolution(2, 3, 64), body, *larger, convolution(2, 64, 3))


def espcn() -> nn.Module:
    layers = convolution(2, 3, 64, 5), nn.Tanh(), convolution(2, 64, 32), nn.Tanh(), convolution(2, 32, 27)
    return nn.Sequential(*layers, nn.PixelShuffle(3))


def style_transfer() -> nn.Module:
    def layer(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
        padded = nn.ReflectionPad2d(size // 2), nn.Conv2d(inputs, outputs, size, stride)
        return nn.Sequential(*padded, nn.InstanceNorm2d(outputs, affine=True), nn.ReLU())

    body = [Residual(layer(128, 128), layer(128, 128)) for _ in range(3)]
    up = nn.ConvTranspose2d(128, 64, 3, 2, 1, 1), nn.ReLU(), nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.ReLU()
    return nn.Sequential(layer(3, 32, 9), layer(32, 64, 3, 2), layer(64, 128, 3, 2), *body, *up, layer(32, 3, 9))


def yolo_layer(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    return nn.Sequential(convolution(2, inputs, outputs, size, stride), nn.BatchNorm2d(outputs), nn.SiLU())


class CrossStage(nn.Module):
    """YOLOv8's C2f."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = yolo_layer(inputs, outputs), yolo_layer(3 * half, outputs)
        self.inner = Residual(yolo_layer(half, half, 3), yolo_layer(half, half, 3))

    def forward(self, x: Tensor) -> Tensor:
        a, b = self.first(x).chunk(2, 1)
        return self.last(torch.cat([a, b, self.inner(b)], 1))


class Yolo(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = yolo_layer(3, 32, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(yolo_layer(width // 2, width, 3, 2), CrossStage(width, width))
            for width in (64, 128, 256, 512)
        )
        self.pyramid = yolo_layer(4 * 512, 512)
        self.neck = nn.ModuleList(CrossStage(3 * width, width) for width in (256, 128))
        self.heads = nn.ModuleList(
            nn.Sequential(yolo_layer(width, 128, 3), nn.Conv2d(128, 144, 1)) for width in (512, 256, 128)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        levels = [x := stage(x) for stage in self.stages]
        pooled = [x, *[x := nn.functional.max_pool2d(x, 5, 1, 2) for _ in range(3)]]
        features = [self.pyramid(torch.cat(pooled, 1))]
        for stage, level in zip(self.neck, levels[2:0:-1], strict=True):
            features.append(stage(torch.cat([nn.functional.interpolate(features[-1], scale_factor=2), level], 1)))
        anchors = torch.cat([head(x).flatten(2) for head, x in zip(self.heads, features, strict=True)], 2)
        bins = torch.arange(16).to(anchors)[:, None]
        sides = (anchors[:, :64].unflatten(1, (4, 16)).softmax(2) * bins).sum(2)
        return torch.cat([sides, anchors[:, 64:].sigmoid()], 1)


class Heads(nn.Module):
    """A torchvision detector without its choice of boxes, which seeded weights would make meaningless."""

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = detector.backbone, detector.head

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat(list(self.head(list(self.backbone(x).values())).values()), 2)


def tasnet() -> nn.Module:
    def block(dilation: int) -> nn.Module:
        depthwise = nn.Conv1d(512, 512, 3, padding=dilation, dilation=dilation, groups=512)
        first = nn.Conv1d(128, 512, 1), nn.PReLU(), nn.GroupNorm(1, 512)
        return Residual(*first, depthwise, nn.PReLU(), nn.GroupNorm(1, 512), nn.Conv1d(512, 128, 1))

    blocks = [block(4**i) for i in range(4)]
    return nn.Sequential(nn.Conv1d(1, 128, 16, 8), nn.ReLU(), *blocks, nn.ConvTranspose1d(128, 2, 16, 8))


class Transcriber(nn.Module):
    """Convolutions over a spectrogram or a line of text, then recurrent layers along its width."""

    def __init__(self, front: nn.Module, recurrent: nn.RNNBase) -> None:
        super().__init__()
        self.front, self.recurrent = front, recurrent
        self.letters = nn.Linear(recurrent.hidden_size * (1 + recurrent.bidirectional), 96)

    def forward(self, x: Tensor) -> Tensor:
        return self.letters(self.recurrent(self.front(x).flatten(1, 2).permute(2, 0, 1))[0]).log_softmax(2)


def deepspeech() -> nn.Module:
    first = nn.Conv2d(1, 32, (41, 11), 2, (20, 5)), nn.BatchNorm2d(32), nn.Hardtanh(0, 20)
    second = nn.Conv2d(32, 32, (21, 11), (2, 1), (10, 5)), nn.BatchNorm2d(32), nn.Hardtanh(0, 20)
    return Transcriber(nn.Sequential(*first, *second), nn.GRU(32 * 40, 800, 2, bidirectional=True))


def crnn() -> nn.Module:
    steps = (1, 64, 2), (64, 128, 2), (128, 256, (2, 1)), (256, 512, (4, 1))
    layers = [m for a, b, pool in steps for m in (convolution(2, a, b), nn.ReLU(), nn.MaxPool2d(pool))]
    return Transcriber(nn.Sequential(*layers), nn.LSTM(512, 256, 2, bidirectional=True))


class ConvLstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gates = convolution(2, 128, 256)

    def forward(self, frames: Tensor) -> Tensor:
        h = c = torch.zeros_like(frames[0])
        for frame in frames.unbind():
            i, f, o, g = self.gates(torch.cat([frame, h], 1)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return h


class MinGru(nn.Module):
    """A linear recurrence, by running sums of logarithms."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.project = nn.LayerNorm(width), nn.Linear(width, 2 * width)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.project(self.norm(x)).float().chunk(2, 2)
        gate = (gate - 4).sigmoid()
        decay = (1 - gate).log().cumsum(1)
        return x + (decay.exp() * ((-decay).exp() * gate * value).cumsum(1)).to(x.dtype)
