"""What `pytile.torch.function` needs to know of an operator.

A rule's methods also run on fake tensors with symbolic sizes, to find shapes, and on uninitialised ones, to compile
ahead. So they call specs only through `run`, and ask PyTorch only for views and new tensors, never for values.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import torch
from torch import Tensor

from pytile.core.dtypes import DType
from pytile.kernel.spec import KernelSpec

Spec = TypeVar("Spec", bound=KernelSpec)
# A call's arguments by name: tensors, numbers, wrappers and lists. None has been left out.
Arguments: TypeAlias = Mapping[str, Tensor]
# The arrays whose gradients are needed, in the call's order. A list's item is a `pt.ListItem`, and the array in a
# `pt.Gathered` or a `pt.PerGroup` has the wrapper's name.
Wanted: TypeAlias = tuple[str, ...]


class Run(Protocol):
    """Calls a spec, and returns what it returns."""

    def __call__(self, spec: KernelSpec, /, *args: object, **kwargs: object) -> Tensor: ...


class Made(NamedTuple):
    """By a forward pass. None of these may share memory with an argument."""

    results: dict[str, Tensor]  # the spec's, in its order, and the further outputs that the call asked for
    kept: dict[str, Tensor]  # for the backward pass; a result may be among them


class Rule(Generic[Spec]):
    """One lasts as long as its function, so it should keep the specs that it derives, whose calls then stay warm."""

    # A call may pass a tensor for any of these. The rule then gets a new tensor like it, to be written.
    result_names: Sequence[str] = ("out",)
    output_names: Sequence[str] = ()  # further outputs; for one of these a call may also pass True
    cast_names: Sequence[str] = ()  # the arguments that autocast converts

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def forward(self, run: Run, arguments: Arguments, wanted: Wanted) -> Made:
        """It keeps nothing if nothing is wanted, and refuses here a gradient that it cannot give."""
        raise NotImplementedError

    def list_unread(self, arguments: Arguments, wanted: Wanted) -> Collection[str]:
        """The tensors whose values `backward` does not need. They are not kept, and come to it with strides of 0."""
        return ()

    def backward(
        self, run: Run, arguments: Arguments, kept: Mapping[str, Tensor], grads: Mapping[str, Tensor], wanted: Wanted
    ) -> Mapping[str, Tensor]:
        """Each wanted gradient, with its array's shape and dtype; for a `pt.Gathered`, that of the gathered rows.

        `arguments` lacks the outputs. `grads` has one or more of the results' gradients, and lacks those of unused
        results. One that is left out of the answer is zero. One tensor may serve twice, and may be one of `grads`.
        """
        raise NotImplementedError


def torch_type(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def output_for(arguments: Arguments, name: str, like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Where to write a further output: the tensor that the call brings, or else a new one on `like`'s device."""
    given = arguments.get(name)
    return given if isinstance(given, Tensor) else like.new_empty(shape, dtype=dtype)
