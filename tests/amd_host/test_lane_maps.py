"""The machine's lane maps are AMD's, and so they catch a wrong one in pytile."""

import ctypes
import itertools
import re

import attrs
import numpy as np
import pytest

from pytile import targets
from pytile.kernel import choosing, traced
from pytile.layout.distribution import Digit, TileDistribution
from tests.amd_host import build
from tests.amd_host.device import TARGET_BITS
from tests.support import COMP_V3, F16, F32, Where, assert_product, excess, operands, product


def described(target):
    """The target's instructions by name, with the [row, column] in each lane's slots."""
    found = {}
    for opcode in itertools.count():
        facts, k, rows = np.zeros(5, np.int32), np.zeros((64, 32), np.int32), np.zeros((64, 32), np.int32)
        name = build.machine().host_describe(opcode, *(ctypes.c_void_p(x.ctypes.data) for x in (facts, k, rows)))
        if name is None:
            return found
        bits, size, lanes, operand_slots, sum_slots = facts.tolist()
        if bits & TARGET_BITS[target]:
            found[name.decode()] = {
                "A": [[[lane % size, at] for at in k[lane, :operand_slots].tolist()] for lane in range(lanes)],
                "B": [[[at, lane % size] for at in k[lane, :operand_slots].tolist()] for lane in range(lanes)],
                "D": [[[at, lane % size] for at in rows[lane, :sum_slots].tolist()] for lane in range(lanes)],
            }


def stem(name):
    """What an instruction's mnemonic and its builtin's name have in common."""
    return re.sub(r"^v_|_1k$|_w32.*|_", "", name)


@pytest.mark.parametrize(
    ("target", "arch"), [("gfx90a", "CDNA2"), ("gfx942", "CDNA3"), ("gfx1100", "RDNA3"), ("gfx1201", "RDNA4")]
)
def test_the_machine_agrees_with_amds_calculator(golden, target, arch):
    entries = [entry for entry in golden("matrix_layouts")["instructions"] if entry["arch"] == arch]
    expected = {stem(e["instruction"]): {x: e[x]["lanes"] for x in "ABD"} for e in entries}
    if arch == "CDNA3":  # the file lacks xf32, whose lanes hold runs of 2 along k, as fp32's hold 1 and fp16's 4
        for size, depth in [(32, 4), (16, 8)]:
            a = [[[lane % size, lane // size * 2 + slot] for slot in range(2)] for lane in range(64)]
            b = [[at[::-1] for at in slots] for slots in a]
            sums = expected[f"mfmaf32{size}x{size}x{depth // 2}f32"]["D"]
            expected[f"mfmaf32{size}x{size}x{depth}xf32"] = {"A": a, "B": b, "D": sums}
    ours = {stem(name): maps for name, maps in described(target).items()}
    assert ours and ours == {name: expected[name] for name in ours}


@pytest.mark.parametrize("name", TARGET_BITS)
def test_the_machine_has_each_instruction_that_pytile_names(name):
    target = targets.TARGETS[name]
    named = [each for dtype in target.operand_dtypes for each in targets.instructions(target, dtype)]
    named += targets.instructions(target, F32, "tf32")
    assert described(name).keys() == {each.name for each in named if each.family != "fma"}


@pytest.mark.parametrize(
    ("name", "wrong_sums"),
    [
        ("gfx942", TileDistribution((32, 32), (), [Digit(2, 0, 16), Digit(32, 1, 1)], [Digit(16, 0, 1)])),
        ("gfx1100", TileDistribution((16, 16), (), [Digit(2, 0, 8), Digit(16, 1, 1)], [Digit(8, 0, 1)])),
    ],
    ids=["gfx942", "gfx1100"],
)
def test_a_wrong_lane_map_passes_the_simulator_but_fails_here(monkeypatch, name, wrong_sums):
    target = targets.TARGETS[name]
    wrong = attrs.evolve(targets.instructions(target, F16)[0], c=wrong_sums)
    family = attrs.evolve(target.family, instructions=(wrong,))
    wrong_target = attrs.evolve(target, family=family)
    monkeypatch.setattr(choosing, "get_target", lambda name: wrong_target)
    monkeypatch.setattr(traced, "can_run", lambda *targets: True)
    a, b = operands(64, 64, 32)
    assert_product(Where(name)(COMP_V3, a, b), a, b)
    assert excess(Where(f"host:{name}")(COMP_V3, a, b), *product(a, b)) > 100
