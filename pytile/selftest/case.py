"""What a case is made of."""

import functools
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Self, TypeVar

import attrs
import ml_dtypes
import numpy as np

import pytile as pt
from pytile.core.dtypes import BF16, F16, FLOAT8, DType
from pytile.kernel.operator import Reference

Size = TypeVar("Size")

HALVES = (F16, BF16)
FP32_SLACK = 2**-14  # a few hundred terms, summed in fp32 in any order, stay well within it
_MOST_DRAWN = 1_000_003  # a larger array repeats so many values, since drawing them all would take seconds


@attrs.frozen(eq=False)
class Call:
    """A spec, its arguments on the host, and what counts as a right result."""

    spec: pt.KernelSpec
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    slack: float | None = FP32_SLACK  # as `errors.worst_error` takes it
    reference: Callable[[], Reference] | None = None  # by default the spec's own

    @classmethod
    def of(cls, spec: pt.KernelSpec, /, *args: object, **kwargs: object) -> Self:
        return cls(spec, args, kwargs)

    def within(self, slack: float) -> Self:
        return attrs.evolve(self, slack=slack)

    def rounding_to(self, dtype: DType) -> Self:
        """For an operator that rounds to `dtype` on the way, as attention does its probabilities."""
        return self.within(FP32_SLACK + 4 * float(ml_dtypes.finfo(dtype).eps))

    def exactly(self) -> Self:
        return attrs.evolve(self, slack=None)

    def giving(self, reference: Callable[[], Reference]) -> Self:
        return attrs.evolve(self, reference=reference)

    def expected(self) -> Reference:
        return self.reference() if self.reference else self.spec.reference(*self.args, **self.kwargs)


class Inputs:
    """Makes a case's arguments: small and ragged ones to check, or large ones to time. They are alike in every run."""

    def __init__(self, name: str, target: pt.Target, is_large: bool) -> None:
        self.target = target
        self.random = np.random.default_rng(zlib.crc32(name.encode()))
        self._is_large = is_large

    def size(self, small: Size, large: Size) -> Size:
        return large if self._is_large else small

    def normal(self, dtype: DType, *shape: int, scale: float = 1) -> np.ndarray:
        values = scale * self.random.standard_normal(min(math.prod(shape), _MOST_DRAWN), np.float32)
        return np.resize(values.astype(dtype), shape)

    def operand(self, dtype: DType, *shape: int) -> np.ndarray:
        """As `normal`, but int8 fills its range."""
        return self.random.integers(-128, 128, shape, np.int8) if dtype == np.int8 else self.normal(dtype, *shape)


@attrs.frozen
class Case:
    name: str
    make: Callable[[Inputs], Call]
    is_timed: bool = False
    peer: str | None = None  # the function of `peers` that does the same work in PyTorch
    may_be_refused: bool = False  # a SpecError then skips it

    @classmethod
    def of(cls, name: str, make: Callable[..., Call], /, *args: object) -> Self:
        """`make` takes these arguments, and then the `Inputs`."""
        return cls(name, functools.partial(make, *args))

    def timed(self, peer: str | None = None, *, when: bool = True) -> Self:
        return attrs.evolve(self, is_timed=when, peer=peer)


def float8_types(target: pt.Target) -> list[DType]:
    """Those that the target multiplies, e4m3 first."""
    return [dtype for dtype in FLOAT8 if dtype in target.operand_dtypes]


def unrounded_int8(values: np.ndarray) -> np.ndarray:
    """The codes of each row. A spec's reference rounds them, but near a tie either neighbour is right."""
    return 127 * values / abs(values).max(-1, keepdims=True)
