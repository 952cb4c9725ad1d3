"""What a pipeline promises: that K may be split, which adds up runs over parts of it, and that it applies scales."""

from pytile.gemm import answers
from pytile.gemm.partitioners import StreamKTilePartitioner, TilePartitioner
from pytile.gemm.pipelines.base import GemmPipeline

# These only advise the choice of open fields, and take no part in what the kernel computes.
_ADVICE = {
    "choose_band_rows",
    "choose_blocks_per_cu",
    "choose_traits",
    "estimate_cycles",
    "estimate_lds_bytes",
    "estimate_spare_registers",
    "list_candidates",
    "list_refinements",
    "list_refusals",
}


def _replaces_the_kernel_of_its_promiser(pipeline: GemmPipeline, promise: str) -> bool:
    if promise in getattr(pipeline, "__dict__", ()):
        return False
    classes = type(pipeline).__mro__
    promiser = next(kind for kind in classes if promise in vars(kind))
    added = [name for kind in classes if kind not in promiser.__mro__ for name in vars(kind) if name not in _ADVICE]
    # Of the special names, which every class has some of, only `__call__` takes part in the main loop.
    return any(hasattr(promiser, name) and (name == "__call__" or not name.startswith("__")) for name in added)


def sums_over_k(pipeline: GemmPipeline | None) -> bool | None:
    """What the pipeline promises. A subclass that replaces a part of its base's kernel does not inherit a True."""
    if pipeline is None:
        return True
    promise = answers.promise_to_sum(pipeline)
    return None if promise and _replaces_the_kernel_of_its_promiser(pipeline, "sums_over_k") else promise


def applies_scales(pipeline: GemmPipeline | None) -> bool:
    """Likewise."""
    if pipeline is None:
        return True
    return pipeline.applies_scales is True and not _replaces_the_kernel_of_its_promiser(pipeline, "applies_scales")


def why_unsplittable(
    pipeline: GemmPipeline | None, split_k: int | None, partitioner: TilePartitioner | None
) -> list[str]:
    if sums_over_k(pipeline) is not False:
        return []
    asked = [f"split_k={split_k}"] if split_k not in (None, 1) else []
    if isinstance(partitioner, StreamKTilePartitioner):
        asked.append(type(partitioner).__name__)
    name = type(pipeline).__name__
    return [f"{what} adds up results over parts of K, but {name} sets sums_over_k = False." for what in asked]
