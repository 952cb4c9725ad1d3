"""What a report says, against counts worked out by hand."""

import io
import itertools

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops import Gemm
from pytile.sim import progress, snapshots
from tests.support import COMP_V3, F16, F32, WARP_SPECIALIZED, assert_close, normal, operands, product


@pt.kernel(grid=1, warps=1, makes={"out": "x"})
def strided(x, out: pt.Out, pitch: pt.Const[int], width: pt.Const[int] = 1):
    """Lane l copies `width` floats through LDS at l x pitch."""
    lanes = lang.target().warp_size
    rows = lang.make_tile_distribution([[lanes], [width]], [[(1, 0)]], [(2, 0)])
    lds = lang.allocate_lds(lang.make_naive_tensor_descriptor((lanes, width), (pitch, 1)), F32, "<rows>")
    source, staged, result = (lang.make_tile_window(view, (lanes, width), None, rows) for view in (x, lds, out))
    lang.store_tile(staged, lang.load_tile(source))
    lang.store_tile(result, lang.load_tile(staged))


@pytest.mark.parametrize(
    ("target", "pitch", "width", "write_ways", "read_ways"),
    [
        ("sm_80", 1, 1, 1, 1),
        ("sm_80", 32, 1, 32, 32),
        ("sm_80", 33, 1, 1, 1),
        ("sm_80", 8, 4, 2, 2),
        ("gfx942", 32, 1, 32, 32),
        ("gfx950", 32, 1, 32, 32),  # 64 lanes on two of its 64 banks
        ("gfx950", 2, 1, 2, 2),
        ("gfx942", 4, 4, 1, 1),  # lanes 0-3 and 20-23 read banks 0-15 and 16-31
        ("gfx942", 16, 4, 4, 4),
    ],
)
def test_bank_conflicts_under_the_targets_lane_groups(target, pitch, width, write_ways, read_ways):
    report = strided.replace(target=target).simulate(
        normal(64 if "gfx" in target else 32, width, dtype=F32), pitch=pitch, width=width
    )
    write, read = (row for row in report.traffic if row.space == "LDS")
    assert (write.cost / write.least_cost, read.cost / read.least_cost) == (write_ways, read_ways)
    assert report.bank_conflicts == {row.line: row.cost - row.least_cost for row in (write, read) if write_ways > 1}
    assert ("assumed" in str(report)) == target.startswith("gfx")


def test_coalescing_and_why_a_vector_is_narrow():
    x = normal(32, 17, dtype=F32)[:, :4]
    report = strided.replace(target="sm_80").simulate(x, pitch=4, width=4)
    read, write = (row for row in report.traffic if row.space == "global")
    assert (read.vector_bytes, read.instructions, read.nbytes, read.least_cost / read.cost) == (4, 4, 512, 1 / 8)
    assert "x starts on" in read.why_no_wider or "not known to be a multiple of 2" in read.why_no_wider
    assert (write.vector_bytes, write.why_no_wider, write.cost) == (16, "", write.least_cost)
    assert read.why_no_wider in str(report)


def test_names_stay_text_in_a_notebook():
    page = strided.replace(target="sm_80").simulate(normal(32, 1, dtype=F32), pitch=1)._repr_html_()
    assert "&lt;rows&gt;" in page and "<rows>" not in page and page.count("<table>") == 2


@pytest.mark.parametrize(
    ("gemm", "counts", "operand_bytes"),
    [
        (COMP_V3.replace(target="gfx942"), {"mfma_f32_32x32x8f16": 4 * 4 * 16}, 2 * 2 * 128 * 160 * 2),
        (WARP_SPECIALIZED.replace(target="sm_90"), {"wgmma.m64n128k16.float16": 2 * 8}, 3 * 128 * 128 * 2),
    ],
    ids=["CompV3, which prefetches one tile too many", "WarpSpecialized"],
)
def test_matrix_instructions_and_traffic(gemm, counts, operand_bytes):
    report = gemm.simulate(*operands(128, 128, 128))
    moved = [sum(r.nbytes for r in report.traffic if r.space == "global" and r.writes == w) for w in (False, True)]
    assert (report.matrix_instructions, moved) == (counts, [operand_bytes, 128 * 128 * 2])


CHAIN = ep.ScaleScalarOp("alpha") >> ep.CShuffleEpilogue(lambda c: c + 1)


