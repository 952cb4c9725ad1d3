import errno
import multiprocessing
import os
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest

from pytile.runtime import cache, compilers
from pytile.runtime.toolchains import Compiler, Output, Resources, file_identity
from pytile.targets import TARGETS

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


@attrs.frozen
class Echo(Compiler):
    """Its binary is the source, so a wrong entry shows."""

    hook: object

    def compile(self, source, *, need_assembly=False):
        self.hook(source)
        return Output(b"\0" + source.encode(), "assembly", Resources(1, 2, 3), "log\0")


class Bench:
    def __init__(self):
        self.compiled = []
        self.compiler = Echo("echo 1", "build", ("-O3",), self.compiled.append)

    def change(self, **fields):
        self.compiler = attrs.evolve(self.compiler, **fields)

    def check(self, source="source", target="gfx942"):
        """Compiles as a new process would."""
        compilers._compile.cache_clear()
        kernel = compilers.compile_source(source, TARGETS[target])
        assert (kernel.binary, kernel.assembly, kernel.log) == (b"\0" + source.encode(), "assembly", "log\0")
        assert kernel.resources == Resources(1, 2, 3)


@pytest.fixture
def bench(cold_cache, monkeypatch):
    bench = Bench()
    monkeypatch.setattr(compilers, "find_compiler", lambda target: bench.compiler)
    return bench


def in_children(work, count=1):
    children = [FORK.Process(target=work, daemon=True) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    return [child.exitcode for child in children]


def warnings_of_three_compiles(bench):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for source in "abc":
            bench.check(source)
    return [str(warning.message) for warning in caught]


def test_the_default_directory_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("PYTILE_CACHE_DIR", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache.cache_dir() == tmp_path / ".cache" / "pytile"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.cache_dir() == tmp_path / "xdg" / "pytile"


def test_each_part_of_the_key_makes_a_new_entry(bench):
    for source, target in [("source", "gfx942"), ("source", "gfx942"), ("other", "gfx942"), ("source", "gfx950")]:
        bench.check(source, target)
    for change in ({"name": "echo 2"}, {"build": "patched"}, {"flags": ("-O2",)}):
        bench.change(**change)
        bench.check()
    assert len(bench.compiled) == cache.usage()[0] == 6


def test_replacing_a_compiler_changes_its_identity(tmp_path):
    path = tmp_path / "clang"
    path.write_text("one")
    before = file_identity(path)
    os.utime(path, (1, 1))
    assert file_identity(path) != before


def test_sixteen_threads_compile_at_once_on_a_cold_cache(bench, cold_cache):
    together = threading.Barrier(16)
    bench.change(hook=lambda source: together.wait(60))
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(bench.check, ["source"] * 16))
    assert len(list(cold_cache.iterdir())) == 1


def test_sixteen_processes_compile_at_once_on_a_cold_cache(bench, cold_cache):
    together = FORK.Barrier(16)
    bench.change(hook=lambda source: together.wait(60))
    assert in_children(bench.check, 16) == [0] * 16
    assert len(list(cold_cache.iterdir())) == 1
    bench.change(hook=pytest.fail)
    bench.check()


@pytest.mark.parametrize(
    "damage",
    [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"?"],
    ids=["empty", "cut", "bit"],
)
def test_a_damaged_entry_is_rebuilt(bench, cold_cache, damage):
    bench.check()
    (entry,) = cold_cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    bench.check()
    bench.check()
    assert len(bench.compiled) == 2


@pytest.mark.parametrize("step", ["compile", "store"])
def test_ctrl_c_leaves_nothing_behind(bench, cold_cache, monkeypatch, step):
    def interrupt(*arguments, **keywords):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*((Echo, "compile") if step == "compile" else (os, "replace")), interrupt)
        bench.check()
    assert not list(cold_cache.glob("*"))
    assert in_children(bench.check) == [0]


def test_a_killed_writer_blocks_nobody_and_its_file_is_swept_later(bench, cold_cache):
    def die_before_the_rename():
        os.replace = lambda *paths: signal.raise_signal(signal.SIGKILL)
        bench.check()

    assert in_children(die_before_the_rename) == [-signal.SIGKILL]
    (leftover,) = cold_cache.iterdir()
    bench.check()
    assert cache.usage()[0] == 1 and leftover.exists()
    os.utime(leftover, (1, 1))
    bench.check("other")
    assert not leftover.exists()


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_read_only_or_full_cache_warns_once_and_still_serves(bench, cold_cache, monkeypatch, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    bench.check("a")
    # Permission bits would not stop root.
    monkeypatch.setattr("tempfile.mkstemp" if code == errno.EROFS else "os.replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    (message,) = warnings_of_three_compiles(bench)
    assert os.strerror(code) in message and "PYTILE_CACHE_DIR" in message
    assert bench.compiled == ["a", "b", "c"] and len(list(cold_cache.iterdir())) == 1


def test_a_file_in_the_directorys_place_warns_once(bench, cold_cache):
    cold_cache.touch()
    assert len(warnings_of_three_compiles(bench)) == 1 and cache.usage() == (0, 0)


@pytest.mark.parametrize("fault", ["belongs to user", "other users can write"])
def test_a_directory_that_is_not_private_is_not_used(bench, cold_cache, monkeypatch, fault):
    bench.check("a")
    assert cold_cache.stat().st_mode & 0o777 == 0o700
    if fault == "belongs to user":
        monkeypatch.setattr(os, "geteuid", lambda: cold_cache.stat().st_uid + 1)
    else:
        cold_cache.chmod(0o770)
    (message,) = warnings_of_three_compiles(bench)
    assert fault in message
    assert bench.compiled == ["a", "a", "b", "c"] and len(list(cold_cache.iterdir())) == 1


def test_the_least_recently_used_entries_go(cold_cache, monkeypatch):
    monkeypatch.setenv("PYTILE_CACHE_LIMIT_MB", "1")
    keys = [cache.make_key(name) for name in "abcd"]
    for age, key in enumerate(keys[:3]):
        cache.store(key, bytes(300_000))
        os.utime(cold_cache / f"{key}.kernel", (age, age))
    cache.load(keys[0])
    cache.store(keys[3], bytes(300_000))
    assert [cache.load(key) is not None for key in keys] == [True, False, True, True]


def test_a_bad_limit_warns_once_and_evicts_nothing(bench, monkeypatch):
    monkeypatch.setenv("PYTILE_CACHE_LIMIT_MB", "1 GB")
    (message,) = warnings_of_three_compiles(bench)
    assert "PYTILE_CACHE_LIMIT_MB='1 GB'" in message and cache.usage()[0] == 3


def test_clear_removes_only_entries(bench, cold_cache):
    assert cache.usage() == (0, 0)
    bench.check()
    (entry,) = cold_cache.iterdir()
    (cold_cache / "my.kernel").write_text("mine")
    assert cache.usage() == (1, entry.stat().st_size)
    cache.clear()
    assert [path.name for path in cold_cache.iterdir()] == ["my.kernel"]


def test_a_child_forked_while_another_thread_compiles_can_compile(bench):
    inside_the_compiler, started = threading.Lock(), threading.Event()

    def compile_slowly(source):
        with inside_the_compiler:
            started.set()
            time.sleep(0.2)

    bench.change(hook=compile_slowly)
    with ThreadPoolExecutor(1) as pool:
        parent = pool.submit(bench.check, "parent")
        started.wait(60)
        assert in_children(lambda: bench.check("child")) == [0]
        parent.result()
