"""How a block's threads share a matrix tile."""

from pytile import lang

THREADS = 256


def power_of_two(size: int) -> int:
    """The least that is no smaller."""
    return 1 << max(size - 1, 0).bit_length()


def vector_of(view: lang.TensorView, axis: int) -> int:
    """The elements that one access can move along an axis. More than 8 would take too many registers, once widened."""
    return min(lang.vector_bytes(view, axis) // view.dtype.itemsize, 8)


def spread(
    threads: tuple[int, int], repeats: tuple[int, int], vector: int, fast_axis: int, lanes: int
) -> lang.TileDistribution:
    """For each axis, so many threads take turns so many times. Along `fast_axis` they are neighbours, with vectors."""
    fast, slow = fast_axis, 1 - fast_axis
    fast_lanes = min(threads[fast], lanes)
    slow_lanes = lanes // fast_lanes
    factors = {
        fast: [repeats[fast], threads[fast] // fast_lanes, fast_lanes, vector],
        slow: [repeats[slow], threads[slow] // slow_lanes, slow_lanes],
    }
    warp, lane, slot = ([(slow + 1, minor), (fast + 1, minor)] for minor in (1, 2, 0))
    return lang.make_tile_distribution([factors[0], factors[1]], [warp, lane], [*slot, (fast + 1, 3)])


def along_vector(threads: int, run: int, lanes: int) -> lang.TileDistribution:
    """A vector of which each thread holds `run` neighbours."""
    return lang.make_tile_distribution([[threads // lanes, lanes, run]], [[(1, 0)], [(1, 1)]], [(1, 2)])


def row_numbers(distribution: lang.TileDistribution) -> lang.Tile:
    """A column that combines with the tiles of a distribution."""
    return lang.tile_coordinates(lang.make_tile(distribution.reduced(1), "int32", 0))[0]
