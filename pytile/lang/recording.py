"""How the language's functions tell `lang.vjp` that they were called. Outside it, they only look at a variable."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Protocol, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., object])


class Tape(Protocol):
    def call(self, function: Callable[..., object], arguments: Sequence[object], options: dict[str, object]) -> object:
        """Calls a function of the language, and notes that it has."""

    def note_step(self, function: str, operands: Sequence[object], result: object) -> None:
        """The last op computed one of the IR's functions, element by element."""


class StandIn:
    """What a function that is being differentiated gets in place of an array. Typed arrays defer to it."""


_tape: ContextVar[Tape | None] = ContextVar("pytile_tape", default=None)


def current_tape() -> Tape | None:
    return _tape.get()


@contextlib.contextmanager
def recording_on(tape: Tape | None) -> Iterator[None]:
    token = _tape.set(tape)
    try:
        yield
    finally:
        _tape.reset(token)


def recorded(function: _Function) -> _Function:
    """`lang.vjp` takes the function as a whole: by the rule of its name in slopes.py, or else as one to refuse."""

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        tape = _tape.get()
        if tape is None:
            return function(*args, **kwargs)
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        return tape.call(function, bound.args, bound.kwargs)

    return cast(_Function, call)
