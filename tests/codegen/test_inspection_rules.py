"""The check of AMD's assembly, on sketches: what it must refuse, and what compilers are free to do."""

import pytest

from pytile.core.origin import Origin
from pytile.ir.outline import Landmark, Outline, Scope
from pytile.runtime.inspection import find_faults
from pytile.targets import TARGETS

KINDS = {
    "R": "LDS read",
    "W": "LDS write",
    "C": "copy to LDS",
    "B": "barrier",
    "V": "warp barrier",
    "H": "barrier hint",
}
TEXTS = {
    "R": "ds_read_b128 v[0:3], v9",
    "W": "ds_write2_b32 v9, v0, v1 offset1:1",
    "C": "buffer_load_dword v9, s[0:3], 0 offen lds",
    "B": "s_waitcnt lgkmcnt(0)\n\ts_barrier",
    "V": "; wave barrier",
    "H": "s_barrier",
    "wait": "s_waitcnt vmcnt(1) lgkmcnt(0)",
    "load": "ds_load_b32 v0, v9",
    "store": "ds_store_b32 v9, v0",
    "flat": "flat_store_dword v[8:9], v0",
    "signal": "s_wait_dscnt 0x0\n\ts_barrier_signal -1",
    "joined": "s_barrier_wait -1",
    "permute": "ds_bpermute_b32 v0, v1, v2\n\tds_swizzle_b32 v0, v1 offset:swizzle(SWAP,4)",
    "mask": "s_and_saveexec_b64 s[0:1], vcc",
    "unmask": "s_or_b64 exec, exec, s[0:1]",
    "end": "s_endpgm",
}
JUMPS = {
    "if": "s_cbranch_scc1 .LBB0_{0}",
    "goto": "s_branch .LBB0_{0}",
    "far": "s_add_u32 s0, s0, (.LBB0_{0}-.Lpost_getpc0)&4294967295\n\ts_setpc_b64 s[0:1]",
}


def function(name, text):
    return f"\t.type\t{name},@function\n{name}:\n{text}\n\ts_endpgm\n.Lfunc_end0:\n"


def outline_of(program, warps):
    """`program` is like "W1 ( B2 R3 ) [ B4 ]": a letter of KINDS with its line, (a loop) and [a branch]."""
    bodies, landmarks = [[]], []
    for word in program.split():
        if word in "([":
            bodies.append([])
        elif word in ")]":
            body = bodies.pop()
            bodies[-1].append(Scope(tuple(body), repeats=word == ")"))
        else:
            landmarks.append(Landmark(KINDS[word[0]], int(word[1]), Origin("mine.py", int(word[1]))))
            bodies[-1].append(landmarks[-1])
    return Outline(tuple(bodies[0]), tuple(landmarks), warps)


def assembly_of(code):
    """`code` has words of TEXTS, each with its line if it has one, labels like "a:" and jumps like "if>a"."""
    rows = []
    for word in code.split():
        if word.endswith(":"):
            rows.append(f".LBB0_{word}")
        elif ">" in word:
            jump, label = word.split(">")
            rows.append(f"\t{JUMPS[jump].format(label)}")
        else:
            name = word.rstrip("0123456789")
            rows.append(f"\t.loc\t1 {word.removeprefix(name) or 0} 7\n\t{TEXTS[name]}")
    return "\n".join(rows)


def faults(program, code, warps=4):
    outline = outline_of(program, warps)
    source = "\n".join(f"statement;  // {landmark.label}" for landmark in outline.landmarks)
    assembly = function("other", assembly_of("W R")) + function("kernel", assembly_of(code))
    return find_faults(assembly, source, TARGETS["gfx942"], {"kernel": outline})


WRONG = {
    "a write sinks": ("W1 B2 R3", "W1 B2 R3 W1"),
    "a read rises": ("W1 B2 R3", "W1 R3 B2"),
    "a write rises": ("R1 B2 W3", "R1 W3 B2"),
    "a read sinks": ("R1 B2 W3", "B2 R1 W3"),
    "a copy rises": ("R1 B2 C3", "C3 R1 B2"),
    "a write without a line sinks": ("W1 B2 R3", "B2 R3 W"),
    "a flat write sinks": ("W1 B2 R3", "B2 flat1 R3"),
    "two buffers trade writes": ("( B1 R2 W3 B4 R5 W6 )", "a: B1 R2 W6 B4 R5 W3 if>a"),
    "a read rises over a loop's only barrier": ("W1 ( B2 R3 W4 )", "W1 a: R3 B2 W4 if>a"),
    "a write sinks under a loop's only barrier": ("( R1 W2 B3 )", "a: R1 B3 W2 if>a"),
    "a read is hoisted from a loop": ("W1 ( B2 R3 )", "W1 R3 a: B2 if>a"),
    "a read sinks into a later block": ("R1 B2 [ W3 ]", "B2 if>a R1 W3 a:"),
    "text order hides the move": ("W1 B2 R3", "goto>b a: W1 R3 end b: B2 goto>a"),
    "a move lies beyond a long jump": ("W1 B2 R3", "far>a end a: R3 B2"),
    "a barrier is lost": ("W1 B2 R3 B4", "W1 R3 B4"),
    "a hint is taken for the barrier": ("W1 H2 B3 R4", "W1 H2 R4 B3"),
    "a write lies inside a split barrier": ("W1 [ B2 ] R3", "signal2 store1 joined2 load3"),
    "a read lies inside a split barrier": ("W1 [ B2 ] R3", "store1 signal2 load3 joined2"),
    "a read rises over a warp's barrier": ("W1 V2 R3", "W1 R3 V"),
    "a write slips past the wait": ("W1 B2 R3", "wait2 W1 H2 R3"),
    "the top of a loop has no wait": ("( B1 W2 )", "wait9 a: H1 W2 if>a"),
}
RIGHT = {
    "accesses trade places between barriers": ("B1 R2 W3 B4", "B1 W3 R2 W3 B4"),
    "accesses are merged or removed": ("W1 W2 B3 R4 R5 B6", "W B3 B6"),
    "a loop is rotated": ("( W1 B2 R3 )", "if>c goto>b a: R3 if>c b: W1 B2 goto>a c:"),
    "a loop is peeled": ("( B1 R2 B3 W4 )", "B1 R2 B3 W4 if>b a: B1 R2 B3 W4 if>a b:"),
    "a loop never runs": ("W1 ( B2 R3 ) B4 R5", "W1 B4 R5"),
    "a tail is copied": ("[ B1 ] R2 B3", "if>a B1 R2 B3 end a: R2 B3"),
    "a branch becomes a flag": ("[ B1 R2 ] B3", "if>a B1 a: if>b R2 b: B3"),
    "branches share a barrier": ("[ B1 R2 ] [ B3 W4 ]", "B if>a R2 end a: W4"),
    "branches share a wait": ("[ B1 W2 ] [ B3 W4 ]", "wait if>a H3 W4 a: if>b H1 W2 b:"),
    "masked branches trade places": ("[ W1 V2 R3 ] [ W4 V5 R6 ]", "mask W4 V R6 mask W1 V R3 unmask"),
    "accesses cross a hint": ("B1 R2 H3 R4 B5", "B1 R4 H3 R2 B5"),
    "a hint has no line": ("B1 R2 H3 R4 B5", "B1 R2 H R4 B5"),
    "lanes trade values": ("W1 B2 R3", "permute W1 permute B2 permute R3"),
    "a barrier is split": ("W1 B2 R3", "store1 signal2 permute joined2 load3"),
    "a warp's barrier leaves no mark": ("W1 V2 R3", "W1 R3"),
}


