"""The rules that a tiling must keep. Each reason is in words that follow "but"."""

from pytile.ops.conv.weights import cost
from pytile.ops.conv.weights.tiling import LEAST_COPY_BYTES, Layout


def why_unfit(layout: Layout) -> str | None:
    tiling = layout.tiling
    if tiling.channels % tiling.task_channels or tiling.filters % tiling.task_filters:
        box, task = (tiling.channels, tiling.filters), (tiling.task_channels, tiling.task_filters)
        return f"a box's channels and filters, {box}, must be multiples of a task's, {task}"
    of_tasks = _why_not_for_warps(layout) if tiling.on_matrix_units else _why_not_for_threads(layout)
    return of_tasks or _why_only_one_stage(layout) or _why_too_large(layout)


def _why_not_for_warps(layout: Layout) -> str | None:
    target, tiling, shape = layout.problem.target, layout.tiling, layout.problem.matrix_shape
    if shape is None:
        cause = 'precision is not "tf32"' if target.has("tf32") else f"{target} has no tf32"
        return f"{layout.problem.dtype} is not multiplied on the matrix units, as {cause}, so kind must be 1"
    if tiling.task_channels % 8:
        return f"with kind 2, task_channels must be a multiple of 8, not {tiling.task_channels}"
    if tiling.task_filters % shape[1]:
        return f"with kind 2, task_filters must be a multiple of {shape[1]} on {target}, not {tiling.task_filters}"
    if tiling.patch != (1, 1):
        return f"with kind 2, the patch must be (1, 1), not {tiling.patch}"
    return None


def _why_not_for_threads(layout: Layout) -> str | None:
    tiling = layout.tiling
    tile, output = tiling.tile[2:], (layout.axes[2].outputs, layout.axes[3].outputs)
    if (tiling.bundle, tiling.task_channels) != (1, 1):
        return (
            "a thread takes one channel of one group, so bundle and task_channels must be 1, "
            f"not {tiling.bundle} and {tiling.task_channels}"
        )
    if tile[0] % tiling.patch[0] or tile[1] % tiling.patch[1]:
        return f"a tile's height and width, {tile}, must be multiples of a patch's, {tiling.patch}"
    if output[0] % tiling.patch[0] or tiling.patch[1] > output[1]:
        return (
            f"a patch's height, {tiling.patch[0]}, must divide dy's, {output[0]}, "
            f"and its width, {tiling.patch[1]}, may not pass dy's, {output[1]}"
        )
    return None


def _why_only_one_stage(layout: Layout) -> str | None:
    target, stages = layout.problem.target, layout.tiling.stages
    if stages == 1 or layout.copies_asynchronously:
        return None
    if target.vendor != "nvidia":
        return f"stages must be 1 on {target}, not {stages}"
    operand = 0 if layout.copy_bytes(0) < LEAST_COPY_BYTES else 1
    array, field = [("x", "channels"), ("dy", "filters")][operand]
    side = layout.sides[operand]
    if not side.is_channels_last:
        return f"{array} is not channels-last, so stages must be 1, not {stages}"
    return (
        f"{stages} stages need copies of {LEAST_COPY_BYTES} bytes or more, and {array} would be read "
        f"{layout.copy_bytes(operand)} at a time; its strides, its address, a bundle's {side.in_bundle} {field} and "
        f"a box's {side.in_box} must allow that, or stages must be 1"
    )


def _why_too_large(layout: Layout) -> str | None:
    target = layout.problem.target
    if layout.lds_bytes > target.lds_bytes:
        return (
            f"a block would need {layout.lds_bytes} bytes of LDS, and {target} has {target.lds_bytes}; "
            "take a smaller tile or box, or fewer stages"
        )
    if layout.threads > target.max_threads:
        return (
            f"{layout.tasks} tasks x {layout.tiling.teams} teams take {layout.threads} threads, and {target} allows "
            f"{target.max_threads}; take a smaller box or fewer teams"
        )
    needed, most = cost.registers(layout), cost.most_registers(target, layout.warps)
    if needed > most:
        return (
            f"a thread would need {needed} registers, and in a block of {layout.threads} threads it gets {most} on "
            f"{target}; take fewer taps, or a smaller task or patch"
        )
    return None