@pytest.mark.parametrize("gemm", [COMP_V3, WARP_SPECIALIZED.replace(target="sm_90")], ids=["CompV3", "WarpSpecialized"])
def test_snapshots_are_in_the_results_coordinates(gemm):
    a, b = operands(72, 136, 40, batch=(2,))
    out = np.empty((2, 136, 72), F16).swapaxes(1, 2)[:, ::-1]
    seen = gemm.replace(epilogue=CHAIN).simulate(a, b, alpha=2, out=out).snapshots
    assert list(seen) == ["accumulator", *(type(op).__name__ for op in CHAIN.ops)]
    assert_close(seen["accumulator"], *product(a, b))
    assert np.array_equal(seen["ScaleScalarOp"], 2 * seen["accumulator"])
    assert np.array_equal(seen["LoadFromLdsOp"], seen["ScaleScalarOp"].astype(F16))
    assert np.array_equal(seen["ElementwiseOp"].astype(F16), out)


def test_snapshots_that_grow_too_large_are_dropped(monkeypatch):
    monkeypatch.setattr(snapshots, "MOST_BYTES", 1000)
    with pytest.raises(pt.SpecError, match="simulate fewer blocks"):
        COMP_V3.simulate(*operands(64, 64, 8)).snapshots["accumulator"]


def test_at_runs_one_block_and_says_who_held_the_element():
    gemm = COMP_V3.replace(partitioner=pt.GemmTile1DPartitioner(), target="gfx942")
    a, b = operands(200, 200, 40)
    report = gemm.simulate(a, b, at=(64 + 45, 128 + 7))
    # Row 45 of the tile is row 13 of wave 2's 32 x 32 result, which MFMA puts in slot 5 of the upper 32 lanes.
    first = report.sightings[0]
    assert (report.blocks_run, first.block, first.warp, first.lane, first.slot) == (1, (6, 0, 0), 2, 32 + 7, 5)
    assert first.value == pytest.approx(product(a, b)[0][109, 135], abs=1e-4)
    ran = np.zeros((200, 200), bool)
    ran[64:128, 128:192] = True
    assert np.array_equal(report.output[ran], gemm(a, b)[ran]) and np.isnan(report.output[~ran]).all()
    assert np.array_equal(gemm.simulate(a, b, blocks=[6]).output, report.output, equal_nan=True)


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_one_element_of_a_huge_problem(target):
    a, b = normal(8192, 64), normal(8192, 64, seed=1).T
    report = Gemm(target=target).simulate(a, b, at=(-1, 5000), options=pt.SimulationOptions(compute_units=4096))
    assert report.blocks_run <= 2 < report.blocks
    assert report.output[-1, 5000] == pytest.approx(product(a[-1], b[:, 5000])[0], rel=1e-3)


@pytest.mark.parametrize(
    ("choice", "reason"),
    [
        ({"at": (64, 0)}, "lies outside out"),
        ({"at": 3}, "one int for each axis"),
        ({"blocks": [1]}, r"the grid is \(1, 1, 1\)"),
        ({"blocks": "0"}, "blocks has '0'"),
        ({"blocks": 0, "at": (0, 0)}, "pass one of them"),
        ({"options": {"check_finite": True}}, "SimulationOptions"),
    ],
)
def test_a_bad_choice_is_refused(choice, reason):
    with pytest.raises(pt.SpecError, match=reason):
        COMP_V3.simulate(*operands(64, 64, 8), **choice)


def test_debug_gets_whole_tiles_and_can_stop_the_run(monkeypatch):
    seen = []

    def look(label, tile, block):
        seen.append((label, tile.copy(), block))
        breakpoint()

    def epilogue(c):
        lang.debug(look, "c", c, lang.block_id())
        return c

    def interrupt():
        raise KeyboardInterrupt

    a, b = operands(64, 128, 8)
    monkeypatch.setattr("sys.breakpointhook", interrupt)
    with pytest.raises(KeyboardInterrupt):
        COMP_V3.replace(epilogue=epilogue)(a, b)
    [(label, tile, block)] = seen
    assert (label, block) == ("c", 0)
    assert_close(tile, *product(a, b[:, :64]))


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_run_says_so_once_and_shows_progress_on_a_terminal(monkeypatch, terminal):
    stream, clock = io.StringIO(), itertools.count(0, 100)
    stream.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "time", type("Time", (), {"monotonic": lambda: next(clock)}))
    COMP_V3(*operands(256, 64, 8))
    text = stream.getvalue()
    assert text.startswith("pytile: simulating gemm will take about 5 minutes") and text.count("blocks=") == 1
    assert ("simulating gemm: 50%, 200 s left" in text) == terminal


def test_a_later_launchs_quick_blocks_are_not_reckoned_at_the_pace_of_the_first(monkeypatch, capsys):
    # Each of the product's four blocks takes 30 s, and those that add the parts take no time.
    clock = itertools.chain(range(0, 120, 30), itertools.repeat(120))
    monkeypatch.setattr(progress, "time", type("Time", (), {"monotonic": lambda: next(clock)}))
    COMP_V3.replace(split_k=2)(*operands(64, 128, 128))
    assert capsys.readouterr().err == ""
