"""How the weights' gradient is dealt to blocks and their threads.

A *bundle* is one or more neighbouring groups, multiplied as if they were one dense group. Products of one group's
channel with another's filter are dropped, so nothing of one group reaches another.

A block has a *box* of the result: some bundles, some of their channels and filters, and some taps. It sums that box
over its *part* of the output's positions, a *tile* of them at a time. Within the block, the box is cut into *tasks*,
and each of several *teams* does all the tasks for a share of the tile. A task is a thread's, or on the matrix units a
warp's.

Positions always have four axes here: image, depth, height and width.
"""

import functools
import math
from typing import NamedTuple

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.conv.shapes import Axis, Convolution

PIECE_BYTES = 16  # what a thread brings to LDS at once
LEAST_COPY_BYTES = 4  # of an asynchronous copy
MATRIX_ROWS = 16
_MOST_UNROLLED_RUNS = 8
_REGISTERS_IN_FLIGHT = 32  # of each thread, where loads pass through them
_MOST_ACCESSES = 16  # that are spelt out, where they do not
_NO_AXIS = Axis(size=1, taps=1, stride=1, dilation=1, left=0, right=0)


def four_axes(conv: Convolution) -> tuple[Axis, ...]:
    """The images' comes with a size of 1, as only the call knows it."""
    return (_NO_AXIS,) * (4 - len(conv.space)) + conv.space


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def power_of_two_from(number: int) -> int:
    return 1 << (number - 1).bit_length()


