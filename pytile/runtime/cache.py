"""The disk cache of compiled kernels: one checksummed file for each key, published by rename, with no locks."""

import contextlib
import hashlib
import os
import re
import tempfile
import time
import warnings
from pathlib import Path

_DEFAULT_LIMIT_MB = 1024
_ENTRY = re.compile(r"[0-9a-f]{64}\.kernel")
_TEMPORARY = re.compile(r"[0-9a-f]{64}\.kernel\.\w+\.tmp")
_ABANDONED_SECONDS = 3600  # a temporary file this old belongs to a writer that was killed
_CHECKSUM_BYTES = 32
_warnings: dict[str, object] = {}


def cache_dir() -> Path:
    """PYTILE_CACHE_DIR, or else `pytile` in the user's cache directory. It may not exist yet."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("PYTILE_CACHE_DIR") or os.path.join(home, "pytile")))


def usage() -> tuple[int, int]:
    """The number of entries, and their bytes."""
    entries = _files(_ENTRY)
    return len(entries), sum(status.st_size for _, status in entries)


def clear() -> None:
    """Removes the entries, and nothing else that the directory holds."""
    for path, _ in _files(_ENTRY) + _files(_TEMPORARY):
        path.unlink(missing_ok=True)


def make_key(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def load(key: str) -> bytes | None:
    """What was stored under the key, or None if that is absent or damaged."""
    try:
        path = _private(cache_dir()) / f"{key}.kernel"
        content = path.read_bytes()
    except OSError:
        return None  # if the cache is unusable, the store that follows says so
    payload = content[_CHECKSUM_BYTES:]
    if content[:_CHECKSUM_BYTES] != _checksum(key, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by modification time, since many file systems keep no access time
    return payload


def store(key: str, payload: bytes) -> None:
    """Stores the payload, or warns once for each directory that it cannot."""
    directory = cache_dir()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(".tmp", f"{key}.kernel.", _private(directory))
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, payload) + payload)
            with contextlib.suppress(FileNotFoundError):  # another process cleared the cache meanwhile
                os.replace(temporary, directory / f"{key}.kernel")
        finally:
            Path(temporary).unlink(missing_ok=True)
        _evict()
    except OSError as error:
        _warn_once(
            str(directory),
            f"pytile cannot cache kernels in {directory} ({error.strerror or error}), so each process compiles its "
            "own; set PYTILE_CACHE_DIR to a writable directory of your own.",
        )


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _private(directory: Path) -> Path:
    """Entries are code that will run, so nobody else may be able to plant one."""
    status = directory.stat()
    if not hasattr(os, "geteuid"):  # on Windows a status tells no owner, and no kernel is launched
        return directory
    if status.st_uid != os.geteuid():
        raise PermissionError(f"it belongs to user {status.st_uid}")
    if status.st_mode & 0o022:
        raise PermissionError("other users can write to it; `chmod 700` stops that")
    return directory


def _files(pattern: re.Pattern[str]) -> list[tuple[Path, os.stat_result]]:
    found = []
    with contextlib.suppress(OSError):
        for path in _private(cache_dir()).iterdir():
            if pattern.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):  # another process evicted it
                    found.append((path, path.stat()))
    return found


def _evict() -> None:
    for path, status in _files(_TEMPORARY):
        if time.time() - status.st_mtime > _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)
    room = limit_bytes()
    for path, status in sorted(_files(_ENTRY), key=lambda entry: entry[1].st_mtime_ns, reverse=True):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)


def limit_bytes() -> float:
    text = os.environ.get("PYTILE_CACHE_LIMIT_MB") or str(_DEFAULT_LIMIT_MB)
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 2**20
    _warn_once(text, f"PYTILE_CACHE_LIMIT_MB={text!r}, but it must be a number, 0 or more; using {_DEFAULT_LIMIT_MB}.")
    return _DEFAULT_LIMIT_MB * 2**20


def _warn_once(subject: str, message: str) -> None:
    claim = object()
    if _warnings.setdefault(subject, claim) is claim:  # atomic, so one of many threads wins without a lock
        warnings.warn(message, stacklevel=2)
