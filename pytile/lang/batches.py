"""An epilogue's function is written for one matrix, and its reference runs on the whole result at once.

That is the same unless the function looks across elements, where an axis's number or a shape would mean something else.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_is_batch: ContextVar[bool] = ContextVar("pytile_batch", default=False)


class LooksAcrossError(BaseException):
    """The function has to be called for each matrix by itself. The user's `except Exception` cannot catch it."""


@contextlib.contextmanager
def standing_for_a_batch() -> Iterator[None]:
    token = _is_batch.set(True)
    try:
        yield
    finally:
        _is_batch.reset(token)


def require_one_matrix() -> None:
    if _is_batch.get():
        raise LooksAcrossError
