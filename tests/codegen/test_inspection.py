"""The check of AMD's assembly, on real compilers: their faults put back are caught and cured, and right code passes."""

import json
import re
import runpy
from pathlib import Path

import attrs
import pytest

import pytile as pt
from pytile import lang, ops
from pytile.codegen.kernel import symbol
from pytile.ir.outline import outline
from pytile.ir.passes import addressing
from pytile.kernel.plan import kernel_of
from pytile.runtime import cache, compilers
from pytile.runtime.inspection import find_faults
from pytile.runtime.inspection.assembly import read_functions
from pytile.runtime.toolchains import amdgpu
from pytile.targets import TARGETS
from tests.support import BF16, COMP_V3, F16, F32

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def half(*shape, strides=None):
    return pt.TensorSpec(shape, F16, strides)


@pytest.fixture
def use(monkeypatch, tmp_path):
    """Chooses a compiler whose name starts so, with an empty cache."""
    monkeypatch.setenv("PYTILE_CACHE_DIR", str(tmp_path / "cache"))
    compilers._compile.cache_clear()

    def use(name, target):
        monkeypatch.setenv("PYTILE_COMPILER", name.split()[0])
        try:
            compiler = compilers.find_compiler(TARGETS[target])
        except pt.CompileError as error:
            pytest.skip(str(error))
        if not compiler.name.startswith(name):
            pytest.skip(f"needs {name}, not {compiler.name}")
        return compiler

    return use


def edited(plan, old, new):
    assert old in plan.source
    kernel_of(plan)._source = plan.source.replace(old, new)
    return plan


def with_unsafe_hints(plan):
    return edited(plan, "__clang_major__ < 20", "0")


def ragged_gemm(pipeline):
    return ops.Gemm(target="gfx942", pipeline=pipeline).plan(half(67, 131), half(131, 93))


def lds_order(kernel):
    """| is a barrier, W an LDS write, R an LDS read, and a space starts a basic block."""
    marks = {"s_barrier": "|", "ds_write": "W", "ds_read": "R", ".LBB": " "}
    return "".join(marks[name] for name in re.findall(r"^\s*(s_barrier|ds_write|ds_read|\.LBB)", kernel.assembly, re.M))


# ---- The faults, put back ----


def test_accesses_that_cross_a_barrier_are_caught_and_cured(use):
    use("hiprtc 6", "gfx942")
    kernel = with_unsafe_hints(ragged_gemm(pt.GemmPipelineCompV3())).compile()
    assert re.search(r"the LDS \w+ at pytile/gemm/\S+, \w+ the barrier at pytile/gemm/", kernel.log)
    assert "W|R" in lds_order(kernel) and not re.search("RW|WR", lds_order(kernel))
    assert "sched_group_barrier" not in kernel.assembly


def test_a_fault_that_stays_is_an_error_and_is_not_cached(use):
    use("zig", "gfx942")
    plan = ragged_gemm(pt.GemmPipelineCompV3())
    edited(plan, "  __builtin_amdgcn_s_barrier();\n", "")
    with pytest.raises(pt.CompileError, match=r"(?s)zig .* made wrong code for gfx942.*LDS read at .*PYTILE_COMPILER"):
        plan.compile()
    assert cache.usage() == (0, 0)


def test_an_overwritten_store_is_caught_and_cured(use, monkeypatch):
    use("hiprtc 6", "gfx942")
    monkeypatch.setattr(addressing, "_LEAST_MERGED_STORE_BYTES", 32)  # so that every store gets a scalar offset
    a, b = half(4096, 4096), half(4096, 4096, strides=(1, 4096))
    kernel = ops.Gemm(target="gfx942", pipeline=pt.GemmPipelineCompV3()).plan(a, b).compile()
    assert "overwrites the data of `buffer_store_dwordx4" in kernel.log
    [code] = (function.instructions for function in read_functions(kernel.assembly).values())
    assert any(re.fullmatch(r"s\d+", x.operands[3]) for x in code if x.name == "buffer_store_dwordx4")
    assert not find_faults(kernel.assembly, "", TARGETS["gfx942"], {})


@pt.kernel(grid=1, warps=4, makes={"out": "x"})
def barrier_first(x, out: pt.Out, rounds: int):
    """Nothing is pending at the loop's first barrier in the first round, and a write is in every other."""
    window = lang.make_tile_window(lang.allocate_lds((16, 64), x.dtype), (16, 64))
    tile = lang.load_tile(lang.make_tile_window(x, (16, 64)))
    lang.store_tile(window, tile)
    lang.block_sync_lds()
    for _ in lang.range(rounds):
        lang.block_sync_lds()
        tile += lang.load_tile(lang.make_tile_window(window.view, (16, 64), (1, 0)), tile.distribution)
        lang.block_sync_lds()
        lang.store_tile(window, tile)
    lang.store_tile(lang.make_tile_window(out, (16, 64)), tile)


