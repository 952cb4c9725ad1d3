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


def _scale(dtype: str, **options: object) -> Launch:
    return Launch(kernels.scale, _arrays(dtype, (8192, 8192), (8192, 8192)), options)


def _transpose(pad: int) -> Launch:
    return Launch(kernels.transpose, _arrays("float32", (8192, 8192), (8192, 8192)), {"pad": pad, "vector": 1})


def _matmul(m: int, n: int, k: int, warps: int = 4, **options: object) -> Launch:
    return Launch(kernels.matmul.replace(warps=warps), _arrays("float16", (m, k), (n, k), (m, n)), options)


FAULTS = {
    "narrow access": Fault(
        _scale("int8", tile=(32, 256), vector=1), _scale("int8", tile=(32, 256)), "lang.load_tile(own_window(x"
    ),
    "bank conflict": Fault(_transpose(pad=0), _transpose(pad=1), "turned = "),
    "spill": Fault(
        _matmul(4096, 4096, 4096, tile=(256, 128, 32)),
        _matmul(4096, 4096, 4096, warps=8, tile=(256, 128, 32)),
        "gemm.zeros()",
    ),
    "low occupancy": Fault(
        _scale("float16", idle_lds=60_000, tile=(8, 128)), _scale("float16", tile=(8, 128)), "(idle_lds,)"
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
