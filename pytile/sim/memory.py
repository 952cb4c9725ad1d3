"""An array in global memory: its bounds, and which block wrote and read each element."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pytile.core.errors import OutOfBoundsError, RaceError, UninitializedError
from pytile.core.origin import Origin
from pytile.ir.values import Tensor

if TYPE_CHECKING:
    from pytile.sim.machine import Block


class Touch(NamedTuple):
    """One execution of an op. `threads[i]`, numbered in the block, touches element `base + offsets[i]`."""

    kind: str  # "reads", "writes" or "updates", which is atomic
    origin: Origin
    block: "Block"
    base: int
    offsets: np.ndarray
    threads: np.ndarray


class _Past(NamedTuple):
    """A touch, without keeping its block's LDS alive."""

    kind: str
    origin: Origin
    block_name: str
    warp_word: str
    lanes: int
    base: int
    offsets: np.ndarray
    threads: np.ndarray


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
        self.tracked = tensor.role != "input"
        # For each element, the number of the touch that last wrote it, and that first read it since.
        self._writer, self._reader = (np.zeros(self.count * self.tracked, np.uint32) for _ in range(2))
        self._past: list[Any] = [None]
        self._launch_start = 1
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

    def start_launch(self) -> None:
        self._launch_start = len(self._past)

    def check(self, touch: Touch) -> None:
        numbers = self.numbers(touch.base + touch.offsets)
        if numbers.size and numbers.min() < 0:
            at = int(numbers.argmin())
            raise OutOfBoundsError(
                f"{touch.origin}: {touch.block.who(int(touch.threads[at]))} {touch.kind} "
                f"{self.element_name(touch.base + int(touch.offsets[at]))}, outside its shape {self.array.shape}; mask "
                "the access (drop `in_bounds` or a pad flag of False), or mend the window's origin or the descriptor."
            )
        if self.tracked and numbers.size:
            self._track(touch, numbers)

    def _track(self, touch: Touch, numbers: np.ndarray) -> None:
        block = touch.block
        writers, readers = self._writer[numbers], self._reader[numbers]
        if touch.kind != "writes" and self.tensor.role != "update" and not writers.all():
            at = int(writers.argmin())
            raise UninitializedError(f"{self._describe(touch, at)}, which nothing has written; store to it first.")
        for earlier in (writers, *([readers] if touch.kind != "reads" else [])):
            if earlier.max() < self._launch_start:
                continue
            for number in np.unique(earlier[earlier >= self._launch_start]).tolist():
                past = self._past[number]
                again = past.kind == touch.kind == "writes"
                clash = earlier == number
                if past.block_name != str(block) and not past.kind == touch.kind == "updates":
                    advice = "blocks run in any order, so give each element to one block, or use atomics"
                elif again and (clash := clash & (readers == 0)).any():
                    advice = "write each element once; check the window's moves and the distribution"
                else:
                    continue
                raise self._race(touch, int(clash.argmax()), past, advice)
        number = len(self._past)
        self._past.append(_Past(touch.kind, touch.origin, str(block), block.warp_word, block.lanes, *touch[3:]))
        if touch.kind == "reads":
            self._reader[numbers[readers < self._launch_start]] = number
            return
        if touch.kind == "writes":
            marks = np.arange(len(numbers), dtype=np.uint32)
            self._writer[numbers] = marks
            if (twice := self._writer[numbers] != marks).any():
                raise self._race(
                    touch, int(twice.argmax()), self._past[-1], "give each element to one thread", last=True
                )
        self._writer[numbers] = number
        if readers.any():
            self._reader[numbers] = 0

    def _describe(self, touch: Touch, at: int) -> str:
        element = self.element_name(touch.base + int(touch.offsets[at]))
        return f"{touch.origin}: {touch.block.who(int(touch.threads[at]))} {touch.kind} {element}"

    def _race(self, touch: Touch, at: int, past: _Past, advice: str, last: bool = False) -> RaceError:
        matches = np.flatnonzero(past.base + past.offsets == touch.base + touch.offsets[at])
        warp, lane = divmod(int(past.threads[matches[-1 if last else 0]]), past.lanes)
        return RaceError(
            f"{self._describe(touch, at)}, which {past.block_name}, {past.warp_word} {warp}, lane {lane} also "
            f"{past.kind} at {past.origin}; {advice}."
        )

    def check_all_written(self) -> None:
        if self.tensor.role != "output" or self._writer.all():
            return
        missed = self.by_coordinates(self._writer == 0)
        first = [int(index) for index in np.unravel_index(missed.argmax(), missed.shape)]
        last_store = next((f"{past.origin}: " for past in self._past[:0:-1] if past.kind == "writes"), "")
        raise UninitializedError(
            f"{last_store}{int(missed.sum())} of the {missed.size} elements of {self.name} are never written, the "
            f"first being {self.name}{first}; check the grid, the partitioner and the windows' moves."
        )
