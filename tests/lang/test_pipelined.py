"""`lang.pipelined` and `lang.make_gemm`, against NumPy. The simulator checks the waits that they place."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pytile as pt
from benchmarks.amd_loops import main_loop
from pytile import lang
from pytile.lang import load_tile, make_tile_window, store_tile
from pytile.targets import TARGETS, get_target
from tests.support import (
    BF16,
    F16,
    F32,
    Where,
    among_nan,
    among_sentinels,
    assert_close,
    assert_only_wrote,
    assert_product,
    f64,
    normal,
    on,
    operands_of,
    product,
    refusal,
)

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
MATMUL = runpy.run_path(str(EXAMPLES / "21_matmul.py"))["matmul"]
SWIGLU = runpy.run_path(str(EXAMPLES / "22_swiglu.py"))["swiglu"]
each_schedule = on("gfx942", "sm_80", "sm_90")


def tiles_of(out, tile):
    return lang.ceil_div(out.shape[0], tile[0]), lang.ceil_div(out.shape[1], tile[1])


def plain(gemm, c, step, a, b):
    gemm(c, a, b)


@pt.kernel(grid=tiles_of, warps=4)
def multiply(a, b, out: pt.Out, tile: pt.Const = (64, 64, 64), stages: pt.Const = None, body: pt.Const = plain):
    m, n, k = tile
    top, left = m * lang.block_id(0), n * lang.block_id(1)
    gemm = lang.make_gemm(tile, a.dtype)
    c = gemm.zeros()
    first = make_tile_window(a, (m, k), (top, 0)), make_tile_window(b.mT, (n, k), (left, 0))
    steps = lang.ceil_div(a.shape[1], k)
    for step, copies in lang.pipelined(steps, lambda step: [each.at((0, step * k)) for each in first], stages):
        body(gemm, c, step, *copies)
    store_tile(make_tile_window(out, (m, n), (top, left)), c)


def check(where, a, b, spec=multiply, **constants):
    is_integer = a.dtype == np.int8
    out = among_sentinels(len(a), b.shape[1], dtype=np.int32 if is_integer else a.dtype if a.itemsize > 1 else F32)
    where(spec, a, b, out, **constants)
    if is_integer:
        assert np.array_equal(out, f64(a) @ f64(b))
    else:
        exact, slack = product(a, b)
        assert_close(out, exact, slack * where.coarseness(a.dtype))
    assert_only_wrote(out)


# ---- The examples ----


@on(*TARGETS, "host:gfx942", "host:gfx1100")
def test_the_matmul(where):
    a, b = operands_of(F16, 130, 264, 328)  # three columns of blocks, so that one has no partner
    out = among_sentinels(130, 264)
    assert_product(where(MATMUL, a, b.T, out), a, b)
    assert_only_wrote(out)


@on("gfx942", "gfx1201", "sm_90")
def test_the_swiglu(where):
    x, gate, up = (normal(rows, 136, dtype=BF16, seed=seed) for seed, rows in enumerate((70, 136, 136)))
    (gated, gate_slack), (linear, up_slack) = product(x, gate.T), product(x, up.T)
    expected = gated / (1 + np.exp(-gated)) * linear
    slack = 1.1 * gate_slack * abs(linear) + up_slack * abs(gated) + 2**-16 * abs(expected)
    assert_close(where(SWIGLU, x, gate, up), expected, slack)


@pytest.mark.parametrize("target", TARGETS)
def test_the_matmul_has_the_newest_instruction_no_conflict_and_no_spill(target, compiles):
    x = normal(128, 128)
    report = MATMUL.replace(target=target).simulate(x, x, np.empty_like(x))
    assert not report.bank_conflicts
    compiles(target)
    compiled = MATMUL.replace(target=target).plan(x, x, np.empty_like(x)).compile()
    newest = {"sm_90": "wgmma", "sm_80": "mma.sync", "gfx1100": "v_wmma", "gfx1201": "v_wmma"}.get(target, "v_mfma")
    assert newest in compiled.assembly and compiled.resources.spills == 0


def test_its_loop_on_gfx942_is_nearly_as_short_as_the_built_in_one(compiles):
    compiles("gfx942")
    x, by_columns = pt.TensorSpec((4096, 4096), F16), pt.TensorSpec((4096, 4096), F16, (1, 4096))
    own = MATMUL.replace(target="gfx942").plan(x, x, x)
    built_in = pt.ops.Gemm(shape=pt.TileGemmShape((128, 128, 64), (4, 2, 1)), target="gfx942").plan(x, by_columns)
    own_count, built_in_count = (len(main_loop(plan.compile().assembly).instructions) for plan in (own, built_in))
    assert own_count <= 1.25 * built_in_count


@pytest.mark.parametrize(("target", "stages"), [("gfx942", None), ("gfx950", 3), ("gfx1100", None)])
def test_its_loop_on_amd_never_waits_for_all_its_loads(compiles, target, stages):
    compiles(target)
    x = pt.TensorSpec((4096, 4096), F16)
    loop = main_loop(multiply.replace(target=target).plan(x, x, x, stages=stages).compile().assembly)
    assert loop.counts["global load"] and not loop.waits_for_all_loads


@on("gfx950", "host:gfx950")
@pytest.mark.parametrize("stages", [1, 3])
def test_gfx950_reads_transposed_and_with_several_stages_copies_straight(where, stages):
    a, b = operands_of(F16, 72, 136, 264, "FC")
    for k in (0, 8, 264):
        check(where, a[:, :k], b[:k], stages=stages)
    spec, out = multiply.replace(target="gfx950"), np.empty((72, 136), F16)
    source = spec.plan(a, b, out, stages=stages).source
    assert "ds_read_tr16_b64" in source and ("pt_async_copy" in source) == (stages > 1)
    assert not spec.simulate(a, b, out, stages=stages).bank_conflicts


# ---- Counts, stages and arrays ----


@each_schedule
@pytest.mark.parametrize("stages", [1, 2, 3])
def test_any_count_of_steps(where, stages):
    spec = multiply.replace()
    for k in (0, 8, 128, 456):
        a, b = operands_of(F16, 64, 128, 456)
        check(where, a[:, :k], b[:k], spec, stages=stages)


@each_schedule
@pytest.mark.parametrize(("dtype", "orders"), [(BF16, "FC"), (F32, "CC"), (np.int8, "CF"), (np.int8, "FC")])
def test_any_dtype_and_order(where, dtype, orders):
    check(where, *operands_of(dtype, 80, 144, 208, orders))


@on("gfx950", "sm_90")
def test_a_long_sum_of_fp8_keeps_its_bits(where):
    if np.dtype(pt.float8_e4m3fn) not in get_target(where.target).operand_dtypes:
        pytest.skip(f"needs float8_e4m3fn, which {where.target} lacks")
    a, b = (abs(normal(*shape, dtype=F32)).astype(pt.float8_e4m3fn) for shape in ((64, 4096), (64, 4096)))
    out = where(multiply, a, b.T, np.empty((64, 64), F32), tile=(64, 64, 128))
    # Each of a call's four wgmmas cuts its sum to about 13 bits. That would add up over all 128 of them.
    np.testing.assert_allclose(out, f64(a) @ f64(b).T, rtol=2**-9)


@each_schedule
@pytest.mark.parametrize("stages", [None, 1])
def test_an_operand_that_no_wide_copy_can_bring(where, stages):
    a, b = operands_of(F16, 70, 72, 264)
    check(where, a[:, 1:258], b[:257], stages=stages)


@on("sm_90")
@pytest.mark.parametrize(
    ("tile", "warps", "orders"), [((64, 128, 32), 8, "FC"), ((64, 512, 16), 8, "CF"), ((192, 24, 48), 4, "FC")]
)
def test_wgmma_takes_tiles_of_other_shapes(where, tile, warps, orders):
    if tile[1] % 16:
        where.require("ldmatrix")  # only NVIDIA has instructions of 8 columns

    def body(gemm, c, step, a, b):
        assert (gemm.instruction_family == "wgmma") == lang.target().has("wgmma")
        gemm(c, a, b)

    check(where, *operands_of(F16, 200, 136, 152, orders), multiply.replace(warps=warps), tile=tile, body=body)


def test_stages_change_the_kernel_and_too_many_are_explained():
    a, b = operands_of(F16, 64, 64, 64)
    spec, out = multiply.replace(target="gfx942"), np.empty((64, 64), F16)
    assert len({spec.plan(a, b, out, stages=stages).source for stages in (1, 2, 3)}) == 3
    refusal(spec, "5 stages of 16384 bytes.*lower `stages`", a, b, out, stages=5)


@pt.kernel(grid=1, warps=2)
def sum_of_windows(x, out: pt.Out, count: int, lengths: pt.Const, shift: pt.Const, stages: pt.Const):
    total = lang.make_tile(lengths, fill=0)

    def window(step):
        return make_tile_window(x, lengths, (*[0] * (len(lengths) - 1), step * lengths[-1] + shift))

    for step, copy in lang.pipelined(count, window, stages):
        total += lang.cast_tile(load_tile(copy), F32) * (step + 1)
    store_tile(make_tile_window(out, lengths), total)


@settings(max_examples=40)
@given(
    target=st.sampled_from(["gfx942", "gfx1201", "sm_80", "sm_90", "sm_90", "sm_120"]),
    dtype=st.sampled_from(["float16", "float32", "int8", "uint16", "int64", "float64", "bool"]),
    lengths=st.lists(st.sampled_from([1, 3, 8, 16, 24, 32, 64]), min_size=1, max_size=2).map(tuple),
    shift=st.sampled_from([0, 0, 1, -16]),
    order=st.sampled_from("CF"),
    stages=st.sampled_from([None, 1, 2]),
    count=st.integers(-1, 5),
)
def test_any_window(target, dtype, lengths, shift, order, stages, count):
    x = np.asarray(np.random.default_rng(0).integers(0, 5, (48, 160)[-len(lengths) :]).astype(dtype), order=order)
    padded = np.pad(f64(x), [(0, 16)] * (x.ndim - 1) + [(16, 200)])[(slice(lengths[0]),) * (x.ndim - 1)]
    starts = [16 + shift + step * lengths[-1] for step in range(count)]
    expected = sum((step + 1) * padded[..., at : at + lengths[-1]] for step, at in enumerate(starts))
    out = Where(target)(sum_of_windows, x, np.empty(lengths, F32), count, lengths, shift, stages)
    assert np.array_equal(out, np.broadcast_to(expected, lengths))


# ---- Bodies ----


def skip_odd_steps(gemm, c, step, a, b):
    with lang.when(step % 2 == 0):
        gemm(c, a, b)


def relu_of(window, distribution=None):
    return lang.cast_tile(lang.relu(load_tile(window, distribution=distribution)), window.dtype)


def in_halves(gemm, c, step, a, b):
    half = lang.make_gemm((64, 64, 32), a.dtype)
    for k in (0, 32):
        half(c, a.at((0, k), (64, 32)), b.at((0, k), (64, 32)))


BODIES = {
    "skips": (skip_odd_steps, lambda a, b: (a * (np.arange(a.shape[1]) // 64 % 2 == 0), b)),
    "a": (lambda gemm, c, step, a, b: gemm(c, relu_of(a, gemm.a_distribution), b), lambda a, b: (a.clip(0), b)),
    "b": (lambda gemm, c, step, a, b: gemm(c, a, relu_of(b, gemm.b_distribution)), lambda a, b: (a, b.clip(0))),
    "both": (lambda gemm, c, step, a, b: gemm(c, relu_of(a), relu_of(b)), lambda a, b: (a.clip(0), b.clip(0))),
    "halves": (in_halves, lambda a, b: (a, b)),
}


@each_schedule
@pytest.mark.parametrize("name", BODIES)
def test_the_body_may_skip_steps_and_change_operands(where, name):
    body, changed = BODIES[name]
    a, b = operands_of(F16, 64, 128, 264)
    assert_product(where(multiply, a, b, np.empty((64, 128), F32), body=body), *changed(f64(a), f64(b)))


@pt.kernel(grid=1, warps=4)
def scaled_pages(a, pages, table, scales, out: pt.Out):
    """b's K tiles are pages that a table names, and each step's product is scaled, row by row."""
    gemm = lang.make_gemm((64, 32, 64), a.dtype)
    total, part = gemm.zeros(), gemm.zeros()

    def windows(step):
        page = lang.to_index(table.in_bounds(0)[step])
        return (
            make_tile_window(a, (64, 64), (0, 64 * step)),
            make_tile_window(pages, (32, 64), (page, 0, 0)),
            make_tile_window(scales, (64, 1), (0, step)),
        )

    for _, (a_stage, b_stage, scale) in lang.pipelined(table.shape[0], windows):
        gemm(part, a_stage, b_stage, accumulate=False)
        total += part * load_tile(scale, like=part)
    store_tile(make_tile_window(out, (64, 32)), total)


@on("gfx942", "host:gfx942", "sm_80", "sm_90")
def test_windows_may_come_from_a_table_and_need_not_be_operands(where):
    table = np.array([2, 0, 3, 3, 1, 2, 0, 1, 1, 3], np.int32)
    a, pages = normal(64, 640), normal(4, 32, 64)
    scales = np.exp2(np.arange(640, dtype=F32).reshape(64, 10) % 3)
    out = where(scaled_pages, a, pages, table, scales, np.empty((64, 32), F32))
    assert_product(out, f64(a) * scales.repeat(64, 1), np.concatenate(pages[table], 1).T)


@pt.kernel(grid=1, warps=4)
def chained(q, k, out: pt.Out):
    """`relu(q @ k.T) @ k`, with each stage read both ways."""
    first = lang.make_gemm((128, 32, 64), q.dtype, block_warps=(4, 1))
    second = lang.make_gemm((128, 64, 32), q.dtype, block_warps=(4, 1))
    queries = load_tile(make_tile_window(q, (128, 64)), distribution=first.a_distribution)
    scores, total = first.zeros(), second.zeros()
    for _, keys in lang.pipelined(k.shape[0] // 32, lambda step: make_tile_window(k, (32, 64), (32 * step, 0))):
        first(scores, queries, keys, accumulate=False)
        second(total, lang.cast_tile(lang.relu(scores), q.dtype), make_tile_window(keys.view.mT, (64, 32)))
    store_tile(make_tile_window(out, (128, 64)), total)


@on("gfx942", "gfx950", "gfx1201", "sm_80", "sm_90")
def test_a_result_feeds_the_next_product_where_it_lies(where):
    q, k = (np.random.default_rng(rows).integers(-2, 3, (rows, 64)).astype(F16) for rows in (128, 160))
    out = np.empty((128, 64), F32)
    assert np.array_equal(where(chained, q, k, out), (f64(q) @ f64(k).T).clip(0) @ f64(k))
    source = where.spec(chained).plan(q, k, out).source
    assert "exchange_lds" not in source and "operand_lds" not in source


@pt.kernel(grid=1, warps=8)
def persistent(a, b, out: pt.Out):
    """Each tile takes two loops, whose stages would not fit side by side."""
    gemm = lang.make_gemm((128, 128, 64), a.dtype)
    steps = lang.ceil_div(a.shape[1], 64)
    for top in lang.range(0, a.shape[0], 128):
        c = gemm.zeros()
        for start, count in ((0, steps // 2), (steps // 2, steps - steps // 2)):

            def windows(step, start=start, top=top):
                k = 64 * (start + step)
                return make_tile_window(a, (128, 64), (top, k)), make_tile_window(b.mT, (128, 64), (0, k))

            for _, copies in lang.pipelined(count, windows, stages=2 if lang.target().vendor == "amd" else 4):
                gemm(c, *copies)
        result = lang.redistribute(lang.cast_tile(c, out.dtype), lang.default_distribution((128, 128)))
        store_tile(make_tile_window(out, (128, 128), (top, 0)), result)


@each_schedule
def test_loops_follow_each_other_and_repeat_in_the_same_lds(where):
    check(where, *operands_of(F16, 260, 128, 576), persistent)


@pt.kernel(grid=tiles_of, warps=8)
def with_roles(a, b, out: pt.Out, tile: pt.Const = (128, 64, 64)):
    def product_of(top, rows):
        gemm, left = lang.make_gemm((rows, 64, 64), a.dtype), 64 * lang.block_id(1)
        c = gemm.zeros()

        def windows(step):
            return make_tile_window(a, (rows, 64), (top, 64 * step)), make_tile_window(
                b.mT, (64, 64), (left, 64 * step)
            )

        for _, copies in lang.pipelined(lang.ceil_div(a.shape[1], 64), windows, stages=2):
            gemm(c, *copies)
        return make_tile_window(out, (rows, 64), (top, left)), c

    product_of(0, 128)  # which pairs the blocks
    with lang.role("team", 4, copies=2) as team:
        store_tile(*product_of(128 * lang.block_id(0) + 64 * team, 64))


@pytest.mark.parametrize("where", ["sm_90", pytest.param("gpu", marks=pytest.mark.gpu(needs="wgmma"))], indirect=True)
def test_roles_may_follow_a_loop_and_hold_one(where):
    check(where, *operands_of(F16, 128, 192, 200), with_roles)


@on("sm_90")
def test_blocks_that_exit_leave_no_partner_waiting(where):
    @pt.kernel(grid=(1, 2), warps=4)
    def first_only(x, out: pt.Out):
        lang.exit_if(lang.block_id(1) == 1)
        total = lang.make_tile((64, 64), fill=0)
        for _, copy in lang.pipelined(4, lambda step: make_tile_window(x, (64, 64), (0, 64 * step))):
            total += load_tile(copy)
        store_tile(make_tile_window(out, (64, 64)), total)

    x = among_nan(np.arange(64 * 256).reshape(64, 256).astype(F32) % 7)
    assert np.array_equal(where(first_only, x, np.empty((64, 64), F32)), x.reshape(64, 4, 64).sum(1))


# ---- Mistakes ----


def moves_its_window(x, out):
    window = make_tile_window(x, (8, 64))

    def windows(step):
        lang.move_tile_window(window, (0, 64))
        return window

    for _ in lang.pipelined(3, windows):
        pass


def body_moves_the_window(x, out):
    window = make_tile_window(x, (8, 64))
    for _ in lang.pipelined(3, lambda step: window):
        lang.move_tile_window(window, (0, 64))


def body_changes_an_index(x, out):
    left = lang.IndexVariable(0)
    for _ in lang.pipelined(3, lambda step: make_tile_window(x, (8, 64), (0, left.get()))):
        left.set(left.get() + 64)


def counts_in_python(x, out):
    left = [0]

    def windows(step):
        left[0] += 64
        return make_tile_window(x, (8, 64), (0, left[0]))

    for _, copy in lang.pipelined(3, windows):
        store_tile(make_tile_window(out, (8, 64)), load_tile(copy))


def stores_ahead(x, out):
    for step, copy in lang.pipelined(3, lambda step: make_tile_window(out, (8, 64), (0, 64 * step))):
        store_tile(make_tile_window(out, (8, 64), (0, 64 * step + 64)), load_tile(copy))


def looping(body, count=3, stages=None, windows=None):
    def mistake(x, out):
        for _, copy in lang.pipelined(count, windows or (lambda step: make_tile_window(x, (16, 64))), stages):
            body(copy)

    return mistake


def breaks(x, out):
    for _ in lang.pipelined(3, lambda step: make_tile_window(x, (8, 64))):
        break


def has_a_window_for_each_lane(x, out):
    for _ in lang.pipelined(3, lambda step: make_tile_window(x, (8, 64), (lang.lane_id(), 0))):
        pass


def keeps_a_stage(x, out):
    for _, copy in lang.pipelined(3, lambda step: make_tile_window(x, (8, 64))):  # noqa: B007
        pass
    store_tile(make_tile_window(out, (8, 64)), load_tile(copy))


def multiplying(tile, dtype, a=lambda copy: copy, **options):
    def body(copy):
        gemm = lang.make_gemm(tile, dtype, **options)
        gemm(gemm.zeros(), a(copy), copy)

    return looping(body)


MISTAKES = [
    (moves_its_window, "is called out of turn"),
    (body_moves_the_window, "read some steps ahead"),
    (body_changes_an_index, "read some steps ahead"),
    (counts_in_python, "left"),
    (stores_ahead, "read some steps ahead"),
    (breaks, "`break` or `return` left"),
    (keeps_a_stage, "outside the loop"),
    (looping(lambda copy: store_tile(copy, 0)), "stores to a stage"),
    (looping(lambda copy: lang.exit_if(lang.block_id() == 0)), "copies are under way"),
    (looping(lambda copy: load_tile(make_tile_window(copy.view.mT, (8, 8)), fill=1)), "another view of it"),
    (has_a_window_for_each_lane, "depends on a thread's or a warp's number"),
    (looping(print, stages=0), "stages=0"),
    (looping(print, windows=(1, 2)), "pass a function"),
    (looping(print, windows=lambda step: None), "returned None"),
    (multiplying((16, 16), F16), "three positive constants"),
    (multiplying((16, 16, 20), F16), "has k = 20, .* round k up"),
    (multiplying((12, 16, 32), F16), "cannot be shared by 1 warps"),
    (multiplying((16, 16, 64), "int16"), "and not int16"),
    (multiplying((16, 16, 64), F16, block_warps=(2, 1)), "whose product is the 1 warps"),
    (multiplying((16, 16, 32), F16), r"has the shape \(16, 64\), but this product needs \(16, 32\)"),
    (multiplying((16, 16, 64), F16, a=lambda copy: 2 * load_tile(copy)), "is float32.*lang.cast_tile"),
]


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
@pytest.mark.parametrize(("mistake", "words"), MISTAKES)
def test_a_mistake_is_refused_at_its_line(target, mistake, words):
    @pt.kernel(grid=1, warps=1, target=target)
    def kernel(x, out: pt.InOut):
        mistake(x, out)

    assert "test_pipelined.py:" in refusal(kernel, words, normal(16, 256), normal(16, 256))


# ---- A stage stands for its window ----


@each_schedule
@pytest.mark.parametrize("way", ["fill", "mask", "coordinates"])
def test_a_stage_knows_what_lies_outside_its_array(where, way):
    @pt.kernel(grid=1, warps=4)
    def row_maxima(x, out: pt.Out):
        largest = lang.make_tile((16, 32), fill=-np.inf)
        for _, stage in lang.pipelined(2, lambda step: make_tile_window(x, (16, 64), (0, step * 64))):
            for part in (stage.at((0, left), (16, 32)) for left in (0, 32)):
                inside = lang.tile_mask(part) if way == "mask" else lang.tile_coordinates(part)[1] < x.shape[1]
                values = (
                    load_tile(part, fill=-np.inf) if way == "fill" else lang.where(inside, load_tile(part), -np.inf)
                )
                largest.assign(lang.maximum(largest, values))
        store_tile(make_tile_window(out, (16,)), lang.reduce(largest, "max", axis=1))

    x = -np.arange(1, 1 + 16 * 104, dtype=F32).reshape(16, 104)[:, ::-1].copy()
    assert np.array_equal(where(row_maxima, x, np.empty(16, F32)), x.max(1))


@on("sm_90")
@pytest.mark.parametrize("box", [(4, 264), (300, 8)])
def test_a_window_that_tma_would_cut_badly_travels_another_way(where, box):
    @pt.kernel(grid=1, warps=4)
    def copy(x, out: pt.Out):
        for step, stage in lang.pipelined(2, lambda step: make_tile_window(x, box, (0, step * box[1]))):
            store_tile(make_tile_window(out, box, (0, step * box[1])), load_tile(stage))

    x = normal(box[0], 2 * box[1])
    assert np.array_equal(where(copy, x, np.empty_like(x)), x)


@each_schedule
def test_a_views_length_may_be_read_from_memory(where):
    @pt.kernel(grid=1, warps=4)
    def column_sums(x, lengths, out: pt.Out):
        count = lang.to_index(lengths[0])
        rows = x.with_descriptor(lang.make_naive_tensor_descriptor((count, 64), (64, 1)))
        sums = lang.make_tile((16, 64), fill=0)
        for _, stage in lang.pipelined(
            lang.ceil_div(count, 16), lambda at: make_tile_window(rows, (16, 64), (at * 16, 0))
        ):
            sums += load_tile(stage)
        store_tile(make_tile_window(out, (64,)), lang.reduce(sums, "sum", axis=0))

    assert (where(column_sums, np.ones((40, 64), F16), np.array([21], "int32"), np.empty(64, F32)) == 21).all()


@on("gfx942")
@pytest.mark.parametrize("accumulate", [False, True])
def test_the_accumulator_may_be_an_operand(where, accumulate):
    @pt.kernel(grid=1, warps=4)
    def again(a, b, out: pt.Out):
        gemm = lang.make_gemm((64, 64, 64), F32, block_warps=(4, 1))
        c = gemm.zeros()
        c += load_tile(make_tile_window(a, (64, 64)), like=c)
        gemm(c, c, make_tile_window(b, (64, 64)), accumulate=accumulate)
        store_tile(make_tile_window(out, (64, 64)), c)

    a, b = np.random.default_rng(0).integers(-3, 4, (2, 64, 64)).astype(F32)
    assert np.array_equal(where(again, a, b, np.empty_like(a)), accumulate * a + a @ b.T)