@pytest.mark.parametrize(
    ("compiler", "target"), [("hiprtc 6", "gfx942"), ("zig", "gfx942"), ("zig", "gfx1100"), ("zig", "gfx1201")]
)
def test_a_barrier_at_the_top_of_a_loop_waits_for_the_round_before(use, compiler, target):
    use(compiler, target)
    plan = barrier_first.replace(target=target).plan(pt.TensorSpec((16, 64), F32), rounds=5)
    assert not plan.compile().log
    with pytest.raises(pt.CompileError, match=r"nothing waits for `ds_(write|store).*barrier at test_inspection.py"):
        edited(plan, "  pt_wait_for_lds();\n", "").compile()


@pytest.mark.parametrize("compiler", ["zig", "hiprtc 6"])
def test_a_users_hints_reach_only_a_compiler_that_is_safe_with_them(use, compiler):
    @pt.kernel(grid=1, warps=2, makes={"out": "x"})
    def hinted(x, out: pt.Out):
        tile = lang.load_tile(lang.make_tile_window(x, (16, 64)))
        lang.schedule_hint("sched_barrier", [6])
        lang.schedule_hint("sched_group_barrier", [0x20, 1, 0])
        lang.store_tile(lang.make_tile_window(out, (16, 64)), tile)

    use(compiler, "gfx942")
    assembly = hinted.replace(target="gfx942").plan(half(16, 64)).compile().assembly
    hints = {(name, int(mask, 16)) for name, mask in re.findall(r"; (sched\w+) mask\((\w+)\)", assembly)}
    assert hints == (
        {("sched_barrier", 6), ("sched_group_barrier", 0x20)} if compiler == "zig" else {("sched_barrier", 0)}
    )


# ---- What is checked is what is cached ----


def test_a_binary_that_the_release_cached_is_not_used(use):
    compiler, plan = use("zig", "gfx942"), COMP_V3.replace(target="gfx942").plan(half(64, 64), half(64, 64))
    header = json.dumps(["s_endpgm", [1, 0, 0], ""]).encode()
    released_flags = ("--offload-arch=gfx942", "-O3", "-std=c++17", "-munsafe-fp-atomics")
    for flags in (released_flags, compiler.flags):
        for product in ("binary", "assembly"):
            key = cache.make_key("1", product, plan.source, "gfx942", compiler.name, compiler.build, *flags)
            cache.store(key, header + b"\0unchecked")
    assert plan.compile().binary.startswith(b"\x7fELF")


def test_a_binary_that_was_compiled_without_its_program_is_not_used(use):
    use("zig", "gfx942")
    plan = edited(ragged_gemm(pt.GemmPipelineCompV3()), "  __builtin_amdgcn_s_barrier();\n", "")
    assert compilers.compile_source(plan.source, TARGETS["gfx942"]).binary
    with pytest.raises(pt.CompileError, match="made wrong code"):
        plan.compile()


@pytest.mark.parametrize("compiler", ["zig", "hiprtc"])
def test_line_tables_change_no_instruction(use, monkeypatch, compiler):
    def code():
        [function] = read_functions(compiler.compile(plan.source).assembly).values()
        return function.instructions

    compiler, plan = use(compiler, "gfx942"), ragged_gemm(pt.GemmPipelineCompV4())
    with_lines = code()
    assert all(instruction.line for instruction in with_lines if instruction.name == "s_barrier")
    monkeypatch.setattr(amdgpu, "LINE_TABLES", ())
    assert [attrs.evolve(instruction, line=0) for instruction in with_lines] == code()


# ---- Global memory on RDNA ----


@pt.kernel(grid=1, warps=4)
def through_global(x: pt.InOut, rounds: int):
    """Each round reads the rows that other warps wrote in the round before."""
    for _ in lang.range(rounds):
        lang.block_sync_lds()
        tile = lang.load_tile(lang.make_tile_window(x, (16, 64), (4, 0)))
        lang.block_sync_lds()
        lang.store_tile(lang.make_tile_window(x, (16, 64)), tile + 1)


