"""An array in global memory: its bounds, and the checks of each access to it."""

import math
from typing import Any

import numpy as np

from pytile.core.errors import OutOfBoundsError, RaceError, UninitializedError
from pytile.ir.values import Tensor
from pytile.sim.history import History
from pytile.sim.touch import MEANS, Touch


class GlobalMemory:
    def __init__(self, tensor: Tensor, array: np.ndarray) -> None:
        self.tensor, self.array, self.name = tensor, array, tensor.name
        itemsize = array.itemsize
        steps = [(abs(stride) // itemsize, n) for stride, n in zip(array.strides, array.shape) if n > 1 and stride]
        self._steps = sorted(steps, reverse=True)
        self.span = 1 + sum(step * (n - 1) for step, n in steps) if array.size else 0
        # The position of element [0, 0, ...] among the elements of the span.
        self.zero = sum(
            -stride // itemsize * (n - 1) for stride, n in zip(array.strides, array.shape) if stride < 0 < n
        )
        self._upwards: Any = (*(slice(None, None, -1 if stride < 0 else 1) for stride in array.strides), ...)
        lowest = array[self._upwards]
        self.flat = np.lib.stride_tricks.as_strided(lowest.view(f"u{itemsize}"), (self.span,), (itemsize,))
        self.address = lowest.ctypes.data
        reach = [1 + sum(step * (n - 1) for step, n in self._steps[at + 1 :]) for at in range(len(steps))]
        nested = all(step >= below for (step, _), below in zip(self._steps, reach))
        self.count = math.prod(n for _, n in steps) if nested and array.size else self.span
        self.has_gaps = self.count != self.span
        self.history = None if tensor.role == "input" else History(self.count)
        self._vectors: dict[int, tuple[np.ndarray, int]] = {}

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
        inside = (rest >= 0) & (rest < self.span)
        if not self.has_gaps:
            return np.where(inside, rest, -1)
        number = np.zeros_like(rest)
        for step, n in self._steps:
            digit, rest = np.divmod(rest, step)
            inside &= digit < n
            number = number * n + digit
        return np.where(inside & (rest == 0), number, -1)

    def by_coordinates(self, ranked: np.ndarray) -> np.ndarray:
        """Views values that are listed in memory order with the array's own shape."""
        order = sorted(range(self.array.ndim), key=lambda axis: -abs(self.array.strides[axis]))
        shaped = ranked.reshape([self.array.shape[axis] for axis in order]).transpose(np.argsort(order))
        return shaped[self._upwards]

    def offset_of(self, coordinates: tuple[int, ...]) -> int:
        return sum(index * stride for index, stride in zip(coordinates, self.array.strides)) // self.array.itemsize

    def element_name(self, offset: int) -> str:
        rest, coordinates = offset + self.zero, [0] * self.array.ndim
        for axis in sorted(range(self.array.ndim), key=lambda axis: -abs(self.array.strides[axis])):
            stride, n = self.array.strides[axis] // self.array.itemsize, self.array.shape[axis]
            if n > 1 and stride:
                digit, rest = divmod(rest, abs(stride))
                coordinates[axis] = digit if stride > 0 else n - 1 - digit
        return f"{self.name}{coordinates}" if rest == 0 else f"offset {offset} of {self.name}"

    @property
    def place(self) -> tuple[object, ...]:
        """Equal for arrays with the very same elements, such as an input and an output that is computed in place."""
        return self.address, self.array.itemsize, self.span, *self._steps

    def check(self, touch: Touch) -> None:
        numbers = self.numbers(touch.base + touch.offsets)
        if numbers.size and numbers.min() < 0:
            at = int(numbers.argmin())
            raise OutOfBoundsError(
                f"{touch.origin}: {touch.block.who(int(touch.threads[at]))} {touch.kind} "
                f"{self.element_name(touch.base + int(touch.offsets[at]))}, outside its shape {self.array.shape}; mask "
                "the access (drop `in_bounds` or a pad flag of False), or mend the window's origin or the descriptor."
            )
        if self.history is None or not numbers.size:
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
        raise UninitializedError(
            f"{f'{store}: ' if store else ''}{int(missed.sum())} of the {missed.size} elements of {self.name} are "
            f"never written, the first being {self.name}{first}; check the grid, the partitioner and the windows' "
            "moves."
        )
