"""Counts the hot loops of attention's default kernels for AMD. These are counts, not timings.

Usage: python benchmarks/amd_attention.py triton [--targets ...] [--sizes ...]
       python benchmarks/amd_attention.py faults [--targets ...] [--sizes ...]

`triton` needs Triton, and no GPU. It gives the instructions other than matrix ones that a wave spends on 32 x 64 scores
of tiles with no mask, beside those of triton_attention.py in the better of two configurations.
`faults` looks for spills, bank conflicts, and loops that wait for all their loads.
"""

import argparse
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs
from amd_loops import KINDS, Loop, compilers_for, compiling_with, hot_loop

import pytile as pt
from pytile.runtime.inspection.assembly import Function, read_functions
from pytile.targets import get_target

SCORES = 32 * 64
LENGTH = 4099  # which no tile divides
TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
DTYPES = ("float16", "bfloat16")
CASES = ("forward", "backward", "packed", "packed backward", "decode", "paged")


class Configuration(NamedTuple):
    owned: int
    step: int
    warps: int
    waves_per_simd: int


KERNELS = ("forward", "dk_dv", "dq")


def list_configurations(kernel: str, size: int) -> list[Configuration]:
    """A usual one, and the largest that its registers allow. Each has one stage: with two, its loops were longer."""
    if kernel == "forward":
        return [Configuration(128, 64, 4, 2), Configuration(256, 128 if size <= 64 else 64, 8, 2)]
    return [Configuration(128, 64, 4, 1), Configuration(256, 64 if kernel == "dq" else 32, 8, 2)]


def list_product_loops(function: Function) -> Iterator[Loop]:
    """Each innermost loop that multiplies: one for the tiles with no mask, and others for those at an edge."""
    while (loop := hot_loop(function)) and loop.counts["matrix"]:
        yield loop
        found = {id(each) for each in loop.instructions if each.name.startswith(KINDS["matrix"])}
        rest = [attrs.evolve(each, name="s_nop") if id(each) in found else each for each in function.instructions]
        function = attrs.evolve(function, instructions=rest)


def count_unmasked(function: Function, scores_of_a_wave: int) -> float:
    loop = min(list_product_loops(function), key=lambda loop: loop.others)
    return loop.others * SCORES / scores_of_a_wave


def make_plan(target: str, case: str, size: int, dtype: str, causal: bool = True, key_heads: int = 8) -> pt.Plan:
    def spec_of(*shape: int) -> pt.TensorSpec:
        return pt.TensorSpec((*shape, size), dtype)

    attend = pt.ops.FmhaForward(causal="bottom_right" if causal else False, target=target)
    q, k, keywords = spec_of(4, 16, LENGTH), spec_of(4, key_heads, LENGTH), {}
    for_each_sequence = pt.TensorSpec((4,), "int32")
    if case.startswith("packed"):
        q, k = spec_of(16, 4 * LENGTH), spec_of(key_heads, 4 * LENGTH)
        keywords = {"q_offsets": for_each_sequence, "kv_offsets": for_each_sequence}
    if case in ("decode", "paged"):
        q, keywords = spec_of(4, 16, 1), {"key_lengths": for_each_sequence}
    if case == "paged":
        k = pt.Paged(spec_of(1024, key_heads, 16), pt.TensorSpec((4, 256), "int32"))
    if case.endswith("backward"):
        return attend.backward().plan(q, k, k, q, pt.TensorSpec(q.shape[:-1], "float32"), q, **keywords)
    return attend.plan(q, k, k, **keywords)


# ---- Beside Triton ----


def count_own(target: str, kernel: str, size: int, dtype: str, causal: bool, compiler: str) -> float:
    plan = make_plan(target, "forward" if kernel == "forward" else "backward", size, dtype, causal, key_heads=16)
    with compiling_with(compiler):
        functions = read_functions(plan.compile().assembly)
    (function,) = (function for name, function in functions.items() if name.endswith(kernel))
    return count_unmasked(function, math.prod(plan.spec.shape.block_tile) // plan.spec.shape.warps)


def count_triton(target: str, kernel: str, size: int, dtype: str, causal: bool) -> tuple[float, Configuration]:
    """The fewest, of the configurations that fit in LDS and do not spill."""
    import triton_attention

    found = []
    for each in list_configurations(kernel, size):
        constants = {"OWNED": each.owned, "STEP": each.step, "SIZE": size, "CAUSAL": causal}
        options = {"num_warps": each.warps, "num_stages": 1, "waves_per_eu": each.waves_per_simd}
        options |= {"matrix_instr_nonkdim": 32, "kpack": 2 if target == "gfx942" else 1}
        compiled = triton_attention.compile_for(target, kernel, dtype, constants, options)
        assembly = compiled.asm["amdgcn"]
        (function,) = read_functions(assembly).values()
        is_unfit = compiled.metadata.shared > get_target(target).lds_bytes
        spills = not re.search(r"\.vgpr_spill_count: +0\b", assembly)
        found.append((is_unfit, spills, count_unmasked(function, each.owned * each.step // each.warps), each))
    return min(found)[2:]


def print_beside_triton(targets: Sequence[str], sizes: Sequence[int], dtypes: Sequence[str]) -> None:
    print("| Target | Kernel | Head | Type | Mask | clang | hiprtc | Triton | Its tile and warps |")
    print("|---|---|---|---|---|---|---|---|---|")
    for case in itertools.product(targets, KERNELS, sizes, dtypes, (False, True)):
        target, *_, causal = case
        own = {compiler: f"{count_own(*case, compiler):.0f}" for compiler in compilers_for(target)}
        theirs, best = count_triton(*case)
        cells = [*case[:-1], "causal" if causal else "none", own["zig"], own.get("hiprtc", ""), f"{theirs:.0f}"]
        print("|", " | ".join(map(str, cells)), f"| {best.owned}x{best.step}, {best.warps} |", flush=True)


# ---- Faults ----


def list_faults(plan: pt.Plan, compiler: str) -> Iterator[str]:
    with compiling_with(compiler):
        compiled, findings = plan.compile(), plan.explain().findings
    yield from (f"{each.cause} at {each.line}" for each in findings if each.cause in ("spill", "bank conflict"))
    for name, function in read_functions(compiled.assembly).items():
        if any(loop.waits_for_all_loads for loop in list_product_loops(function)):
            yield f"{name} waits for all its loads"


def print_faults(targets: Sequence[str], sizes: Sequence[int], dtypes: Sequence[str], cases: Sequence[str]) -> None:
    plans = faulty = 0
    for target, case, size, dtype in itertools.product(targets, cases, sizes, dtypes):
        for compiler in compilers_for(target):
            faults = list(list_faults(make_plan(target, case, size, dtype), compiler))
            plans, faulty = plans + 1, faulty + bool(faults)
            if faults:
                print(f"{target} {case} {size} {dtype} {compiler}: {'; '.join(faults)}", flush=True)
    print(f"{faulty} of {plans} compiled plans have a fault.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("triton", "faults"))
    parser.add_argument("--targets", nargs="+", choices=TARGETS)
    parser.add_argument("--sizes", nargs="+", type=int)
    parser.add_argument("--dtypes", nargs="+", choices=(*DTYPES, "float32"), default=DTYPES)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, help="for `faults`")
    given = parser.parse_args()
    if given.what == "triton":
        print_beside_triton(given.targets or ("gfx942", "gfx950"), given.sizes or (64, 128), given.dtypes)
    else:
        print_faults(given.targets or TARGETS, given.sizes or (32, 64, 96, 128, 192, 256), given.dtypes, given.cases)


if __name__ == "__main__":
    main()
