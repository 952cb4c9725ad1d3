"""Warns at the user's own line."""

import functools
import os
import sys
import sysconfig
import types
import warnings

from pytile.core.origin import PACKAGE


@functools.lru_cache(maxsize=256)
def is_library_file(filename: str) -> bool:
    installed = (sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
    return filename.startswith((PACKAGE, "<frozen", "<attrs generated", *installed))


def warn_at_users_line(text: str) -> None:
    frame: types.FrameType | None = sys._getframe()
    level = 1
    # A registered op is called through PyTorch.
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in ("pytile", "torch", "contextlib"):
        frame = frame.f_back
        level += 1
    warnings.warn(text, stacklevel=level)


def warn_of_retracing(kernel: str, cause: str) -> None:
    warn_at_users_line(
        f"{kernel} is traced again at every call, which takes milliseconds: {cause}. Pass the value as an argument, "
        "or copy it to a plain variable outside the function; or call a plan, from spec.plan(...), which keeps the "
        "meaning that it was made with."
    )
