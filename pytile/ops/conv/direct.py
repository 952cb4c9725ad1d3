"""What a direct kernel is told and what it supplies, and the choice between it and the GEMM kernel."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import pytile as pt
from pytile import epilogue as ep
from pytile.lang import TensorView
from pytile.ops.conv.shapes import Convolution

DirectTile = tuple[int, ...]  # a value of the field `direct_tile`

# The GEMM kernel, for each compute unit: it gathers A's elements, and multiplies whole tiles however few are in use.
_GATHERED_PER_SECOND = 4e9
_NARROWEST_TILE = 16
_LAUNCH_SECONDS = 6e-6


class DirectCase(NamedTuple):
    """A kind of call. Only the batch is known at run time."""

    conv: Convolution
    first: TensorView  # the operands, as [N, C, *space] or [K, C, *filter]
    second: TensorView
    problems: Sequence[pt.GemmProblem]  # the implicit GEMMs, whose coordinates the epilogue sees
    chain: ep.EpilogueChainer
    target: pt.Target
    operator: pt.GemmOperator
    symbols: pt.Symbols
    choice: pt.ChoiceContext | None = None  # while the open fields are chosen


class Offer(NamedTuple):
    seconds: float  # an estimate
    tile: DirectTile


class DirectKernel(Protocol):
    """One direction's. A module with these functions will do."""

    def may_beat_gemm(self, conv: Convolution) -> bool:
        """Other convolutions are spared the estimates."""

    def why_not(self, case: DirectCase) -> str | None:
        """Why no tile can serve the case, as words that follow "but". Every convolution asks, so it is quick."""

    def offers(self, case: DirectCase, batch: int) -> Sequence[Offer]:
        """At least one, the fastest first. Each serves any batch."""

    def gemm_seconds(self, case: DirectCase, batch: int) -> float:
        """What the GEMM kernel would take, to compare with the offers."""

    def precision(self, case: DirectCase, tile: DirectTile) -> str:
        """That of the tile's products."""

    def trace(self, program: pt.ProgramTrace, name: str, case: DirectCase, tile: DirectTile) -> None:
        """Refuses a tile that it cannot obey."""


def gemm_seconds(conv: Convolution, batch: int, target: pt.Target) -> float:
    """Roughly, and only for narrow groups."""
    pixels = batch * math.prod(axis.outputs for axis in conv.space)
    depth = max(_NARROWEST_TILE, conv.channels * math.prod(axis.taps for axis in conv.space))
    return _LAUNCH_SECONDS + conv.groups * pixels * depth / (_GATHERED_PER_SECOND * target.compute_units)
