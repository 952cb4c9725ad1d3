"""A streaming load or store moves what any other does, with a hint to the caches."""

import re

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.targets import TARGETS
from tests.support import normal, on, refusal


@pt.kernel(grid=lambda x: lang.ceil_div(x.shape[0], 16), warps=2, makes={"y": "x"})
def copy(x, y: pt.Out, streaming: pt.Const = True, streams_out: pt.Const = True):
    source, destination = (lang.make_tile_window(view, (16, 128), (16 * lang.block_id(), 0)) for view in (x, y))
    lang.store_tile(destination, lang.load_tile(source, streaming=streaming), streaming=streams_out)


@on("host:gfx942", "host:gfx1201", "sm_90")
@pytest.mark.parametrize("columns", [120, 116, 118, 119])
def test_it_copies_the_array_at_every_width(where, columns):
    x = normal(21, columns)
    assert np.array_equal(where(copy, x), x)


@on("host:gfx942", "sm_90")
def test_it_copies_between_arrays_that_no_buffer_can_hold(where):
    x, y = normal(21, 120)[::-1], np.zeros((21, 120), np.float16)[::-1]
    assert np.array_equal(where(copy, x, y), x)


@pytest.mark.parametrize("target", TARGETS)
def test_it_changes_the_binary(target, compiles):
    compiles(target)
    x, spec = np.zeros((21, 119), np.int8), copy.replace(target=target)
    choices = [(False, False), (True, False), (False, True)]
    assert len({spec.plan(x, streaming=loads, streams_out=stores).compile().binary for loads, stores in choices}) == 3


@pytest.mark.parametrize("compiler", ["zig", "hiprtc"])
@pytest.mark.parametrize("target", [name for name, target in TARGETS.items() if target.vendor == "amd"])
def test_a_buffer_gets_the_cache_bits_that_the_compiler_gives_a_nontemporal_pointer(
    target, compiler, compiles, monkeypatch
):
    monkeypatch.setenv("PYTILE_COMPILER", compiler)
    compiles(target)

    def cache_bits(space, stride):
        x = pt.TensorSpec((21, 120), "float16", (stride, 1))
        assembly = copy.replace(target=target).plan(x, x).compile().assembly
        accesses = re.findall(rf"\t{space}_(load|store)_(.*)", assembly)
        return {(kind, *re.findall(r" (glc|slc|dlc|nt|sc[01]|th:\w+)\b", rest)) for kind, rest in accesses}

    through_pointers = cache_bits("global", 2**26)
    assert sorted(kind for kind, *bits in through_pointers if bits) == ["load", "store"]
    assert cache_bits("buffer", 120) == through_pointers


def test_it_is_refused_for_memory_that_is_written():
    @pt.kernel(grid=1, warps=1)
    def double(x: pt.InOut):
        window = lang.make_tile_window(x, (8, 8))
        lang.store_tile(window, 2 * lang.load_tile(window, streaming=True))

    refusal(double, "streaming=True is for an array that is only read, and x is not one", normal(8, 8))


def test_it_is_refused_for_a_store_to_lds():
    @pt.kernel(grid=1, warps=1)
    def fill(x: pt.InOut):
        lang.store_tile(lang.make_tile_window(lang.allocate_lds((8, 8), x.dtype), (8, 8)), 1, streaming=True)

    refusal(fill, "streaming=True is for an array, and .* is in LDS", normal(8, 8))


def test_nvidia_gets_its_streaming_instructions(compiles):
    compiles("sm_90")
    assembly = copy.replace(target="sm_90").plan(normal(21, 120)).compile().assembly
    assert "ld.global.cs" in assembly and "st.global.cs" in assembly
