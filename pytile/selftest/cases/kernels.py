"""Kernels as a user writes them: a product, sums across lanes, atomics and conversions."""

from collections.abc import Iterator

import ml_dtypes
import numpy as np

import pytile as pt
from pytile import lang, ops
from pytile.core.dtypes import BF16, F16, F32, FLOAT8, I32, DType
from pytile.selftest.case import HALVES, Call, Case, Inputs

_TILE = 64
_BLOCKS = 12  # that update each element at once


def _matmul(a: lang.TensorView, b: lang.TensorView, out: pt.Out) -> None:
    top, left = _TILE * lang.block_id(0), _TILE * lang.block_id(1)
    gemm = lang.make_gemm((_TILE, _TILE, _TILE), a.dtype)
    c = gemm.zeros()

    def windows(step: lang.Index) -> tuple[lang.TileWindow, ...]:
        corners = [(a, (top, step * _TILE)), (b, (left, step * _TILE))]
        return tuple(lang.make_tile_window(view, (_TILE, _TILE), corner) for view, corner in corners)

    for _step, (a_stage, b_stage) in lang.pipelined(lang.ceil_div(a.shape[1], _TILE), windows):
        gemm(c, a_stage, b_stage)
    lang.store_tile(lang.make_tile_window(out, (_TILE, _TILE), (top, left)), c)


def _across_lanes(x: lang.TensorView, out: pt.Out) -> None:
    tile = lang.load_tile(lang.make_tile_window(x, (_TILE, _TILE)))
    mixed = lang.scan(tile, "sum", 1) + lang.reduce(tile, "max", 0) + lang.reduce(tile, "sum")
    lang.store_tile(lang.make_tile_window(out, (_TILE, _TILE)), mixed)


def _update(x: lang.TensorView, total: pt.InOut, op: pt.Const) -> None:
    tile = lang.load_tile(lang.make_tile_window(x, (8, 256), (8 * lang.block_id(), 0)))
    lang.update_tile(lang.make_tile_window(total, (8, 256)), tile, op)


def _count(values: lang.TensorView, counts: pt.InOut) -> None:
    own = lang.allocate_lds((_TILE,), I32)
    lang.store_tile(lang.make_tile_window(own, (_TILE,)), 0)
    lang.block_sync_lds()
    lang.fetch_update(own, 1, lang.load_tile(lang.make_tile_window(values, (512,), (512 * lang.block_id(),)), fill=-1))
    lang.block_sync_lds()
    of_the_block = lang.load_tile(lang.make_tile_window(own, (_TILE,)))
    lang.update_tile(lang.make_tile_window(counts, (_TILE,)), of_the_block, "atomic_add")


def _own_product(inputs: Inputs) -> Call:
    a, b = inputs.normal(F16, 150, 200), inputs.normal(F16, 100, 200)
    kernel = pt.kernel(grid=(3, 2), warps=4, reference=lambda a, b: a @ b.T)(_matmul)
    return Call.of(kernel, a, b, np.zeros((150, 100), F32))


def _own_sums(inputs: Inputs) -> Call:
    kernel = pt.kernel(grid=1, warps=4, reference=lambda x: x.cumsum(1) + x.max(0) + x.sum())(_across_lanes)
    return Call.of(kernel, inputs.normal(F32, _TILE, _TILE), np.zeros((_TILE, _TILE), F32))


def _atomic(op: str, dtype: DType, inputs: Inputs) -> Call:
    """On small whole numbers, whose sums are exact in any order."""
    x = inputs.random.integers(-8, 9, (_BLOCKS, 8, 200))
    start = inputs.random.integers(-8, 9, (8, 200))
    expected = start + x.sum(0) if op == "add" else np.maximum(start, x.max(0))
    kernel = pt.kernel(grid=_BLOCKS, warps=4)(_update)
    call = Call.of(kernel, x.reshape(-1, 200).astype(dtype), start.astype(dtype), op=f"atomic_{op}")
    return call.giving(lambda: expected)


def _histogram(inputs: Inputs) -> Call:
    values = inputs.random.integers(0, _TILE, 512 * _BLOCKS - 5, np.int32)
    call = Call.of(pt.kernel(grid=_BLOCKS, warps=4)(_count), values, np.zeros(_TILE, I32))
    return call.giving(lambda: np.bincount(values, minlength=_TILE))


def _every_value(dtype: DType) -> np.ndarray:
    return np.arange(256**dtype.itemsize).astype(f"uint{8 * dtype.itemsize}").view(dtype)


def _widening(dtype: DType, inputs: Inputs) -> Call:
    codes = _every_value(dtype)
    return Call.of(ops.Elementwise(lambda x: x, out_dtype=F32), codes).giving(lambda: codes.astype(F32)).exactly()


def _narrowing(dtype: DType, inputs: Inputs) -> Call:
    """Every tie between two values of the type, the floats next to each tie, and those that are out of range."""
    values = _every_value(dtype).astype(F32)
    values = np.unique(values[np.isfinite(values)])
    ties = values[:-1] / 2 + values[1:] / 2
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), [1e9, -1e9, np.nan]], dtype=F32)
    largest = float(ml_dtypes.finfo(dtype).max) if dtype in FLOAT8 else np.inf  # these saturate
    call = Call.of(ops.Elementwise(lambda x: x, out_dtype=dtype), x)
    return call.giving(lambda: x.clip(-largest, largest).astype(dtype)).exactly()


def cases(target: pt.Target) -> Iterator[Case]:
    yield Case.of("kernel/matmul", _own_product)
    yield Case.of("kernel/scan-and-reduce", _own_sums)
    for op, dtype in [("add", F32), ("add", F16), ("add", BF16), ("max", F32)]:
        yield Case.of(f"atomic/{op}-{dtype}", _atomic, op, dtype)
    yield Case.of("atomic/histogram", _histogram)
    for dtype in (*HALVES, *FLOAT8):
        yield Case.of(f"convert/from-{dtype}", _widening, dtype)
        yield Case.of(f"convert/to-{dtype}", _narrowing, dtype)
