"""The problems and tilings that Hopper's cost model is measured on, and the file that holds their times."""

import ast
import csv
import dataclasses
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

sys.path.append(str(Path(__file__).resolve().parents[1]))

import problems
import random_problems
from problems import Conv, Grouped, Matmul, Problem
from torch import Tensor

import pytile as pt
from pytile import lang
from pytile.kernel.choosing import exact_context
from pytile.kernel.spec import call_of_spec

TIMES = Path(__file__).with_name("h100.csv")

# N, K and the layout of weights that are measured for every M of the grid.
WEIGHTS = [(4096, 4096, "rc"), (14336, 4096, "rc"), (2048, 8192, "rc"), (512, 2048, "rc"), (3072, 768, "rr")]
GRID = [8, 16, 32, *range(64, 4097, 64)]
DRAWN = 300
# They rule out copies, the direct convolutions, and the kernels that are fitted to short sizes.
TRAITS = pt.TileGemmTraits(persistent=True, realign=False)


def fused(c: lang.Tile, bias: lang.Tile, gate: lang.Tile, residual: lang.Tile) -> lang.Tile:
    return lang.fast_gelu(c + bias) * gate + residual


@dataclasses.dataclass(frozen=True, repr=False)
class Fused(Matmul):
    def spec(self, **fields: object) -> pt.Operator:
        return super().spec(epilogue=fused, **fields)

    def arguments(self) -> tuple[tuple[Tensor, Tensor], dict[str, object]]:
        result = (self.a[0], self.b[1])
        shapes = {"bias": result[1:], "gate": result, "residual": result}
        operands, _ = super().arguments()
        return operands, {name: problems.random_array(shape, self.dtype) for name, shape in shapes.items()}


class Tiling(NamedTuple):
    """Spelt as 128x256x64w8c2s1, then p for pingpong, and a and b for the operands that are streamed."""

    m: int
    n: int
    k: int
    warps: int
    cluster: int
    split_k: int
    pingpong: bool
    stream_a: bool
    stream_b: bool

    def __str__(self) -> str:
        flags = "".join(letter for letter, is_set in zip("pab", self[6:]) if is_set)
        return f"{self.m}x{self.n}x{self.k}w{self.warps}c{self.cluster}s{self.split_k}{flags}"

    @staticmethod
    def parse(text: str) -> "Tiling":
        *numbers, flags = re.fullmatch(r"(\d+)x(\d+)x(\d+)w(\d+)c(\d+)s(\d+)(\w*)", text).groups()
        return Tiling(*map(int, numbers), "p" in flags, "a" in flags, "b" in flags)

    @staticmethod
    def of(shape: pt.TileGemmShape, pipeline: pt.GemmPipelineWarpSpecialized, split_k: int) -> "Tiling":
        flags = pipeline.pingpong, pipeline.stream_a, pipeline.stream_b
        return Tiling(*shape.block_tile, shape.num_warps, pipeline.cluster, split_k, *flags)

    @property
    def shape(self) -> pt.TileGemmShape:
        return pt.TileGemmShape((self.m, self.n, self.k), (self.warps, 1, 1))

    def spec_for(self, problem: Problem) -> pt.Operator:
        pipeline = pt.GemmPipelineWarpSpecialized(
            cluster=self.cluster, pingpong=self.pingpong, stream_a=self.stream_a, stream_b=self.stream_b
        )
        return problem.spec(shape=self.shape, pipeline=pipeline, split_k=self.split_k, traits=TRAITS, target="sm_90")


def stand_ins(problem: Problem) -> tuple[tuple[pt.TensorSpec, ...], dict[str, object]]:
    """The call's arguments, without data."""

    def without_data(value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        return pt.TensorSpec(tuple(value.shape), str(value.dtype).removeprefix("torch."), value.stride())

    with mock.patch.object(problems, "DEVICE", "meta"):
        operands, keywords = dataclasses.replace(problem).arguments()  # a copy, as a problem may keep its arrays
    return tuple(map(without_data, operands)), {name: without_data(value) for name, value in keywords.items()}


def candidates_of(problem: Problem, **fields: object) -> Iterator[dict[str, object]]:
    """For the exact sizes, as the tuner has them, and the model's best first."""
    spec = problem.spec(traits=TRAITS, target="sm_90", **fields)
    return iter(spec.list_candidates(exact_context(spec, call_of_spec(spec, *stand_ins(problem)))))


def ranked_tilings(problem: Problem) -> Iterator[Tiling]:
    """None where Hopper's pipeline is not the default."""
    for fields in candidates_of(problem):
        if isinstance(fields["pipeline"], pt.GemmPipelineWarpSpecialized):
            yield Tiling.of(fields["shape"], fields["pipeline"], fields["split_k"])


def list_problems() -> Iterator[Problem]:
    for n, k, layout in WEIGHTS:
        yield from (Matmul((m, k), (k, n), layout) for m in GRID)
    yield from (Fused((m, k), (k, n)) for m in (512, 3000, 16384) for n in (768, 4096) for k in (512, 4096))
    rng, count = random.Random(0), 0
    while count < DRAWN:
        problem = random_problems.draw(rng)
        is_of_a_kind = isinstance(problem, Matmul | Grouped | Conv) and problem.dtype != "float32"
        if is_of_a_kind and next(ranked_tilings(problem), None):
            count += 1
            yield problem


def weight_of(problem: Problem) -> Problem:
    """The same for problems that differ only in the rows of one matrix."""
    is_one_matrix = isinstance(problem, Matmul) and len(problem.a) == 2 and problem.layout[0] == "r"
    return dataclasses.replace(problem, a=(0, problem.a[1])) if is_one_matrix else problem


Times = dict[Problem, dict[Tiling, float]]


def write_times(path: Path, card: str, times: Times) -> None:
    """A row for each problem, whose second column pairs each tiling with its microseconds."""
    with path.open("w", newline="") as file:
        file.write(f"# {card}\n")
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow(["problem", "microseconds"])
        for problem, own in times.items():
            rows.writerow([problem, " ".join(f"{tiling}={time:.4g}" for tiling, time in own.items())])


def parse_problem(text: str) -> Problem:
    call = ast.parse(text, mode="eval").body
    [kind] = [kind for kind in (Matmul, Fused, Grouped, Conv) if kind.__name__ == call.func.id]
    return kind(**{keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords})


def read_times(path: Path) -> Times:
    times = {}
    for problem, pairs in csv.reader(path.read_text().splitlines()[2:]):
        own = (pair.split("=") for pair in pairs.split())
        times[parse_problem(problem)] = {Tiling.parse(tiling): float(time) for tiling, time in own}
    return times
