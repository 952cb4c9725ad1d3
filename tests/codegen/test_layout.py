"""Generated source is for reading: its width, its headings, and its named addresses."""

import contextlib
import itertools
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import pytile as pt
from pytile import lang, ops
from pytile.codegen.layout import wrapped
from pytile.codegen.templates import fill
from tests.support import COMP_V3, F16, F32, WARP_SPECIALIZED, normal, on, pipelines, small_spec

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
LONG_NAME = "a_name_that_goes_on_" * 12


def half(*shape, strides=None):
    return pt.TensorSpec(shape, F16, strides)


def example(file, name=None):
    return runpy.run_path(str(next(EXAMPLES.glob(f"*_{file}.py"))))[name or file]


def body_of(plan):
    return plan.source[plan.source.index('extern "C"') :]


# ---- Width ----


def calls():
    """The examples' kernels and each operator, with ragged sizes, which make for the longest masks."""
    rows, ints = half(5, 5000), pt.TensorSpec((9,), "int32")
    yield example("tiled_copy", "copy"), [half(100, 200, strides=(-201, 1))], {}
    yield example("softmax"), [rows], {}
    yield example("rmsnorm"), [rows, rows, half(5000)], {}
    yield (
        example("attention"),
        [half(2, 4, 150, 128)] * 3,
        {"causal": True, "key_lengths": pt.TensorSpec((2,), "int32")},
    )
    yield example("ragged_rows", "row_sums"), [pt.TensorSpec((900,), F32), ints, pt.TensorSpec((9,), F32), 7], {}

    fused = ops.Gemm(epilogue=lambda c, bias, d: lang.gelu(c + bias) + d, split_k=2)
    yield fused, [half(999, 777), half(777, 555)], {"bias": half(555), "d": half(999, 555)}
    yield ops.Gemm(), [half(40000, 40000), half(40000, 40000)], {}
    yield ops.GroupedGemm(), [half(300, 72), half(9, 72, 40)], {"offsets": ints}
    contraction = ops.BatchedContraction.from_ranks(g=1, m=2, n=2, k=2)
    yield contraction, [half(2, 3, 50, 5, 24, strides=(99999, 9999, 130, 26, 1)), half(2, 7, 9, 5, 24)], {}
    yield ops.Permute((3, 0, 4, 2, 1)), [half(3, 5, 7, 33, 65)], {}

    x, w, y = half(2, 9, 9, 9, 6), half(10, 3, 3, 3, 3), half(2, 5, 5, 5, 10)
    fields = {"stride": 2, "padding": 1, "groups": 2, "axes": "NDHWC"}
    yield ops.ConvForward(**fields), [x, w], {}
    yield ops.ConvForward(**fields, algorithm="naive"), [x, w], {}
    yield ops.ConvBackwardData(**fields), [y, w], {"input_shape": x.shape}
    yield ops.ConvBackwardWeight(**fields), [x, y], {"weight_shape": w.shape}


def too_long(source):
    return [line for line in source.splitlines() if len(line) > 160]


@pytest.mark.parametrize("target", ["gfx942", "gfx1201", "sm_80", "sm_90"])
def test_no_line_of_an_example_or_an_operator_passes_160_columns(target):
    for spec, args, kwargs in calls():
        assert too_long(spec.replace(target=target).plan(*args, **kwargs).source) == []


def test_nor_does_one_of_the_widest_instructions():
    wgmma = {"name": "pt_wgmma_n256_e4m3_nn", "shape": "m64n256k32", "count": 128, "total": "float", "flags": ["1"] * 4}
    bulk_add = "cp.reduce.async.bulk.tensor.5d.global.shared::cta.add"
    texts = [
        fill("bulk_load", name="pt_bulk_load_5d_im2col_to_16_blocks_once", rank=5, taps=3, blocks=16, streaming=True),
        fill("bulk_store", name="pt_bulk_add_5d", rank=5, instruction=bulk_add),
        *(fill("wgmma", **wgmma, part="int", types="f32.e4m3.e4m3", a_in_registers=flag) for flag in (False, True)),
    ]
    assert too_long("\n".join(texts)) == []


