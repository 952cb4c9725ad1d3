"""An array in global memory: its bounds, and the checks of each access to it."""

import math
from typing import NamedTuple

import numpy as np

from pytile.core.errors import OutOfBoundsError, RaceError, UninitializedError
from pytile.ir.values import Tensor
from pytile.sim.history import History
from pytile.sim.touch import MEANS, Touch


class _Axis(NamedTuple):
    step: int  # elements, whichever way it runs
    length: int


def _span(axes: list[_Axis]) -> int:
    """The elements from the lowest that these axes reach to the highest, gaps included."""
    return 1 + sum(axis.step * (axis.length - 1) for axis in axes)


def _are_nested(axes: list[_Axis]) -> bool:
    """Whether each axis steps over all that the later ones reach, so that no two coordinates share an element."""
    return all(axis.step >= _span(axes[at + 1 :]) for at, axis in enumerate(axes))


class GlobalMemory:
    def __init__(self, tensor: Tensor, array: np.ndarray) -> None:
        self.tensor = tensor
        self.name = tensor.name
        self.array = array
        itemsize = array.itemsize
        # The axes that lead anywhere, outermost first. Strides are in bytes.
        moving = [(stride, length) for stride, length in zip(array.strides, array.shape) if stride and length > 1]
        self._axes = sorted((_Axis(abs(stride) // itemsize, length) for stride, length in moving), reverse=True)
        self.span = _span(self._axes) if array.size else 0
        # The position of element [0, 0, ...] in the span.
        self.zero = sum(-stride // itemsize * (length - 1) for stride, length in moving if stride < 0)
        # Of distinct elements.
        self.count = self.span
        if array.size and _are_nested(self._axes):
            self.count = math.prod(axis.length for axis in self._axes)
        self.has_gaps = self.count != self.span

        ascending = self._flipped(array)
        self.address = ascending.ctypes.data
        self.flat = np.lib.stride_tricks.as_strided(ascending.view(f"u{itemsize}"), (self.span,), (itemsize,))
        self.history = None if tensor.role == "input" else History(self.count)
        self._vectors: dict[int, tuple[np.ndarray, int]] = {}

    def _flipped(self, values: np.ndarray) -> np.ndarray:
        """A view in which the axes that run backwards in this array are reversed."""
        backwards = tuple(axis for axis, stride in enumerate(self.array.strides) if stride < 0)
        return np.flip(values, backwards) if backwards else values

    def _outermost_first(self) -> list[int]:
        return sorted(range(self.array.ndim), key=lambda axis: -abs(self.array.strides[axis]))

    def vectors(self, width: int) -> tuple[np.ndarray, int]:
        """The span as aligned vectors, and the position of the first."""
        if width not in self._vectors:
            itemsize = self.array.itemsize
            skip = -(self.address // itemsize) % width
            whole = max(0, self.span - skip) // width * width
            self._vectors[width] = self.flat[skip : skip + whole].view(f"V{width * itemsize}"), skip
        return self._vectors[width]

    def numbers(self, offsets: np.ndarray) -> np.ndarray:
        """Each element's rank in memory order; -1 outside the array or in its gaps."""
        rest = offsets + self.zero
        if (ranks := self._ranks_if_all_inside(rest)) is not None:
            return ranks
        inside = (rest >= 0) & (rest < self.span)
        if not self.has_gaps:
            return np.where(inside, rest, -1)
        number = np.zeros_like(rest)
        for step, length in self._axes:
            digit, rest = np.divmod(rest, step)
            inside &= digit < length
            number = number * length + digit
        return np.where(inside & (rest == 0), number, -1)

    def _ranks_if_all_inside(self, positions: np.ndarray) -> np.ndarray | None:
        """The common case of `numbers`, in fewer steps."""
        if not positions.size or positions.min() < 0 or positions.max() >= self.span:
            return None
        if not self.has_gaps:
            return positions
        if len(self._axes) != 2 or self._axes[1].step != 1:
            return None
        (step, _), (_, length) = self._axes
        rows = positions // step
        return positions - rows * (step - length) if (positions - rows * step).max() < length else None

    def by_coordinates(self, ranked: np.ndarray) -> np.ndarray:
        """Views values that are listed in memory order with the array's own shape."""
        order = self._outermost_first()
        shaped = ranked.reshape([self.array.shape[axis] for axis in order]).transpose(np.argsort(order))
        return self._flipped(shaped)

    def offset_of(self, coordinates: tuple[int, ...]) -> int:
        return sum(index * stride for index, stride in zip(coordinates, self.array.strides)) // self.array.itemsize

    def element_name(self, offset: int) -> str:
        rest = offset + self.zero
        coordinates = [0] * self.array.ndim
        for axis in self._outermost_first():
            stride = self.array.strides[axis] // self.array.itemsize
            length = self.array.shape[axis]
            if length > 1 and stride:
                digit, rest = divmod(rest, abs(stride))
                coordinates[axis] = digit if stride > 0 else length - 1 - digit
        return f"{self.name}{coordinates}" if rest == 0 else f"offset {offset} of {self.name}"

    @property
    def place(self) -> tuple[object, ...]:
        """Equal for arrays with the very same elements, such as an input and an output that is computed in place."""
        return self.address, self.array.itemsize, self.span, *self._axes

    def needs_check(self, lowest: int, span: int) -> bool:
        """Whether `check` could find fault with a touch of `span` elements from the position `lowest` on."""
        return self.history is not None or self.has_gaps or lowest < 0 or lowest + span > self.span

    def check(self, touch: Touch, needs_order: bool = True) -> None:
        numbers = self.numbers(touch.base + touch.offsets)
        if numbers.size and numbers.min() < 0:
            at = int(numbers.argmin())
            raise OutOfBoundsError(
                f"{touch.origin}: {touch.block.who(int(touch.threads[at]))} {touch.kind} "
                f"{self.element_name(touch.base + int(touch.offsets[at]))}, outside its shape {self.array.shape}; mask "
                "the access (drop `in_bounds` or a pad flag of False), or mend the window's origin or the descriptor."
            )
        if self.history is None or not numbers.size or not needs_order:
            return
        starts_empty = self.tensor.role in ("output", "workspace")
        if starts_empty and touch.kind != "writes" and (unwritten := self.history.unwritten(numbers)).any():
            at = int(unwritten.argmax())
            raise UninitializedError(f"{self._describe(touch, at)}, which nothing has written; store to it first.")
        if self.history.can_change and (clash := self.history.add(touch, numbers, written_once=starts_empty)):
            raise RaceError(f"{self._describe(touch, clash.at)}, which {clash.earlier}; {clash.advice}.")

    def _describe(self, touch: Touch, at: int) -> str:
        element = self.element_name(touch.base + int(touch.offsets[at]))
        return f"{touch.origin}: {touch.block.who(int(touch.threads[at]))} {touch.kind} {element}{MEANS[touch.means]}"

    def check_all_written(self) -> None:
        if self.tensor.role != "output" or self.history is None or self.history.is_all_written():
            return
        missed = self.by_coordinates(self.history.unwritten())
        first = [int(index) for index in np.unravel_index(missed.argmax(), missed.shape)]
        store = self.history.last_store()
        where = f"{store}: " if store else ""
        raise UninitializedError(
            f"{where}{int(missed.sum())} of the {missed.size} elements of {self.name} are never written, the first "
            f"being {self.name}{first}; check the grid, the partitioner and the windows' moves."
        )
