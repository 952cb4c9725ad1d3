"""A kernel with one planted fault of each kind, and its mended twin. Needs no PyTorch."""

from typing import NamedTuple

from explain_model import kernels

import pytile as pt


class Launch(NamedTuple):
    spec: pt.KernelSpec
    arrays: list[pt.TensorSpec]
    options: dict[str, object]

    def plan(self, target: str) -> pt.Plan:
        return self.spec.replace(target=target).plan(*self.arrays, **self.options)


class Fault(NamedTuple):
    planted: Launch
    mended: Launch
    line: str  # some text of the line that is to blame


def _arrays(dtype: str, *shapes: tuple[int, ...]) -> list[pt.TensorSpec]:
    return [pt.TensorSpec(shape, dtype) for shape in shapes]


def _scale(columns: int) -> Launch:
    return Launch(kernels.scale, _arrays("float16", (8192, columns), (8192, columns)), {})


def _transpose(**options: object) -> Launch:
    return Launch(kernels.transpose, _arrays("float32", (8192, 8192), (8192, 8192)), {"vector": 1, **options})


def _matmul(m: int, n: int, k: int, warps: int = 4, **options: object) -> Launch:
    return Launch(kernels.matmul.replace(warps=warps), _arrays("float16", (m, k), (n, k), (m, n)), options)


FAULTS = {
    "narrow access": Fault(_scale(8191), _scale(8192), "values = lang.load_tile(own_window(x"),
    "bank conflict": Fault(_transpose(pad=0), _transpose(pad=1), "turned = "),
    "spill": Fault(
        _matmul(4096, 4096, 4096, tile=(256, 128, 32)),
        _matmul(4096, 4096, 4096, warps=8, tile=(256, 128, 32)),
        "gemm.zeros()",
    ),
    "low occupancy": Fault(
        _transpose(tile=(32, 32), pad=449), _transpose(tile=(32, 32), pad=1), "lang.make_tile_window(lds, tile)"
    ),
    # 144 tiles for the H100's 132 compute units, against as many as fill it.
    "short last wave": Fault(
        _matmul(3072, 1536, 8192, warps=8, tile=(256, 128, 32)),
        _matmul(3072, 1536, 8192, tile=(96, 128, 32)),
        "@pt.kernel(grid=lambda out",
    ),
    "no prefetch": Fault(
        _matmul(1408, 1536, 8192, warps=8, tile=(128, 128, 32), staging="lds"),
        _matmul(1408, 1536, 8192, warps=8, tile=(128, 128, 32), staging="prefetch"),
        "fresh = ",
    ),
}
