"""Finds good tilings. From a plausible one, it changes one setting at a time for as long as the estimate falls."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence

from pytile.ops.conv.weights import cost
from pytile.ops.conv.weights.rules import why_unfit
from pytile.ops.conv.weights.tiling import Halo, Layout, Problem, Tiling, four_axes, round_up

_OFFERS = 6  # of each kind
# That a thread's code spells out. It bounds the time to compile, and on AMD the registers.
_MOST_PRODUCTS = {"nvidia": 1600, "amd": 500}
_MOST_ROW_PRODUCTS = 256  # of a row of taps with one output, which bounds the time to trace
_MOST_FRAGMENTS = 32  # of a warp's rows
_SWEEPS = 3
Settings = Mapping[str, int]


def _even_share(whole: int, most: int, step: int = 1) -> int:
    """The least multiple of `step` that covers `whole` in as few pieces as `most` does."""
    pieces = -(-whole // max(step, most // step * step))
    return round_up(-(-whole // pieces), step)


def _shares(whole: int, limits: Iterable[int], step: int = 1) -> list[int]:
    return sorted({_even_share(whole, most, step) for most in limits})


def _options(problem: Problem, on_matrix_units: bool) -> dict[str, Sequence[int]]:
    """Each setting's values. Most are upper limits, so that they stay sensible when another setting changes."""
    conv, is_nvidia = problem.conv, problem.target.vendor == "nvidia"
    _, depth, height, width = four_axes(conv)
    options: dict[str, Sequence[int]] = {
        "box_width": (4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256),
        "tile_kib": (4, 8, 12, 16, 20, 24, 28, 36, 44, 56, 72, 110),
        "tile_width": _shares(width.outputs, (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)),
        "tile_depth": _shares(depth.outputs, (1, 2, 4, 8)),
        "threads": (64, 128, 192, 256, 384, 512) if is_nvidia else (64, 128, 256),
        "stages": (1, 2, 3) if is_nvidia else (1,),
        "taps_deep": _shares(depth.taps, (1, 3, 5)),
        "taps_high": _shares(height.taps, (1, 2, 3, 4, 8)),
        "taps_wide": _shares(width.taps, (1, 4, 8, 16, 32)),
        "box_channels": [most for most in (8, 16, 32, 64, 128) if most < 2 * conv.channels or most == 8],
        "box_filters": [most for most in (8, 16, 32, 64, 128) if most < 2 * conv.filters or most == 8],
    }
    if on_matrix_units:
        options["bundle"] = [count for count in (1, 2, 4, 8, 16) if (count // 2) * conv.channels < 16]
        return options | {"task_channels": (8, 16, 24, 32, 48, 64), "task_filters": (8, 16, 24, 32, 48, 64)}
    options["task_filters"] = _shares(conv.filters, (1, 2, 4, 8))
    options["patch_height"] = [count for count in range(1, 9) if height.outputs % count == 0]
    divisors = [count for count in range(4, 17) if width.outputs % count == 0]
    options["patch_width"] = sorted({*divisors, *_shares(width.outputs, (1, 2, 4, 6, 8, 12, 16, 24))})
    return options


def _tile(
    problem: Problem, settings: Settings, taps: Sequence[int], patch: Sequence[int], pixel: Sequence[int]
) -> tuple[int, ...]:
    """Rows, then planes and then images are added while they fit. `pixel` has the bytes of x's and of dy's."""
    axes = four_axes(problem.conv)
    steps = (1, 1, *patch)
    tile = [1, settings["tile_depth"], patch[0], _even_share(axes[3].outputs, settings["tile_width"] + 1, patch[1])]
    ends = (settings["batch"], *(axis.outputs for axis in axes[1:]))
    for at in (2, 1, 0):
        others = [axis for axis in range(4) if axis != at]
        of_x = pixel[0] * math.prod(Halo.of(axes[axis], tile[axis], taps[axis]).length for axis in others)
        of_dy = pixel[1] * math.prod(tile[axis] for axis in others)
        halo = Halo.of(axes[at], 2, taps[at])
        room = 1024 * settings["tile_kib"] - of_x * (halo.length - 2 * halo.stride)
        fitting = max(tile[at], room // (of_x * halo.stride + of_dy))
        tile[at] = _even_share(ends[at], fitting, steps[at])
        if tile[at] < ends[at]:
            break
    return tuple(tile)


def _layout(problem: Problem, on_matrix_units: bool, settings: Settings) -> Layout | None:
    conv, target, itemsize = problem.conv, problem.target, problem.dtype.itemsize
    taps = (1, settings["taps_deep"], settings["taps_high"], settings["taps_wide"])

    # 1. The tasks and the box.
    if on_matrix_units:
        shape = problem.matrix_shape
        assert shape is not None
        bundle, patch = min(settings["bundle"], conv.groups), (1, 1)
        task_channels = _even_share(bundle * conv.channels, settings["task_channels"], 8)
        task_filters = _even_share(bundle * conv.filters, settings["task_filters"], shape[1])
        if math.prod(taps) * task_channels > 16 * _MOST_FRAGMENTS:
            return None
    else:
        bundle, patch = 1, (settings["patch_height"], settings["patch_width"])
        task_channels, task_filters = 1, settings["task_filters"]
        spelt = patch[0] * (patch[1] + conv.space[-1].outputs % patch[1]) * taps[1] * taps[2]
        if spelt > _MOST_ROW_PRODUCTS or spelt * taps[3] * task_filters > _MOST_PRODUCTS[target.vendor]:
            return None
    channels = _even_share(bundle * conv.channels, max(bundle * settings["box_channels"], 1), task_channels)
    filters = _even_share(bundle * conv.filters, max(bundle * settings["box_filters"], 1), task_filters)
    bundles = min(-(-conv.groups // bundle), max(1, settings["box_width"] // channels))

    # 2. The tile, and as many teams as take equal shares of it.
    tile = _tile(problem, settings, taps, patch, (bundles * channels * itemsize, bundles * filters * itemsize))
    tasks = bundles * (channels // task_channels) * (filters // task_filters)
    workers = settings["threads"] // target.warp_size if on_matrix_units else settings["threads"]
    shares = -(-math.prod(tile) // (16 if on_matrix_units else math.prod(patch)))
    teams = _even_share(shares, workers // tasks)
    box = (bundle, bundles, channels, filters, task_channels, task_filters)
    tiling = Tiling(on_matrix_units, *box, taps, tile, patch, teams, settings["stages"], parts=1)
    layout = Layout(problem, tiling)
    if not layout.copies_asynchronously:
        layout = Layout(problem, tiling._replace(stages=1))
    if why_unfit(layout):
        return None

    # 3. Enough parts to fill the GPU once.
    tiles = -(-settings["batch"] // tile[0]) * math.prod(layout.tile_counts)
    room = target.compute_units * cost.resident_blocks(layout) // math.prod(layout.box_counts)
    return Layout(problem, layout.tiling._replace(parts=_even_share(tiles, room)))


_FIRST_GUESS = {
    "box_width": 32, "tile_kib": 28, "tile_width": 32, "tile_depth": 2, "threads": 256, "stages": 2,
    "taps_deep": 3, "taps_high": 8, "taps_wide": 8, "box_channels": 32, "box_filters": 32,
    "bundle": 8, "task_channels": 8, "task_filters": 1, "patch_height": 2, "patch_width": 8,
}  # fmt: skip
_SECOND_GUESS = {
    "box_width": 64, "tile_width": 16, "threads": 128, "task_channels": 16, "task_filters": 32, "patch_width": 16,
    "patch_height": 1,
}  # fmt: skip


def search(problem: Problem, batch: int, on_matrix_units: bool, **fixed: int) -> dict[Tiling, float]:
    """Each tiling that was met on the way, with its seconds."""
    options = _options(problem, on_matrix_units) | {name: [value] for name, value in fixed.items()}
    found: dict[Tiling, float] = {}

    @functools.cache
    def estimate(*values: int) -> float:
        layout = _layout(problem, on_matrix_units, {**dict(zip(options, values)), "batch": batch})
        if layout is None:
            return math.inf
        if layout.tiling not in found:
            found[layout.tiling] = cost.seconds(layout, batch)
        return found[layout.tiling]

    def descend(guess: Settings) -> None:
        best = [max([values[0], *(v for v in values if v <= guess[name])]) for name, values in options.items()]
        for _ in range(_SWEEPS):
            for at, values in enumerate(options.values()):
                others = ([*best[:at], value, *best[at + 1 :]] for value in values)
                best = min([best, *others], key=lambda settings: estimate(*settings))

    descend(_FIRST_GUESS)
    descend(_FIRST_GUESS | _SECOND_GUESS)
    if not found:
        descend(dict.fromkeys(options, 0))  # the smallest of everything always fits
    return found


@functools.lru_cache(maxsize=256)
def tilings(problem: Problem, batch: int) -> list[tuple[float, Tiling]]:
    """With their seconds, the fastest first."""
    kinds = (False, True) if problem.matrix_shape else (False,)
    best = []
    for on_matrix_units in kinds:
        found = search(problem, batch, on_matrix_units)
        best += sorted((seconds, tiling) for tiling, seconds in found.items())[:_OFFERS]
    return sorted(best)
