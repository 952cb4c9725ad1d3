"""The linear and convolution layers of a dozen models, as problems. Needs torchvision, timm and transformers."""

import functools
import math
from collections.abc import Callable, Iterator

import torch
from problems import DIRECTIONS, Conv, Matmul, Problem
from torch import Tensor, nn

Model = tuple[nn.Module, Tensor]  # and its input


def from_torchvision(name: str, shape: tuple[int, ...] = (64, 3, 224, 224)) -> Model:
    import torchvision

    return torchvision.models.get_model(name), torch.empty(shape)


def from_timm(name: str) -> Model:
    import timm

    with torch.device("cpu"):  # RegNet computes its widths by tensors
        model = timm.create_model(name)
    return model.to("meta"), torch.empty(64, 3, 224, 224)


def from_transformers(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Model:
    import transformers

    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name))
    return model.encoder if name == "whisper" else model, torch.zeros(shape, dtype=dtype)


MODELS: list[Callable[[], Model]] = [
    functools.partial(from_torchvision, "resnext50_32x4d"),
    functools.partial(from_torchvision, "mobilenet_v3_large"),
    functools.partial(from_torchvision, "densenet121"),
    functools.partial(from_torchvision, "r2plus1d_18", (8, 3, 16, 112, 112)),
    functools.partial(from_timm, "efficientnet_b3"),
    functools.partial(from_timm, "regnety_032"),
    functools.partial(from_timm, "inception_v3"),
    functools.partial(from_timm, "swin_tiny_patch4_window7_224"),
    functools.partial(from_transformers, "bert", (32, 384), torch.int64),
    functools.partial(from_transformers, "qwen2", (2, 1000), torch.int64),
    functools.partial(from_transformers, "whisper", (16, 80, 3000), torch.float32),
    functools.partial(from_transformers, "wav2vec2", (8, 160000), torch.float32),
]


def _problems_of(layer: nn.Module, shape: tuple[int, ...]) -> Iterator[Problem]:
    """The forward pass and both gradients; of a convolution, in both orders of memory."""
    if isinstance(layer, nn.Linear):
        n, k = layer.weight.shape
        rows = math.prod(shape[:-1])
        yield Matmul(shape, (k, n), "rc")
        yield Matmul((*shape[:-1], n), (n, k), "rr")
        yield Matmul((n, rows), (rows, k), "cr")
        return
    batch, channels, *size = shape
    geometry = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups)
    for direction in DIRECTIONS:
        for order in ("first", "last"):
            yield Conv(direction, batch, channels, layer.out_channels, tuple(size), *geometry, order)


def layers_of(make: Callable[[], Model]) -> list[Problem]:
    """Each distinct one once. The model runs on the meta device, which has only shapes."""
    problems: list[Problem] = []

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        problems.extend(_problems_of(layer, tuple(inputs[0].shape)))

    with torch.device("meta"):
        model, example = make()
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            layer.register_forward_pre_hook(note)
    model.eval()(example)
    return list(dict.fromkeys(problems))
