"""What every operator comes down to."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import attrs

from pytile import epilogue as ep
from pytile import lang
from pytile.core.errors import SpecError
from pytile.core.index import Index, multiple_of
from pytile.epilogue.arguments import ChainArguments
from pytile.epilogue.columns import in_tile_order
from pytile.epilogue.runner import Handover, run_chain
from pytile.gemm.quantization import Sides, with_views_seen
from pytile.gemm.regions import Groups, Sizes
from pytile.lang.view import source_of, tensor_of
from pytile.layout.runs import run_length, with_padded_runs
from pytile.quantization.encoding import WHOLE_AXIS

Axis = Literal["m", "n", "k"]


@attrs.frozen
class GemmProblem:
    """`out[g, m, n] = epilogue(sum over k of a[g, m, k] * b[g, n, k])`, as views. Operators make these.

    An operand's view may be gathered or computed. For a pipeline that `applies_scales`, `quantization` has the side
    inputs of A and of B, and the product of each block along K has to be multiplied by their scales.
    """

    a: lang.TensorView
    b: lang.TensorView
    _e: ChainArguments
    _groups: Groups | None = None
    precision: str = attrs.field(default="exact", kw_only=True)  # the operator's, to pass on to `lang.BlockGemm`
    quantization: Sides = attrs.field(default=(None, None), kw_only=True)

    @property
    def out(self) -> lang.TensorView:
        """The result, as [batch, m, n]."""
        return self._e.out

    @property
    def arrays(self) -> Mapping[str, lang.TensorView]:
        """The epilogue's inputs and further outputs, but not its reductions, by name. Each is seen like the result."""
        return dict(self._e.arrays)

    @property
    def inputs(self) -> Mapping[str, lang.TensorView]:
        """Those of `arrays` that are only read."""
        return self._e.inputs

    @property
    def wide_arrays(self) -> Mapping[str, lang.TensorView]:
        """Those of the ops before a `NarrowingOp`, which are not among `arrays`."""
        return dict(self._e.wide)

    @property
    def column_parts(self) -> int:
        """The columns of sums for each of the result: 2 under a gate. Tiles and `sizes` count those of the sums."""
        return self._e.narrowing.parts

    @property
    def is_in_halves(self) -> bool:
        """Whether each tile takes its columns from `column_parts` places in B. An item's windows see to that."""
        return self._e.narrowing.is_in_halves

    @property
    def slice_multiple(self) -> tuple[int, int]:
        """The rows and the columns of the result that the epilogue's slices must hold multiples of."""
        return self._e.slice_multiple

    @property
    def is_scaled(self) -> bool:
        """Whether an operand has `quantization`."""
        return any(self.quantization)

    @property
    def has_plain_operands(self) -> bool:
        """Whether A and B lie in memory as they are: not gathered, quantized or computed, and within 1 GiB forwards."""
        if self.is_scaled or source_of(self.a) or source_of(self.b):
            return False
        return not any(tensor.wide or tensor.reversed for tensor in map(tensor_of, (self.a, self.b)))

    @property
    def scales_change_along_k(self) -> bool:
        """If not, it is enough to scale the whole sums, once."""
        return any(side.block[1] != WHOLE_AXIS for side in self.quantization if side)

    @property
    def sum_dtype(self) -> lang.DType:
        """Of the accumulator that the epilogue gets. Scales make floats of integers' sums."""
        return lang.element_type("float32") if self.is_scaled else lang.arithmetic_type(self.a.dtype)

    def scale_depth(self, depth: int) -> int:
        """The K, within a tile of this depth, for which both operands' scales are sure to stay the same."""
        return math.gcd(depth, *(side.block[1] for side in self.quantization if side))

    def shares_one_scale(self, side: int, tile_rows: int, rows: int) -> bool:
        """Whether each run of `rows` in a tile of A (`side` 0) or of B (1) is sure to."""
        quantization = self.quantization[side]
        if quantization is None or quantization.block[0] == WHOLE_AXIS:
            return quantization is not None
        if side == 0 and self.has_groups_of_rows:  # which start on any row
            return False
        starts = tile_rows
        if side == 1 and self.is_in_halves:  # the tile has rows from several places
            starts = math.gcd(tile_rows // self.column_parts, multiple_of(self.out.shape[2]))
        return math.gcd(starts, quantization.block[0]) % rows == 0

    @property
    def is_grouped(self) -> bool:
        """Whether it is several GEMMs of different sizes. The views then hold for the current work item alone."""
        return self._groups is not None

    @property
    def has_groups_of_rows(self) -> bool:
        """Whether its groups may differ in M. Those along K differ only in their items' steps."""
        return self._groups is not None and self._groups.each[0][2] is not None

    @property
    def sizes(self) -> Sizes:
        """The batch, M, N and K; of groups, typical ones."""
        if self._groups:
            batch, m, n, k = self._groups.typical
            return batch, m, n, k
        batch, m, columns = self.out.shape
        return batch, m, columns * self.column_parts, self.a.shape[2]

    def _views_along(self, axis: Axis) -> dict[str, tuple[lang.TensorView, int]]:
        """The two views that have the axis, and its place in each."""
        places = {"m": {"a": 1, "out": 1}, "n": {"b": 1, "out": 2}, "k": {"a": 2, "b": 2}}[axis]
        return {name: (getattr(self, name), place) for name, place in places.items()}

    def run_length(self, axis: Axis) -> int | None:
        """Where "m", "n" or "k" merges several axes, the fastest one's length, if constant: a tap's channels, say."""
        lengths = (run_length(view.descriptor, place) for view, place in self._views_along(axis).values())
        return min(filter(None, lengths), default=None)

    def with_padded_runs(self, axis: Axis, multiple: int) -> "GemmProblem":
        """The same product, with zeros after each run of an axis up to a multiple, so that no box straddles two runs.

        It is this problem where that cannot be done. Padding M or N moves the result's coordinates, so an epilogue's
        arrays forbid it.
        """
        run = self.run_length(axis)
        has_arrays = self._e.arrays or self._e.reductions or works_on_blocks(self)
        if run is None or run % multiple == 0 or self.is_grouped or (axis != "k" and has_arrays):
            return self
        views = {"a": self.a, "b": self.b, "out": self.out}
        for name, (view, place) in self._views_along(axis).items():
            descriptor = with_padded_runs(view.descriptor, place, run, lang.ceil_div(run, multiple) * multiple)
            if descriptor is None:
                return self
            views[name] = view.with_descriptor(descriptor)
        return attrs.evolve(self, a=views["a"], b=views["b"], e=attrs.evolve(self._e, out=views["out"]))

    def in_tile_order(self, tile_columns: int) -> "GemmProblem":
        """As a pipeline gets it. Under a gate in halves, B's rows are seen so that each tile has both of its parts."""
        if not self.is_in_halves:
            return self

        def see(view: lang.TensorView) -> lang.TensorView:
            return in_tile_order(view, self.column_parts, self.out.shape[2], tile_columns)

        of_a, of_b = self.quantization
        return attrs.evolve(self, b=see(self.b), quantization=(of_a, of_b and with_views_seen(of_b, see)))

    def run_epilogue(
        self,
        chain: ep.EpilogueChainer,
        accumulator: lang.Tile,
        origin: Sequence[Index],
        *,
        slice_lengths: tuple[int, int] | None = None,
        lds_is_idle: bool = False,
    ) -> None:
        """For an operator with a kernel of its own, what `GemmWork.finish` is for a pipeline.

        `origin` is the accumulator's batch, row and column in the result, at multiples of its shape. Cover the result
        once, and call `finish_reductions` after the launch.
        """
        if not isinstance(chain, ep.EpilogueChainer):
            raise SpecError(f"run_epilogue got {chain!r}; pass a chain, such as ep.Default2DEpilogue(function).")
        run_chain(chain, self._e, accumulator, origin, Handover(slice_lengths, lds_is_idle=lds_is_idle))

    def finish_reductions(self, name: str) -> None:
        """Traces the launches that complete the epilogue's reductions, if any. Their names start with `name`."""
        for number, reduction in enumerate(self._e.reductions.values()):
            reduction.join(f"{name}_reduce_{number}")


def arguments_of(problem: GemmProblem) -> ChainArguments:
    return problem._e


def groups_of(problem: GemmProblem) -> Groups | None:
    return problem._groups


def with_results_seen(problem: GemmProblem, see: Callable[[lang.TensorView], lang.TensorView]) -> GemmProblem:
    """With another view of the result, and of each of the epilogue's arrays."""
    arrays = {name: see(view) for name, view in problem.arrays.items()}
    return attrs.evolve(problem, e=attrs.evolve(problem._e, out=see(problem.out), arrays=arrays))


def works_on_blocks(problem: GemmProblem) -> bool:
    return bool(problem._e.shaped) or problem.slice_multiple != (1, 1)


def is_plain(problem: GemmProblem) -> bool:
    """Whether its operands and its result lie in memory as they are multiplied, element for element."""
    is_derived = any(source_of(view) for view in (problem.a, problem.b, problem.out))
    return not (is_derived or problem.is_scaled or problem.column_parts > 1 or works_on_blocks(problem))
