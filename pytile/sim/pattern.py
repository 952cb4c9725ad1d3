"""The offsets that one execution of a load or a store touches. Many executions share one, from different bases."""

import functools
from typing import NamedTuple

import numpy as np

from pytile.core.index import Evaluated
from pytile.ir.values import Access
from pytile.sim.threads import Threads


class Places(NamedTuple):
    """Where each [thread, slot] of an atomic points, even those that are not used."""

    memory: object  # equal for the accesses to one array, or to one block's buffer
    offsets: np.ndarray
    used: np.ndarray


class Pattern:
    """`offsets` counts elements from a base that it does not know. It and `used` are [thread, vector]."""

    def __init__(self, threads: Threads, access: Access, offsets: Evaluated, mask: Evaluated) -> None:
        shape = (threads.size, access.count)
        self.offsets = np.broadcast_to(offsets, shape)
        self.used = np.broadcast_to(threads.active.mask[:, None] & (mask != 0), shape)
        self.used_unless_all = None if self.used.all() else self.used
        self.width = access.width
        self.first_thread = threads.first_thread

        live = self.offsets[self.used]
        self.is_empty = not live.size
        self.lowest = int(live.min()) if live.size else 0
        self.span = int(live.max()) + self.width - self.lowest if live.size else 0
        self.is_aligned_with_lowest = not ((live - self.lowest) % self.width).any()
        # Counted from the lowest, and 0 where nothing is touched.
        self.vectors = np.where(self.used, (self.offsets - self.lowest) // self.width, 0)

    @functools.cached_property
    def element_offsets(self) -> np.ndarray:
        """Of every element that is touched."""
        return (self.offsets[self.used][:, None] + np.arange(self.width)).ravel()

    @functools.cached_property
    def element_threads(self) -> np.ndarray:
        """The thread that touches each of `element_offsets`, numbered in the block."""
        return np.repeat(np.nonzero(self.used)[0] + self.first_thread, self.width)
