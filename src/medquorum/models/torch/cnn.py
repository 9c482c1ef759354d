"""The default model for images: about 63,000 parameters, cheap enough to train without a GPU.

It has GroupNorm (Wu and He 2018), not BatchNorm, so an image's score depends on no other image. A site
whose batches are mostly of one class then computes the same function as every other.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from medquorum.models.mlp import uniform

LARGEST_SIDE = 16
"""Strided layers halve an image until no side is longer, so large images cost little more than reading."""
GROUPS = 4


def cnn(shape: tuple[int, ...], classes: int, seed: int) -> nn.Module:
    channels, *sides = shape
    convolution: Any = nn.Conv2d if len(sides) == 2 else nn.Conv3d
    pool: Any = nn.MaxPool2d if len(sides) == 2 else nn.MaxPool3d
    layers: list[nn.Module] = []

    def add(width: int, halved: list[bool]) -> None:
        nonlocal channels, sides
        kernel, stride = [3 + each for each in halved], [1 + each for each in halved]
        layers.extend(
            [
                convolution(channels, width, kernel, stride, 1),
                nn.GroupNorm(GROUPS, width),
                nn.ReLU(inplace=True),
            ]
        )
        channels, sides = width, [side // step for side, step in zip(sides, stride, strict=True)]

    while not layers or max(sides) > LARGEST_SIDE:
        add(32 if layers else 24, [side > LARGEST_SIDE for side in sides])
    for width in (32, 64):
        add(width, [False] * len(sides))
        layers.append(pool(2, ceil_mode=True))
        sides = [math.ceil(side / 2) for side in sides]
    add(64, [False] * len(sides))
    head, mean = (
        nn.Linear(channels, classes),
        nn.AdaptiveAvgPool2d if len(sides) == 2 else nn.AdaptiveAvgPool3d,
    )
    network = nn.Sequential(*layers, mean(1), nn.Flatten(), head)

    stream = np.random.PCG64(seed % 2**64)
    for layer in network:
        if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.Linear):
            draw(layer, 1 if layer is head else 6, stream)
    return network


def draw(layer: nn.Conv2d | nn.Conv3d | nn.Linear, gain: float, stream: np.random.PCG64) -> None:
    """Uniform weights (He et al. 2015) that are the same in every version of PyTorch and NumPy."""
    values = uniform(stream, tuple(layer.weight.shape)) * math.sqrt(gain / layer.weight[0].numel())
    with torch.no_grad():
        layer.weight.copy_(torch.from_numpy(values))
        if layer.bias is not None:
            layer.bias.zero_()