@pt.kernel(grid=1, warps=1, makes={"out": "x"})
def sprawling(x, out: pt.Out, n: int):
    """Copies 64 elements through LDS, deep inside branches, at an origin of 0 that takes lines to spell."""
    lang.comment(f"{LONG_NAME} and many words " * 3)
    with contextlib.ExitStack() as branches:
        for depth in range(90):
            branches.enter_context(lang.when(n < 100 + depth))
        origin = lang.let(LONG_NAME, n)
        for divisor in range(3, 30):
            origin = lang.minimum(origin, n // divisor)
        lds = lang.allocate_lds((64,), x.dtype, LONG_NAME)
        lang.store_tile(lang.make_tile_window(lds, (64,), (origin,)), lang.load_tile(lang.make_tile_window(x, (64,))))
        lang.block_sync_lds()
        lang.store_tile(lang.make_tile_window(out, (64,)), lang.load_tile(lang.make_tile_window(lds, (64,))))


@on("host:gfx942")
def test_a_users_long_names_deep_scopes_and_long_indices_are_wrapped_and_still_right(where):
    x = normal(64, dtype=F32)
    assert np.array_equal(where(sprawling, x, n=2), x)
    assert too_long(where.spec(sprawling).plan(x, n=2).source) == []


def test_the_check_of_the_assembly_accepts_wrapped_statements(compiles):
    compiles("gfx942")
    plan = sprawling.replace(target="gfx942").plan(normal(64, dtype=F32), n=2)
    assert plan.source.count("// LDS write #1") > 1
    assert not plan.compile().log


@pytest.mark.parametrize("text", ["f(" * 200 + "x" + ")" * 200, "a + " * 200 + "b", "f(" + "g(a, b), " * 50 + "c);"])
def test_wrapping_changes_only_spaces_and_repeats_the_label(text):
    lines = list(wrapped(text, "  ", "barrier #7"))
    assert not too_long("\n".join(lines)) and all(line.endswith("  // barrier #7") for line in lines)
    tokens = [re.findall(r"\w+|\S", line.partition("//")[0]) for line in lines]
    assert list(itertools.chain(*tokens)) == re.findall(r"\w+|\S", text)


# ---- Headings ----


@pytest.mark.parametrize("pipeline", pipelines(), ids=str)
def test_every_pipeline_has_its_products_between_the_headings(pipeline):
    spec = small_spec(pipeline)
    target = "sm_90" if spec.shape == WARP_SPECIALIZED.shape else "gfx942"
    body = body_of(spec.replace(target=target).plan(half(256, 512), half(512, 256)))
    prologue, rest = body.split("// ---- Prologue ----")[1].split("// ---- Main loop ----", 1)
    loop, epilogue = rest.split("// ---- Epilogue ----")
    product = r" \* t_\d" if isinstance(pipeline, pt.GemmPipelineSkinny) else r"pt_mfma|pt_wgmma_n"
    store = r"pt_store_buffer|pt_store_global|pt_bulk_store"
    assert [bool(re.search(product, part)) for part in (prologue, loop, epilogue)] == [False, True, False]
    assert [bool(re.search(store, part)) for part in (prologue, loop, epilogue)] == [False, False, True]


def test_a_kernel_without_a_main_loop_has_no_headings():
    assert "----" not in example("tiled_copy", "copy").plan(half(100, 200)).source


# ---- Addresses ----


def test_the_main_loop_spells_no_stride_of_a_thread_and_no_swizzle():
    body = body_of(COMP_V3.replace(target="gfx942").plan(half(200, 136), half(136, 72, strides=(1, 136))))
    loop = body[body.index("Main loop") : body.index("Epilogue")]
    assert "a_offset" in loop and "b_offset" in loop
    assert not re.search(r"stride|\^|m0_0|n0_0", loop)


@pt.kernel(grid=1, warps=1)
def divides_in_branches(x: pt.InOut, n: int, d: int):
    for sign in (1, -1):
        with lang.when(sign * d > 0):
            window = lang.make_tile_window(x, (64,), (64 * (abs(n) // abs(d)),))
            lang.store_tile(window, lang.load_tile(window) + sign)


@on("host:gfx942")
@pytest.mark.parametrize(("d", "added"), [(0, 0), (5, 1), (-5, -1)])
def test_a_division_stays_inside_the_branch_that_guards_it(where, d, added):
    x = np.zeros(128, F32)
    where(divides_in_branches, x, 7, d)
    assert x.tolist() == [0] * 64 + [added] * 64
    assert "pt_div" not in body_of(where.spec(divides_in_branches).plan(x, 7, d)).partition("  if (")[0]
