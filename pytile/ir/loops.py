"""What the limits of a run-time loop tell about its rounds."""

import math

from pytile.core.index import Index, bounds, ceil_div, multiple_of, same
from pytile.ir import ops

ENDLESS = 2**48  # rounds, which no GPU lives to count: the limit of a loop that only its condition ends


def is_while_loop(op: ops.Op) -> bool:
    """Whether only its condition ends it. A `lang.range` with an exit is a `While` too."""
    return isinstance(op, ops.While) and same(op.stop, ENDLESS)


def variable_facts(start: Index, stop: Index, step: Index) -> tuple[int, int, int]:
    """The least and the greatest value of the loop's variable, and a number that divides each."""
    first_lo, first_hi = bounds(start)
    stop_lo, stop_hi = bounds(stop)
    least_step, most_step = bounds(step)
    lo = min(first_lo, stop_lo + 1) if least_step < 0 else first_lo
    highest_going_up = stop_hi - 1 if most_step > 0 else lo
    highest_going_down = first_hi if least_step < 0 else lo
    return lo, max(lo, highest_going_up, highest_going_down), math.gcd(multiple_of(start), multiple_of(step))


def rounds(start: Index, stop: Index, step: Index) -> tuple[int, int]:
    """The fewest and the most."""
    least_way, most_way = bounds(stop - start)
    least_step, most_step = bounds(step)
    if most_step < 0:
        least_way, most_way = -most_way, -least_way
        least_step, most_step = -most_step, -least_step
    if least_step <= 0:
        return 0, max(abs(least_way), abs(most_way))
    return max(0, ceil_div(least_way, most_step)), max(0, ceil_div(most_way, least_step))
