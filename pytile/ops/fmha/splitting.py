"""Into how many blocks each tile's steps are cut, where whole tiles would leave compute units idle."""

from typing import NamedTuple

MOST_SPLITS = 128
# Few enough that a growing cache needs few kernels.
_CHOICES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, MOST_SPLITS)
# These count in columns of scores, and are rough.
_START = 64  # for a block to fill its pipeline
_JOIN = 256  # for the launch that adds the parts up
_PER_PARTIAL_ROW = 4  # to write a row of float32 sums, and read it again


class Load(NamedTuple):
    """A launch's work, before it is split."""

    items: int
    columns: int  # of the longest
    rows: int  # of each, that hold results
    room: int  # for so many blocks at once
    mean_share: float  # of the longest item's columns, that the items have on average
    least_wave: float  # of a full wave's time, that the emptiest takes. A block that has fewer neighbours runs faster


def _time(load: Load, splits: int) -> float:
    fixed = _START + (_PER_PARTIAL_ROW * load.rows if splits > 1 else 0)
    longest, blocks = load.columns / splits + fixed, load.items * splits
    if load.mean_share < 1:  # the longest start first, and the others fill the gaps
        busy = blocks * (load.mean_share * load.columns / splits + fixed) / load.room
        time = max(busy, load.least_wave * longest)
    else:
        waves, left = divmod(blocks, load.room)
        time = longest * (waves + (max(left / load.room, load.least_wave) if left else 0))
    return time + (_JOIN if splits > 1 else 0)


def choose_splits(load: Load) -> int:
    """The fewest that come near the best, since the model is rough."""
    times = {splits: _time(load, splits) for splits in _CHOICES}
    return next(splits for splits, time in times.items() if time <= 1.05 * min(times.values()))