@pytest.mark.parametrize(("program", "code"), WRONG.values(), ids=WRONG)
def test_it_is_refused(program, code):
    assert faults(program, code)


@pytest.mark.parametrize(("program", "code"), RIGHT.values(), ids=RIGHT)
def test_it_is_allowed(program, code):
    assert not faults(program, code)


def test_only_a_block_of_one_warp_may_lose_its_barriers():
    assert not faults("W1 B2 R3", "W1 R3", warps=1) and not faults("W1 B2 R3", "W1 V R3", warps=1)
    assert faults("W1 B2 R3", "W1 R3", warps=2) and faults("W1 B2 R3", "W1 R3 V", warps=1)


def test_a_fault_names_the_users_lines():
    assert faults("W1 B2 R3", "B2 W1")[0] == (
        "In kernel, `ds_write2_b32 v9 v0 v1 offset1:1`, the LDS write at mine.py:1, follows the barrier at mine.py:2 "
        "with no barrier between, which it does not in the program."
    )


def test_a_kernel_that_cannot_be_found_does_not_pass():
    assert find_faults("", "", TARGETS["gfx942"], {"kernel": outline_of("B1", 4)})


BY_REGISTER = "buffer_store_dwordx4 v[4:7], v0, s[0:3], s9 offen"
BY_CONSTANT = "buffer_store_dwordx3 v[4:6], v0, s[0:3], 0 offen"
GLOBAL = "global_store_dwordx4 v[0:1], v[4:7], off"
OVERWRITE = "v_pk_mul_f32 v[6:7], v[8:9], v[8:9]"


@pytest.mark.parametrize(
    ("rows", "refused_on"),
    [
        ([BY_REGISTER, OVERWRITE], "gfx942 gfx950"),
        ([BY_REGISTER, "s_nop 0", OVERWRITE], ""),
        ([BY_REGISTER, ".LBB0_1:", "; wave barrier", ";;#ASMSTART", OVERWRITE], "gfx942 gfx950"),
        ([BY_REGISTER, "v_swap_b32 v9, v5"], "gfx942 gfx950"),
        ([BY_REGISTER, "v_mov_b32_e32 v8, v4"], ""),
        ([BY_REGISTER, "v_accvgpr_write_b32 a4, v9"], ""),
        ([BY_REGISTER.replace("v[", "a["), "v_accvgpr_write_b32 a4, v9"], "gfx942 gfx950"),
        ([BY_REGISTER, "ds_read_b128 v[4:7], v9"], ""),
        (["buffer_store_dwordx2 v[6:7], v0, s[0:3], s9 offen", OVERWRITE], ""),
        ([BY_CONSTANT, OVERWRITE], "gfx90a gfx942 gfx950"),
        ([BY_CONSTANT, "s_nop 0", OVERWRITE], "gfx942 gfx950"),
        ([BY_CONSTANT, "s_nop 1", OVERWRITE], ""),
        ([GLOBAL, "v_mov_b32_e32 v0, 0"], ""),
        ([GLOBAL, "s_cbranch_scc1 .LBB0_1", "s_nop 1", ".LBB0_1:", OVERWRITE], "gfx942 gfx950"),
        ([".LBB0_1:", OVERWRITE, GLOBAL, "s_cbranch_scc1 .LBB0_1"], "gfx942 gfx950"),
        ([GLOBAL, "s_branch .LBB0_1", OVERWRITE, ".LBB0_1:"], ""),
    ],
)
def test_a_wide_store_needs_its_wait_states(rows, refused_on):
    assembly = function("kernel", "\n".join(f"\t{row}" for row in rows))
    amd = [target for target in TARGETS.values() if target.vendor == "amd"]
    assert [target.name for target in amd if find_faults(assembly, "", target, {})] == refused_on.split()
