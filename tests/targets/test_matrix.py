import re

import numpy as np
import pytest

from pytile.core.dtypes import BF16, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, F16, F32, I8
from pytile.targets import TARGETS, instructions, matrix


def all_instructions(name):
    target = TARGETS[name]
    return [instruction for dtype in target.operand_dtypes for instruction in instructions(target, dtype)]


def lane_map(distribution):
    [warp] = distribution.table()
    return warp.tolist()


def builtin(arch, mnemonic):
    """The compiler's name for an instruction. CDNA3 respelt some of CDNA2's, whose builtins kept their names."""
    name = mnemonic.removeprefix("v_")
    if arch == "CDNA3":
        return re.sub(r"_(f32|f16)$", r"\1", name).replace("_bf16", "bf16_1k")
    return name + {"CDNA2": "", "RDNA3": "_w32", "RDNA4": "_w32_gfx12"}[arch]


@pytest.mark.parametrize(
    ("target", "arch"), [("gfx90a", "CDNA2"), ("gfx942", "CDNA3"), ("gfx1100", "RDNA3"), ("gfx1201", "RDNA4")]
)
def test_amd_instructions_match_the_calculator(golden, target, arch):
    entries = {
        builtin(arch, entry["instruction"]): entry
        for entry in golden("matrix_layouts")["instructions"]
        if entry["arch"] == arch and entry["types"]["A"] == entry["types"]["B"]
    }
    fp8, bf8 = (E4M3_FNUZ, E5M2_FNUZ) if arch == "CDNA3" else (E4M3, E5M2)
    types = {"FP32": F32, "FP16": F16, "BF16": BF16, "int8": I8, "IU8": I8, "FP8": fp8, "BF8": bf8, "int32": "int32"}
    ours = {instruction.name: instruction for instruction in all_instructions(target) if instruction.family != "fma"}
    assert ours.keys() == entries.keys()
    for name, instruction in ours.items():
        entry = entries[name]
        assert instruction.shape == (entry["M"], entry["N"], entry["K"]), name
        assert (instruction.dtype, instruction.accumulator) == (types[entry["types"]["A"]], types[entry["types"]["D"]])
        assert lane_map(instruction.a) == entry["A"]["lanes"], name
        assert lane_map(instruction.b.transposed()) == entry["B"]["lanes"], name
        assert lane_map(instruction.c) == entry["D"]["lanes"], name


def test_gfx950_adds_instructions_of_twice_the_depth_and_takes_ocp_float8():
    older = {instruction.name for instruction in all_instructions("gfx942")}
    newer = {instruction.name: instruction for instruction in all_instructions("gfx950")}
    assert older <= newer.keys()
    assert {name: newer[name].operand_type for name in newer.keys() - older} == {
        "mfma_f32_16x16x32_f16": "_Float16",
        "mfma_f32_32x32x16_f16": "_Float16",
        "mfma_f32_16x16x32_bf16": "__bf16",
        "mfma_f32_32x32x16_bf16": "__bf16",
        "mfma_i32_16x16x64_i8": "int",
        "mfma_i32_32x32x32_i8": "int",
        "mfma_scale_f32_16x16x128_f8f6f4": "int",
        "mfma_scale_f32_32x32x64_f8f6f4": "int",
    }
    assert [newer[f"mfma_f32_32x32x16_{kind}_{kind}"].dtype for kind in ("fp8", "bf8")] == [E4M3, E5M2]


@pytest.mark.parametrize("instruction", all_instructions("gfx950"), ids=lambda instruction: instruction.name)
def test_mfma_lane_maps_follow_one_formula(instruction):
    size, _, k = map(int, re.search(r"(\d+)x(\d+)x(\d+)", instruction.name).groups())
    run = k * size // 64
    operand = [[[lane % size, lane // size * run + e] for e in range(run)] for lane in range(64)]
    if run == 32:  # two runs of 16, in the two halves of k
        operand = [
            [[lane % size, e // 16 * k // 2 + lane // size * 16 + e % 16] for e in range(32)] for lane in range(64)
        ]
    assert lane_map(instruction.a) == lane_map(instruction.b) == operand
    assert lane_map(instruction.c) == [
        [[s // 4 * (256 // size) + lane // size * 4 + s % 4, lane % size] for s in range(size * size // 64)]
        for lane in range(64)
    ]


def fragment(count, position):
    """The PTX ISA places element i by the lane's group (g) and its thread in that group (t)."""
    return [[list(position(lane >> 2, lane % 4, i)) for i in range(count)] for lane in range(32)]


@pytest.mark.parametrize(
    ("dtype", "suffix"),
    [
        (F16, "m16n8k16.row.col.f32.f16.f16.f32"),
        (BF16, "m16n8k16.row.col.f32.bf16.bf16.f32"),
        (F32, "m16n8k8.row.col.f32.tf32.tf32.f32"),
        (I8, "m16n8k32.row.col.s32.s8.s8.s32"),
        (E4M3, "m16n8k32.row.col.f32.e4m3.e4m3.f32"),
        (E5M2, "m16n8k32.row.col.f32.e5m2.e5m2.f32"),
    ],
)
def test_mma_sync_follows_the_ptx_isa(dtype, suffix):
    [instruction] = instructions(TARGETS["sm_90"], dtype, "tf32" if dtype == F32 else "exact")
    assert instruction.name == f"mma.sync.aligned.{suffix}"
    if dtype == F32:
        a = fragment(4, lambda g, t, i: (g if i in (0, 2) else g + 8, t if i < 2 else t + 4))
        b = fragment(2, lambda g, t, i: (t + 4 * i, g))
    elif dtype.itemsize == 2:
        a = fragment(8, lambda g, t, i: (g if i < 2 or 4 <= i < 6 else g + 8, 2 * t + (i & 1) + 8 * (i >= 4)))
        b = fragment(4, lambda g, t, i: (2 * t + (i & 1) + 8 * (i >= 2), g))
    else:
        a = fragment(16, lambda g, t, i: (g if i < 4 or 8 <= i < 12 else g + 8, 4 * t + (i & 3) + 16 * (i >= 8)))
        b = fragment(8, lambda g, t, i: (4 * t + (i & 3) + 16 * (i >= 4), g))
    assert lane_map(instruction.a) == a
    assert lane_map(instruction.b.transposed()) == b
    assert lane_map(instruction.c) == fragment(4, lambda g, t, i: (g if i < 2 else g + 8, 2 * t + (i & 1)))


@pytest.mark.parametrize("n", [8, 24, 256])
def test_the_wgmma_accumulator_repeats_every_8_columns(n):
    expected = fragment(n // 2, lambda g, t, i: (g + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * t + i % 2))
    assert lane_map(matrix.warpgroup_accumulator(n)) == expected


@pytest.mark.parametrize("fma", instructions(TARGETS["sm_80"], F32), ids=lambda instruction: instruction.name)
def test_a_lane_that_multiplies_alone_holds_all_that_its_sums_need(fma):
    for a, b, c in zip(lane_map(fma.a), lane_map(fma.b), lane_map(fma.c)):
        assert all([m, k] in a and [n, k] in b for m, n in c for k in range(fma.shape[2]))
    assert sorted(tuple(at) for lane in lane_map(fma.c) for at in lane) == list(np.ndindex(fma.shape[:2]))


@pytest.mark.parametrize("name", TARGETS)
def test_instructions_fill_their_targets_warp(name):
    lanes = {tile.lanes for each in all_instructions(name) for tile in (each.a, each.b, each.c)}
    assert lanes == {TARGETS[name].warp_size}
