"""Sends a model's modules to pytile, by giving each a subclass of its own class.

A module stores nothing but its precision, so its copies and replicas run on their own parameters. Pickled models name
this file's public classes, `new_module` and `_pytile_precision`, which therefore keep their names.
"""

import copyreg
from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from pytile.core.dtypes import PRECISIONS
from pytile.core.errors import SpecError
from pytile.torch.contractions import linear_in
from pytile.torch.convolutions import convolve
from pytile.torch.rows import layer_norm, rms_norm

Model = TypeVar("Model", bound=nn.Module)
_Reduced = tuple[object, tuple[object, ...], *tuple[object, ...]]  # for pickle: a function, its arguments and the state
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_PARAMETER_TYPES = (nn.Parameter, nn.UninitializedParameter)


class Linear(nn.Linear):
    _pytile_precision = "exact"

    def forward(self, input: Tensor) -> Tensor:
        return linear_in(self._pytile_precision, input, self.weight, self.bias)


def _padded_convolution(rank: int, module: nn.Module, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    padding = module.padding
    if module.padding_mode != "zeros":
        input = nn.functional.pad(input, module._reversed_padding_repeated_twice, mode=module.padding_mode)
        padding = 0
    options = (module.stride, padding, module.dilation, module.groups)
    return convolve(rank, input, weight, bias, options, is_module=True, precision=module._pytile_precision)


class Conv1d(nn.Conv1d):
    _pytile_precision = "exact"

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _padded_convolution(1, self, input, weight, bias)


class Conv2d(nn.Conv2d):
    _pytile_precision = "exact"

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _padded_convolution(2, self, input, weight, bias)


class Conv3d(nn.Conv3d):
    _pytile_precision = "exact"

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _padded_convolution(3, self, input, weight, bias)


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


_OURS = {nn.Linear: Linear, nn.Conv1d: Conv1d, nn.Conv2d: Conv2d, nn.Conv3d: Conv3d}
_OURS |= {nn.LayerNorm: LayerNorm, nn.RMSNorm: RMSNorm}
_converted: dict[type[nn.Module], type[nn.Module]] = dict(_OURS)


def convert(model: Model, *, precision: str = "exact") -> Model:
    """Sends a model's linear, convolution and norm modules to pytile, in place, and returns it.

    Parameters, `state_dict` and hooks stay, and so does `isinstance`. A subclass keeps the methods that it overrides.
    Modules are left alone if their parameters are now tensor subclasses, sparse, or not fp32, fp16 or bf16.

    `precision="tf32"` lets their fp32 products use tf32, forward and backward. Converting again changes it.
    """
    if not isinstance(model, nn.Module):
        raise SpecError(f"convert got a {type(model).__name__}; pass a torch.nn.Module.")
    if precision not in PRECISIONS:
        raise SpecError(f"convert got precision={precision!r}, but it must be 'exact' or 'tf32'.")
    for module in model.modules():
        if _is_convertible(type(module)) and _has_plain_parameters(module):
            is_parametrized = parametrize.is_parametrized(module)
            module.__class__ = _parametrized_class(type(module)) if is_parametrized else _converted_class(type(module))
        if isinstance(module, (Linear, Conv1d, Conv2d, Conv3d)) and module._pytile_precision != precision:
            module._pytile_precision = precision
    return model


def _is_convertible(cls: type) -> bool:
    return issubclass(cls, tuple(_OURS)) and not issubclass(cls, tuple(_OURS.values()))


def _has_plain_parameters(module: nn.Module) -> bool:
    """It does not read `module.weight`, which would run a parametrization, and some of those have state."""
    return all(
        type(each) in _PARAMETER_TYPES and each.dtype in _DTYPES and each.layout == torch.strided
        for each in module.parameters()
    )


def _converted_class(cls: type[nn.Module]) -> type[nn.Module]:
    if cls not in _converted:
        _converted[cls] = _subclass(cls)
    return _converted[cls]


def _subclass(cls: type[nn.Module]) -> type[nn.Module]:
    """Ours comes after the user's class and just before PyTorch's, so it replaces only what `super()` would reach."""
    ours = next(ours for theirs, ours in _OURS.items() if issubclass(cls, theirs))

    own_reduce = cast(Callable[[nn.Module, int], _Reduced], cls.__reduce_ex__)

    def reduce(module: nn.Module, protocol: int) -> tuple[object, ...]:
        """Pickle would look for the class by its name, and find the user's."""
        make, args, *rest = own_reduce(module, max(protocol, 2))
        if make is vars(copyreg)["__newobj__"] and type(module) is subclass:
            return new_module, (cls, *args[1:]), *rest
        return make, args, *rest

    members: dict[str, object] = {"__module__": cls.__module__, "__doc__": cls.__doc__, "__reduce_ex__": reduce}
    if issubclass(cls, LazyModuleMixin) and cls.cls_to_become and _is_convertible(cls.cls_to_become):
        members["cls_to_become"] = _converted_class(cls.cls_to_become)
    subclass = type(cls.__name__, (cls, ours), members)
    return subclass


def _parametrized_class(cls: type[nn.Module]) -> type[nn.Module]:
    """PyTorch gives such a module a class of its own, and goes back to its first base when the last one is removed."""
    return type(cls.__name__, (_converted_class(cls.__bases__[0]),), dict(vars(cls)))


def new_module(cls: type[nn.Module], *args: object) -> nn.Module:
    """An empty module of the converted class, for pickle and `copy` to fill."""
    converted = _converted_class(cls)
    return converted.__new__(converted, *args)