class Halo(NamedTuple):
    """The inputs that a tile meets along one axis. In LDS, output `o` meets `o * stride + tap * dilation`."""

    length: int
    step: int  # between the inputs that are neighbours in LDS; those in between are never met
    stride: int
    dilation: int

    @classmethod
    def of(cls, axis: Axis, outputs: int, taps: int) -> "Halo":
        stride = axis.stride if outputs > 1 else 0
        dilation = axis.dilation if taps > 1 else 0
        step = math.gcd(stride, dilation) or 1
        length = ((outputs - 1) * stride + (taps - 1) * dilation) // step + 1
        return cls(length, step, stride // step, dilation // step)


class Side(NamedTuple):
    """The channels of x, or the filters of dy."""

    in_bundle: int
    in_box: int  # of each bundle
    in_task: int
    bundles: int  # in a box
    itemsize: int
    is_channels_last: bool

    @property
    def boxes(self) -> int:
        return -(-self.in_bundle // self.in_box)

    @property
    def tasks(self) -> int:
        return self.in_box // self.in_task

    @property
    def is_one_run(self) -> bool:
        """Whether a box's are neighbours in the array."""
        return self.bundles == 1 or self.in_box == self.in_bundle

    @property
    def piece(self) -> int:
        """Those that a thread brings to LDS together."""
        most = PIECE_BYTES // self.itemsize
        if self.is_one_run:
            return min(most, power_of_two_from(self.bundles * self.in_box))
        return math.gcd(most, self.in_box)

    @property
    def pieces(self) -> int:
        """In a pixel."""
        return -(-self.bundles * self.in_box // self.piece)


class Copying(NamedTuple):
    """A thread brings the same piece of several pixels, which lie evenly along an axis. So it finds one address."""

    axis: int
    together: int
    counts: tuple[int, ...]  # the first pixels along each axis, which are also the step to the next
    rounds: int
    instructions: int  # for each thread, roughly


class Tiling(NamedTuple):
    """The numbers of the field `direct_tile`."""

    on_matrix_units: bool
    bundle: int  # groups
    bundles: int  # in a box
    channels: int  # of a bundle, in a box
    filters: int
    task_channels: int
    task_filters: int
    taps: tuple[int, ...]  # in a box, along the four axes
    tile: tuple[int, ...]
    patch: tuple[int, ...]  # the rows and columns of outputs that a thread multiplies at once
    teams: int
    stages: int
    parts: int

    def numbers(self, rank: int) -> tuple[int, ...]:
        kind = 2 if self.on_matrix_units else 1
        box = (self.bundle, self.bundles, self.channels, self.filters, self.task_channels, self.task_filters)
        space = (*self.taps[-rank:], self.tile[0], *self.tile[-rank:], *self.patch)
        return (kind, *box, *space, self.teams, self.stages, self.parts)

    @classmethod
    def from_numbers(cls, numbers: tuple[int, ...], rank: int) -> "Tiling | None":
        if len(numbers) != 13 + 2 * rank or numbers[0] not in (1, 2):
            return None
        kind, bundle, bundles, channels, filters, task_channels, task_filters, *space, teams, stages, parts = numbers
        absent = (1,) * (3 - rank)
        taps = (1, *absent, *space[:rank])
        tile = (space[rank], *absent, *space[rank + 1 : -2])
        box = (bundle, bundles, channels, filters, task_channels, task_filters)
        return cls(kind == 2, *box, taps, tile, tuple(space[-2:]), teams, stages, parts)


class Problem(NamedTuple):
    """All that a tiling is chosen for, but the batch."""

    conv: Convolution
    dtype: lang.DType
    target: pt.Target
    # Of x and of dy: the bytes that an access is sure to move along the channels, or 0 if they are not the fastest.
    channel_vectors: tuple[int, int]
    precision: str  # "tf32" only if the target has it

    @property
    def matrix_shape(self) -> tuple[int, int, int] | None:
        """Of the instruction that multiplies bundles. Exact fp32 is left to the threads' own multiply-adds."""
        if self.dtype.itemsize == 4 and self.precision == "exact":
            return None
        return min(shape for shape in self.target.matrix_shapes(self.dtype, self.precision) if shape[0] == MATRIX_ROWS)


@attrs.frozen(slots=False)
class Layout:
    """What follows from a tiling."""

    problem: Problem
    tiling: Tiling

    @functools.cached_property
    def axes(self) -> tuple[Axis, ...]:
        return four_axes(self.problem.conv)

    @functools.cached_property
    def halos(self) -> list[Halo]:
        return [Halo.of(*each) for each in zip(self.axes, self.tiling.tile, self.tiling.taps)]

    @functools.cached_property
    def sides(self) -> tuple[Side, Side]:
        """The channels and the filters."""
        (conv, dtype, _, vectors, _), tiling = self.problem, self.tiling
        channels = (tiling.bundle * conv.channels, tiling.channels, tiling.task_channels)
        filters = (tiling.bundle * conv.filters, tiling.filters, tiling.task_filters)
        return (
            Side(*channels, tiling.bundles, dtype.itemsize, vectors[0] > 0),
            Side(*filters, tiling.bundles, dtype.itemsize, vectors[1] > 0),
        )

    @property
    def task_counts(self) -> tuple[int, int, int]:
        """Along the bundles, the filters and the channels."""
        channels, filters = self.sides
        return self.tiling.bundles, filters.tasks, channels.tasks

    @functools.cached_property
    def tasks(self) -> int:
        return math.prod(self.task_counts)

    @functools.cached_property
    def warps(self) -> int:
        workers = self.tasks * self.tiling.teams
        return workers if self.tiling.on_matrix_units else -(-workers // self.problem.target.warp_size)

    @functools.cached_property
    def box_counts(self) -> tuple[int, ...]:
        """Along the bundles, the filters, the channels and each axis's taps."""
        channels, filters = self.sides
        bundles = -(-self.problem.conv.groups // (self.tiling.bundle * self.tiling.bundles))
        taps = [-(-axis.taps // count) for axis, count in zip(self.axes, self.tiling.taps)]
        return bundles, filters.boxes, channels.boxes, *taps

    @functools.cached_property
    def tile_counts(self) -> list[int]:
        """Along each axis, for as many images as a tile has."""
        return [-(-axis.outputs // length) for axis, length in zip(self.axes, self.tiling.tile)]

    @functools.cached_property
    def matrix(self) -> tuple[int, int, int]:
        """A warp's product: its rows are (tap, channel), its columns filters, and its depth positions."""
        shape = self.problem.matrix_shape
        assert shape is not None
        rows = round_up(math.prod(self.tiling.taps) * self.tiling.task_channels, MATRIX_ROWS)
        return rows, self.tiling.task_filters, shape[2]

    @property
    def threads(self) -> int:
        return self.warps * self.problem.target.warp_size

    @functools.cached_property
    def lengths(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of a tile of x and of dy."""
        return tuple(halo.length for halo in self.halos), self.tiling.tile

    @functools.cached_property
    def pixels(self) -> tuple[int, int]:
        """Of x and of dy, in LDS. The matrix units need a pixel of zeros after x's, and whole steps of dy's."""
        of_x, of_dy = map(math.prod, self.lengths)
        return (of_x + 1, round_up(of_dy, self.matrix[2])) if self.tiling.on_matrix_units else (of_x, of_dy)

    def pitch(self, side: Side) -> int:
        """The elements between pixels in LDS. An odd count of pieces spreads neighbouring pixels over the banks."""
        if self.tiling.on_matrix_units:  # which read 8 channels of a pixel at once
            return (side.bundles * side.in_box // 8 | 1) * 8
        return (side.pieces if side.is_channels_last else side.pieces | 1) * side.piece

    @property
    def task_sums(self) -> int:
        return math.prod(self.tiling.taps) * self.tiling.task_channels * self.tiling.task_filters

    @functools.cached_property
    def lds_bytes(self) -> int:
        sizes = [pixels * self.pitch(side) * side.itemsize for pixels, side in zip(self.pixels, self.sides)]
        stages = self.tiling.stages * sum(round_up(size, PIECE_BYTES) for size in sizes)
        if self.tiling.on_matrix_units:
            return stages
        return max(stages, 4 * self.threads * (self.task_sums | 1))

    def copy_bytes(self, operand: int) -> int:
        """What one access to x (0) or to dy (1) moves."""
        side, vector = self.sides[operand], self.problem.channel_vectors[operand]
        counts = self.box_counts
        steps = [side.piece, self.problem.conv.groups * side.in_bundle // self.tiling.bundle]
        if side.boxes > 1:
            steps.append(side.in_box)
        if not side.is_one_run:
            steps.append(side.in_bundle)
        elif counts[0] > 1:
            steps.append(side.bundles * side.in_bundle)
        return math.gcd(vector or side.itemsize, math.gcd(*steps) * side.itemsize)

    @functools.cached_property
    def copies_asynchronously(self) -> bool:
        """AMD's copies must land side by side, which a halo's do not."""
        is_nvidia = self.problem.target.vendor == "nvidia"
        return is_nvidia and min(self.copy_bytes(0), self.copy_bytes(1)) >= LEAST_COPY_BYTES

    @property
    def loads_ahead(self) -> bool:
        """On AMD a thread's few runs are unrolled, so that a pass can load the next tile during this one's products."""
        return self.problem.target.vendor == "amd" and sum(each.rounds for each in self.copying) <= _MOST_UNROLLED_RUNS

    @functools.cached_property
    def copying(self) -> tuple[Copying, Copying]:
        return self._copying(0), self._copying(1)

    def _copying(self, operand: int) -> Copying:
        side, lengths = self.sides[operand], self.lengths[operand]
        axis = max(range(3), key=lengths.__getitem__)
        if lengths[axis] < 3 and lengths[3] >= 64:
            axis = 3
        nbytes, width = side.piece * side.itemsize, self.copy_bytes(operand)
        if self.copies_asynchronously:
            most, each = _MOST_ACCESSES * width // nbytes, 8 + 6 * nbytes // width
        else:
            most, each = _REGISTERS_IN_FLIGHT * min(4, width) // nbytes, 8 + 3 * nbytes // width
        across = math.prod(lengths) // lengths[axis] * side.pieces

        def taking(together: int) -> Copying:
            counts = (*lengths[:axis], -(-lengths[axis] // together), *lengths[axis + 1 :])
            rounds = -(-across * counts[axis] // self.threads)
            return Copying(axis, together, counts, rounds, rounds * (40 + together * each))

        return min(map(taking, range(1, min(most, 16, lengths[axis]) + 1)), key=lambda copying: copying.instructions)
