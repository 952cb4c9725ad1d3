"""Makes `fork` wait for compiles in other threads.

A child has only the thread that forked. Whatever the others held stays held in it for ever: a lock inside NVRTC, a
half-imported module, or the end of a pipe whose closing the parent waits for.
"""

import contextlib
import os
import threading
from collections.abc import Iterator

_entrance = threading.Lock()
_running: set[threading.Lock] = set()


@contextlib.contextmanager
def delaying_fork() -> Iterator[None]:
    """Any number of threads may be inside at once. It must not be nested."""
    busy = threading.Lock()
    with busy:
        try:
            with _entrance:
                _running.add(busy)
            yield
        finally:
            _running.discard(busy)


def _drain() -> None:
    _entrance.acquire()
    for busy in _running.copy():
        with busy:
            pass


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(before=_drain, after_in_parent=_entrance.release, after_in_child=_entrance.release)
