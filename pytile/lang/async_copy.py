"""Copies from global memory straight to LDS, which run while the threads go on."""

import math

import numpy as np

from pytile.core.index import Index, ceil_div, same
from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.ir.passes.vectorize import widest
from pytile.ir.values import Access, counted, slot_variable
from pytile.lang.control import thread_id
from pytile.lang.slicing import only_slots
from pytile.lang.sources import Elements, past_indirections
from pytile.lang.trace import emit, kernel, require
from pytile.lang.view import access_at, is_global, memory_of, start_of
from pytile.lang.window import TileWindow, chosen_distribution, shifted, window_access
from pytile.layout.distribution import TileDistribution
from pytile.targets.families import async_copy_sizes


def _self_inverse_order(window: TileWindow) -> str | None:
    """NumPy's order "C" or "F", if the window's layout permutes the elements in it, and doing so twice undoes that."""
    if window.lengths != window.view.shape or not all(same(at, 0) for at in window.origin):
        return None
    offsets = np.broadcast_to(window.view.descriptor.offset(*np.indices(window.lengths, sparse=True)), window.lengths)
    for order, flat in (("C", offsets.ravel()), ("F", offsets.T.ravel())):
        is_dense = flat.min() >= 0 and flat.max() < flat.size
        if is_dense and (flat[flat] == np.arange(flat.size)).all() and flat[:2].tolist() == [0, 1]:
            return order
    return None


def _in_lds_order(destination: TileWindow, source: TileWindow, order: str, nbytes: int) -> tuple[Access, Access]:
    """AMD puts a wave's vectors side by side in LDS, so the swizzle has to be applied to the source instead."""
    lengths = destination.lengths
    size = math.prod(lengths)
    width = max(1, nbytes // source.dtype.itemsize)
    threads = kernel().warps * kernel().target.warp_size
    count = ceil_div(size, threads * width) * width
    slot = counted(slot_variable(count))
    position = (slot // width * threads + thread_id()) * width + slot % width

    def unflattened(number: Index) -> list[Index]:
        faster = [lengths[at + 1 :] if order == "C" else lengths[:at] for at in range(len(lengths))]
        return [number // math.prod(axes) % length for axes, length in zip(faster, lengths)]

    element = unflattened(destination.view.descriptor.offset(*unflattened(position)))
    store = Access(memory_of(destination.view), start_of(destination.view) + position, position < size, count)
    threads_of_block = only_slots(chosen_distribution(source, None), count)
    view, own = past_indirections(
        source.view, Elements(shifted(source.origin, element), position < size, threads_of_block)
    )
    return store, access_at(view, own.coordinates, count, own.wanted)


def async_load_tile(destination: TileWindow, source: TileWindow, distribution: TileDistribution | None = None) -> None:
    """Starts a copy from global memory straight to LDS. Follow it with `commit_group` and `wait_group("copy")`.

    On AMD, leave the distribution out, and let the destination be a whole buffer or stage, packed or in an xor layout.
    """
    require("async_copy", "lang.async_load_tile")
    target = kernel().target
    chosen = chosen_distribution(source, distribution)
    store = window_access(destination, chosen, "store")
    load = window_access(source, chosen, "load")
    if is_global(destination.view) or not is_global(source.view) or destination.dtype != source.dtype:
        refuse(
            f"async_load_tile copies from global memory to LDS of one dtype, not {source.view} to {destination.view}."
        )
    if target.vendor == "amd" and distribution is None and (order := _self_inverse_order(destination)):
        for nbytes in async_copy_sizes(target.family):
            store, load = _in_lds_order(destination, source, order, nbytes)
            if widest(store, load, most_bytes=nbytes)[0].vector_bytes == nbytes:
                break
    emit(ops.AsyncCopy, store, load)
