"""GPUs and cases for a selftest's workers, which import this module."""

import contextlib
import ctypes
import os
import time

import attrs
import numpy as np

import pytile as pt
from pytile import lang
from pytile.selftest.case import Call, Case
from pytile.selftest.cases.catalogue import all_cases
from pytile.selftest.worker import Source
from tests.amd_host.device import host_device

_for_good = contextlib.ExitStack()


def gfx942_on_the_host():
    return _for_good.enter_context(host_device("gfx942").installed())


@pt.kernel(grid=1, warps=1, reference=lambda x: 2 * x)
def double(x, out: pt.Out, shift: pt.Const = 0):
    source, result = (lang.make_tile_window(view, (64,), (shift,)) for view in (x, out))
    lang.store_tile(result, 2 * lang.load_tile(source))


def _right(inputs, **constants):
    return Call.of(double, inputs.normal(np.float16, 64), np.zeros(64, np.float16), **constants)


def _wrong_in_its_last_element(inputs):
    return _right(inputs, shift=-1)


def _raises(inputs):
    raise OSError(f"cannot open {os.path.expanduser('~')}/secret.txt")


def _last_words():
    os.write(2, b"Memory access fault by GPU node-1\n")
    ctypes.string_at(0)


def _crashes(inputs):
    return _right(inputs).giving(_last_words)


def _crashes_when_large(inputs):
    return inputs.size(_right, lambda inputs: _last_words())(inputs)


def _refused(inputs):
    return Call.of(pt.ops.Gemm(pipeline=pt.GemmPipelineWarpSpecialized()), *inputs.normal(np.float16, 2, 64, 64))


def _troubles(target):
    return [
        Case("bad/wrong", _wrong_in_its_last_element).timed(),
        Case("bad/raises", _raises),
        Case("bad/crashes", _crashes),
        Case("bad/when-large", _crashes_when_large).timed(),
        Case("hangs", lambda inputs: time.sleep(600)),
        attrs.evolve(Case("good/refused", _refused), may_be_refused=True),
        Case("good/right", _right).timed(),
    ]


REAL_CASES = Source(gfx942_on_the_host, all_cases)
TROUBLES = Source(gfx942_on_the_host, _troubles)
