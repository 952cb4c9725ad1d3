"""Runs the user's file for the `pytile` command, and tells its failures by the user's own lines."""

import contextlib
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import pytile as pt
from pytile.kernel.warning import is_library_file


def _is_users_file(filename: str) -> bool:
    return not filename.startswith("<") and not is_library_file(filename)  # "<string>" and the like have no text


def _users_traceback(error: BaseException, path: str) -> str | None:
    """As Python would print it, with only the user's own lines. None if they had no part in it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename == path or _is_users_file(frame.filename)]
    if not own and not isinstance(error, SyntaxError):
        return None
    return "".join([*traceback.format_list(own), *traceback.format_exception_only(error)]).rstrip()


@contextlib.contextmanager
def running(path: str) -> Iterator[None]:
    """The file's code runs when it is loaded and when its spec is traced. It sees none of our arguments."""
    ours = sys.argv
    sys.argv = [path]
    try:
        yield
    except SystemExit as error:
        advice = 'Put what it does as a script under `if __name__ == "__main__":`.'
        raise pt.SpecError(f"{path} exits:\n{_users_traceback(error, path)}\n{advice}") from error
    except Exception as error:
        if isinstance(error, BrokenPipeError) or (text := _users_traceback(error, path)) is None:
            raise
        raise pt.SpecError(f"{path} fails:\n{text}") from error
    finally:
        sys.argv = ours


def load(reference: str, target: str | None) -> pt.KernelSpec:
    path, _, name = reference.rpartition(":")
    if not Path(path).is_file():
        raise pt.SpecError(f"{reference!r} names no file; write FILE:SPEC, as in kernels.py:gemm.")
    sys.path.insert(0, str(Path(path).resolve().parent))  # as Python does for a script
    with contextlib.redirect_stdout(sys.stderr):
        specs = {key: value for key, value in runpy.run_path(path).items() if isinstance(value, pt.KernelSpec)}
    if name not in specs:
        raise pt.SpecError(f"{path} has no spec called {name!r}; it has {', '.join(specs) or 'none'}.")
    return specs[name].replace(target=target) if target else specs[name]
