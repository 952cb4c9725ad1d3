"""The order in which Hopper's pipeline walks the K of a convolution, which is [tap, channel].

Each tap reads much the same pixels again. With many channels, a wave's pixels have left L2 before the next tap wants
them, so that memory is read once for each tap. So the steps go through all the taps of a few channels first.
"""

from pytile import lang
from pytile.gemm.problem import GemmProblem

_MANY_CHANNEL_BYTES = 768  # with which a wave of the tallest tiles outgrows an H100's L2


def taps_walked_first(problem: GemmProblem, depth: int) -> int:
    """For K tiles of this depth. It is 1 where they are taken as they lie."""
    k, channels = problem.a.shape[2], problem.run_length("k")
    if problem.is_grouped or lang.strided_axes(problem.a) is not None or not isinstance(k, int) or channels is None:
        return 1
    has_many = channels * problem.a.dtype.itemsize >= _MANY_CHANNEL_BYTES
    return max(1, k // channels) if has_many and channels % depth == 0 and k % channels == 0 else 1


def in_walking_order(window: lang.TileWindow, taps: int) -> lang.TileWindow:
    """The K tile that is taken in place of this one."""
    if taps == 1:
        return window
    batch, top, left = window.origin
    depth = window.lengths[1]
    channels = window.view.shape[2] // taps
    number = left // depth
    return lang.make_tile_window(
        window.view, window.lengths, (batch, top, number % taps * channels + number // taps * depth)
    )
