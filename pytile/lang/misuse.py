"""Turns Python's own complaints about a use of the language into errors that name the user's line."""

import contextlib
import traceback
import types
from collections.abc import Iterator

from pytile.core.errors import PytileError, SpecError
from pytile.core.origin import Origin, is_machinery


class MisuseError(SpecError, TypeError):
    """Still a TypeError, for programs that catch one."""


def _is_ours(value: object) -> bool:
    module = value.__name__ if isinstance(value, types.ModuleType) else type(value).__module__
    return module.partition(".")[0] == "pytile"


@contextlib.contextmanager
def explaining_misuse() -> Iterator[None]:
    """Other exceptions of the user's own code pass unchanged."""
    try:
        yield
    except PytileError:
        raise
    except (TypeError, AttributeError, LookupError, ValueError, AssertionError, OverflowError) as error:
        frames = list(traceback.walk_tb(error.__traceback__))
        places = [(Origin(frame.f_code.co_filename, line), is_machinery(frame)) for frame, line in frames]
        users = [at for at, (place, is_hidden) in enumerate(places) if not place.is_built_in and not is_hidden]
        if not users:
            raise
        is_from_the_language = any(place.is_built_in for place, _ in places[users[-1] :])
        lacks_attribute = isinstance(error, AttributeError) and _is_ours(error.obj)
        if not (isinstance(error, TypeError) or is_from_the_language or lacks_attribute):
            raise
        raise (MisuseError if isinstance(error, TypeError) else SpecError)(
            f"{places[users[-1]][0]}: this line fails while the kernel is traced: {error}. Tiles, indices and windows "
            "have only the operators and the functions of pytile.lang; check the arguments against docs/lang.md."
        ) from error
