"""The problems and tilings that Hopper's cost model is measured on, and the file that holds their times."""

import csv
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pytile as pt
from pytile import lang, ops
from pytile.kernel.choosing import exact_context
from pytile.kernel.spec import call_of_spec

TIMES = Path(__file__).with_name("h100.csv")

# N, K and the layout of weights that are measured for every M of the grid.
WEIGHTS = [(4096, 4096, "rc"), (14336, 4096, "rc"), (2048, 8192, "rc"), (512, 2048, "rc"), (3072, 768, "rr")]
GRID = [8, 16, 32, *range(64, 4097, 64)]


def fused(c, bias, gate, residual):
    return lang.fast_gelu(c + bias) * gate + residual


class Problem(NamedTuple):
    """In bf16. The layout is A's and B's, as r (row-major) or c (column-major)."""

    m: int
    n: int
    k: int
    layout: str
    epilogue: str = ""  # or "fused"

    def spec(self, **fields) -> ops.Gemm:
        return ops.Gemm(epilogue=fused if self.epilogue else None, **{"target": "sm_90", **fields})

    def arrays(self) -> dict[str, pt.TensorSpec]:
        """The call's arguments, by name."""
        m, n, k = self.m, self.n, self.k
        arrays = {
            "a": pt.TensorSpec((m, k), pt.bfloat16, (k, 1) if self.layout[0] == "r" else (1, m)),
            "b": pt.TensorSpec((k, n), pt.bfloat16, (n, 1) if self.layout[1] == "r" else (1, k)),
            "out": pt.TensorSpec((m, n), pt.bfloat16, (n, 1)),
        }
        if self.epilogue:
            arrays |= {"bias": pt.TensorSpec((n,), pt.bfloat16, (1,)), "gate": arrays["out"], "residual": arrays["out"]}
        return arrays


class Tiling(NamedTuple):
    """Spelt as 128x256w8c2s1, then p for pingpong, and a and b for the operands that are streamed."""

    m: int
    n: int
    warps: int
    cluster: int
    split_k: int
    pingpong: bool
    stream_a: bool
    stream_b: bool

    def __str__(self) -> str:
        flags = "".join(letter for letter, is_set in zip("pab", self[5:]) if is_set)
        return f"{self.m}x{self.n}w{self.warps}c{self.cluster}s{self.split_k}{flags}"

    @staticmethod
    def parse(text: str) -> "Tiling":
        *numbers, flags = re.fullmatch(r"(\d+)x(\d+)w(\d+)c(\d+)s(\d+)(\w*)", text).groups()
        return Tiling(*map(int, numbers), "p" in flags, "a" in flags, "b" in flags)

    @staticmethod
    def of(shape: pt.TileGemmShape, pipeline: pt.GemmPipelineWarpSpecialized, split_k: int) -> "Tiling":
        flags = pipeline.pingpong, pipeline.stream_a, pipeline.stream_b
        return Tiling(*shape.block_tile[:2], shape.num_warps, pipeline.cluster, split_k, *flags)

    def fields(self) -> dict[str, object]:
        pipeline = pt.GemmPipelineWarpSpecialized(
            cluster=self.cluster, pingpong=self.pingpong, stream_a=self.stream_a, stream_b=self.stream_b
        )
        shape = pt.TileGemmShape((self.m, self.n, 64), (self.warps, 1, 1), (16, self.n, 16))
        return {"shape": shape, "pipeline": pipeline, "split_k": self.split_k}


def list_problems() -> Iterator[Problem]:
    for n, k, layout in WEIGHTS:
        yield from (Problem(m, n, k, layout) for m in GRID)
    yield from (Problem(m, 128256, 2048, "rc") for m in (8, 64, 128, 192, 256, 320, 512, 1024, 2048))
    numbers = random.Random(0)
    for layout, epilogue, count in (("rc", "", 70), ("rr", "", 14), ("cr", "", 10), ("rc", "fused", 14)):
        while count:
            step = numbers.choice([8, 64, 128, 128, 256])
            m, n, k = (max(1, round(2 ** numbers.uniform(low, 14.5) / step)) * step for low in (4, 8, 8))
            if 2e8 < m * n * k < 3e11:
                count -= 1
                yield Problem(m, n, k, layout, epilogue)


def write_times(path: Path, card: str, times: dict[Problem, dict[Tiling, float]]) -> None:
    """A row for each problem, whose last column pairs each tiling with its microseconds."""
    with path.open("w", newline="") as file:
        file.write(f"# {card}\n")
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow([*Problem._fields, "microseconds"])
        for problem, own in times.items():
            rows.writerow([*problem, " ".join(f"{tiling}={time:.4g}" for tiling, time in own.items())])


def read_times(path: Path) -> dict[Problem, dict[Tiling, float]]:
    times = {}
    for m, n, k, layout, epilogue, pairs in csv.reader(path.read_text().splitlines()[2:]):
        own = (pair.split("=") for pair in pairs.split())
        times[Problem(int(m), int(n), int(k), layout, epilogue)] = {Tiling.parse(x): float(time) for x, time in own}
    return times


# They keep their traces. A persistent grid rules out the kernels that are fitted to short sizes.
_SPECS = {
    epilogue: Problem(0, 0, 0, "", epilogue).spec(traits=pt.TileGemmTraits(persistent=True))
    for epilogue in ("", "fused")
}


def default_and_context(problem: Problem) -> tuple[Tiling, pt.ChoiceContext]:
    """The kernel that the problem gets, and its exact sizes, as the tuner has them."""
    spec = _SPECS[problem.epilogue]
    chosen = spec.plan(**problem.arrays()).spec
    context = exact_context(spec, call_of_spec(spec, (), problem.arrays()))
    return Tiling.of(chosen.shape, chosen.pipeline, chosen.split_k), context


def ranked_tilings(problem: Problem, context: pt.ChoiceContext) -> Iterator[Tiling]:
    """For the exact sizes, the model's best first."""
    for fields in _SPECS[problem.epilogue].list_candidates(context):
        yield Tiling.of(fields["shape"], fields["pipeline"], fields["split_k"])