@pytest.mark.parametrize(
    ("target", "waits", "invalidate"),
    [
        ("gfx1100", ["s_waitcnt vmcnt(0)", "s_waitcnt_vscnt null, 0x0"], "buffer_gl0_inv"),
        ("gfx1201", ["s_wait_loadcnt 0x0", "s_wait_storecnt 0x0"], "global_inv scope:SCOPE_SE"),
    ],
)
@pytest.mark.parametrize("compiler", ["zig", "hiprtc"])
def test_a_barrier_for_global_memory_waits_for_stores_and_invalidates(use, compiler, target, waits, invalidate):
    use(compiler, target)
    plan = through_global.replace(target=target).plan(pt.TensorSpec((20, 64), F32), rounds=5)
    assert plan.source.count("pt_block_sync_global();") == 2
    # The stretches between memory accesses and labels
    stretches = re.split(r"^(?:\.LBB|\t(?:buffer|global)_(?:load|store))", plan.compile().assembly, flags=re.M)
    around = [stretch.partition("s_barrier") for stretch in stretches if "s_barrier" in stretch]
    assert len(around) == 2
    for before, _, after in around:
        assert all(wait in before for wait in waits) and invalidate in after


# ---- No false alarm ----


def gemm(target, pipeline, dtype=F16, **fields):
    a, b = pt.TensorSpec((200, 136), dtype), pt.TensorSpec((136, 72), dtype)
    return COMP_V3.replace(target=target, pipeline=pipeline, **fields).plan(a, b)


def example(name, target, *args, **kwargs):
    return runpy.run_path(str(next(EXAMPLES.glob(f"*_{name}.py"))))[name].replace(target=target).plan(*args, **kwargs)


ONE_WARP = pt.TileGemmShape((32, 32, 32), (1, 1, 1), (16, 16, 16))
WMMA = pt.TileGemmShape((64, 64, 32), (2, 2, 1), (16, 16, 16))
PLANS = {
    "V1 of one warp": lambda: gemm("gfx1201", pt.GemmPipelineV1(), shape=ONE_WARP),
    "Mem with barrier hints": lambda: gemm("gfx90a", pt.GemmPipelineMem("interwave"), BF16),
    "CompV3 split along K": lambda: gemm("gfx1100", pt.GemmPipelineCompV3(), shape=WMMA, split_k=2),
    "CompV4": lambda: gemm("gfx942", pt.GemmPipelineCompV4()),
    "CompV4 on split barriers": lambda: gemm("gfx1201", pt.GemmPipelineCompV4(), shape=WMMA),
    "Async": lambda: gemm("gfx942", pt.GemmPipelineAsync(3)),
    "Async of 16 bytes": lambda: gemm("gfx950", pt.GemmPipelineAsync(2)),
    "permute": lambda: ops.Permute((1, 0), target="gfx90a").plan(half(128, 256)),
    "softmax": lambda: example("softmax", "gfx1100", half(3, 4096)),
    "attention": lambda: example("attention", "gfx942", *[half(1, 2, 130, 64)] * 3, causal=True),
}


def with_access_moved(rows, barrier, step):
    """The assembly with the nearest LDS access on one side of a barrier moved to its other side, if there is one."""
    at = barrier + step
    while not re.match(
        r"\.LBB|\w|\t(s_c?branch|s_endpgm|s_barrier|; wave barrier|ds_(read|write|load|store))", rows[at]
    ):
        at += step
    if not rows[at].startswith("\tds_"):
        return None
    access_line, barrier_line = (next(r for r in rows[n::-1] if r.startswith("\t.loc")) for n in (at, barrier))
    moved, changed = f"{access_line}\n{rows[at]}\n{barrier_line}", list(rows)
    changed[at] = ""
    changed[barrier] = f"{moved}\n{rows[barrier]}" if step > 0 else f"{rows[barrier]}\n{moved}"
    return "\n".join(changed)


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("compiler", ["zig", "hiprtc"])
def test_a_right_kernel_passes_until_an_access_is_moved(use, compiler, name):
    plan = PLANS[name]()
    target, outlines = (
        TARGETS[plan.spec.target],
        {symbol(launch): outline(launch) for launch in kernel_of(plan).program.launches},
    )
    assembly = use(compiler, target.name).compile(plan.source).assembly
    assert find_faults(assembly, plan.source, target, outlines) == []

    rows, lines = assembly.split("\n"), plan.source.split("\n")
    hints = {number for number, line in enumerate(lines, 1) if "barrier hint" in line}
    line, mutants = 0, []
    for at, row in enumerate(rows):
        if row.startswith("\t.loc"):
            line = int(row.split()[2])
        elif row.startswith(("\ts_barrier", "\t; wave barrier")) and line not in hints:
            mutants += filter(None, (with_access_moved(rows, at, step) for step in (-1, 1)))
    assert mutants and all(find_faults(mutant, plan.source, target, outlines) for mutant in mutants)
