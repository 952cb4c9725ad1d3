"""Direct convolution in the manner of MIOpen's naive kernels: a thread for each result, which it sums in double.

It shares no index arithmetic with the implicit GEMMs, so it can check them on the device.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.lang import Index, TensorView, Tile
from pytile.ops.conv.shapes import Convolution

THREADS = 256
Pairs = Iterator[tuple[Tile, Tile]]  # of factors, which come inside run-time loops
Position = TypeVar("Position", Tile, Index)


def _digits(number: Position, lengths: Sequence[int]) -> list[Position]:
    """What is left over, then a digit for each length."""
    digits: list[Position] = []
    for length in reversed(lengths):
        rest = number // length
        digits.insert(0, number % length)
        number = rest
    digits.insert(0, number)
    return digits


def _inputs(conv: Convolution, outputs: Sequence[Tile | Index], taps: Sequence[Tile | Index]) -> list[Tile | Index]:
    return [at * axis.stride + tap * axis.dilation - axis.left for axis, at, tap in zip(conv.space, outputs, taps)]


def _each_tap(conv: Convolution) -> Iterator[list[Index]]:
    counts = [axis.taps for axis in conv.space]
    for tap in lang.range(math.prod(counts), name="tap"):
        yield _digits(tap, counts)[1:]


def forward(x: TensorView, w: TensorView, conv: Convolution, group: Index, row: Tile, k: Tile) -> Pairs:
    n, *outputs = _digits(row, [axis.outputs for axis in conv.space])
    for taps in _each_tap(conv):
        inputs = _inputs(conv, outputs, taps)
        for c in lang.range(conv.channels, name="channel"):
            yield (
                lang.gather(x, n, group * conv.channels + c, *inputs),
                lang.gather(w, group * conv.filters + k, c, *taps),
            )


def backward_data(dy: TensorView, w: TensorView, conv: Convolution, group: Index, row: Tile, c: Tile) -> Pairs:
    n, *inputs = _digits(row, [axis.size for axis in conv.space])
    for taps in _each_tap(conv):
        spread = [at + axis.left - tap * axis.dilation for axis, at, tap in zip(conv.space, inputs, taps)]
        outputs = [lang.where(at % axis.stride == 0, at // axis.stride, -1) for axis, at in zip(conv.space, spread)]
        for k in lang.range(group * conv.filters, (group + 1) * conv.filters, name="filter"):
            yield lang.gather(dy, n, k, *outputs), lang.gather(w, k, c, *taps)


def backward_weight(x: TensorView, dy: TensorView, conv: Convolution, group: Index, k: Tile, column: Tile) -> Pairs:
    _, *taps, c = _digits(column, [*(axis.taps for axis in conv.space), conv.channels])
    counts = [axis.outputs for axis in conv.space]
    for image in lang.range(x.shape[0], name="image"):
        for position in lang.range(math.prod(counts), name="position"):
            outputs = _digits(position, counts)[1:]
            pixel = lang.gather(x, image, group * conv.channels + c, *_inputs(conv, outputs, taps))
            yield pixel, lang.gather(dy, image, group * conv.filters + k, *outputs)


def trace(
    program: pt.ProgramTrace,
    name: str,
    problem: pt.GemmProblem,
    factors: Callable[[Index, Tile, Tile], Pairs],
    chain: ep.EpilogueChainer,
) -> None:
    """`factors` takes the group and the result's rows and columns. Of the problem, only the result is used."""
    groups, rows, columns = problem.out.shape
    width = min(32, 1 << (int(columns) - 1).bit_length())
    height = THREADS // width
    down, across = lang.ceil_div(rows, height), lang.ceil_div(columns, width)
    with program.launch(name, [groups * down * across], THREADS // program.target.warp_size):
        block = lang.block_id()
        group = lang.let("group", block // across // down)
        top = lang.let("top", block // across % down * height)
        left = lang.let("left", block % across * width)
        origin = (group, top, left)
        row, column = lang.tile_coordinates(lang.make_tile_window(problem.out, (height, width), origin))
        total = lang.make_tile(row.distribution or (), "float64", 0, "total")
        for one, other in factors(group, row, column):
            total += lang.cast_tile(one, "float64") * lang.cast_tile(other, "float64")
        sums = lang.cast_tile(total, "float32")
        problem.run_epilogue(chain, sums, origin, slice_lengths=(height, width), lds_is_idle=True)
    problem.finish_reductions(name)
