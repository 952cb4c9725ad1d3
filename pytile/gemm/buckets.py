"""All that the choice may know of a call's sizes and strides, and how each is rounded."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from pytile import lang
from pytile.core.evaluation import evaluate
from pytile.core.index import Index, same, variables
from pytile.gemm.case import Floats, GemmSizes
from pytile.gemm.offers import Offer, pads_of
from pytile.gemm.problem import GemmProblem, groups_of
from pytile.gemm.rounding import Rounding, rule_of
from pytile.gemm.ways import Way
from pytile.kernel.operator import Bucket

AXES = ("m", "n", "k")
# A bucket of M or N is at most 0.8% wider than a tile's grain makes it, since one more tile can be one more wave.
_BITS = {"batch": 7, "m": 8, "n": 8, "k": 5}
_KEPT_BATCHES = 8
_ELEMENTS = Rounding(grain=1, bits=6)
_LINE_BYTES = 128


def largest_problem(problems: Sequence[GemmProblem]) -> int:
    """Its number. The problems of one call grow together, so it is found with every size at one value."""

    def volume(number: int) -> int:
        sizes = problems[number].sizes
        return math.prod(evaluate(size, dict.fromkeys(variables(size), 256)) for size in sizes)

    return 0 if len(problems) == 1 else max(range(len(problems)), key=volume)


def _straddles_lines(view: lang.TensorView, lengths: tuple[Index, Index], is_grouped: bool) -> Index:
    """1 if rows start in the middle of cache lines, and else 0. `lengths` are those of the view's last two axes."""
    axes = lang.strided_axes(view)
    along = 0 if axes and lang.contiguous_axis(view) == 0 else 1
    pitch = lengths[along]  # if the rows are packed, which is assumed where only the kernel knows the stride
    if axes and not is_grouped:
        # A lone row has any stride. It counts as packed, so that it shares the kernels of several rows.
        pitch = lang.where(lengths[1 - along] > 1, axes[2 - along][-1].stride, pitch)
    return pitch % (_LINE_BYTES // view.dtype.itemsize) != 0


def _sharing(view: lang.TensorView, is_grouped: bool) -> str:
    """Which coordinates see the same element: "none", all the "batches", or "other" ones, as taps do."""
    axes = lang.strided_axes(view)
    if is_grouped:
        return "none"
    if axes is None:
        return "other"
    repeats = [[same(stride, 0) for length, stride in parts if not same(length, 1)] for parts in axes]
    if any(repeats[1]) or any(repeats[2]) or (any(repeats[0]) and not all(repeats[0])):
        return "other"
    return "batches" if any(repeats[0]) else "none"


@functools.lru_cache(maxsize=64)
def _divisor_rule(multiple_of_tiles: int) -> Callable[[int], int]:
    return functools.partial(math.gcd, multiple_of_tiles)


class Buckets:
    """Names the quantities, and turns their values back into sizes. A constant is not named, and not rounded."""

    def __init__(self, problems: Sequence[GemmProblem], largest: int, offers: Sequence[Offer]) -> None:
        problem = problems[largest]
        self.named: dict[str, Bucket] = {}
        self.roundings: dict[str, Rounding] = {}  # of the sizes that are not constants
        self._constants: dict[str, int] = {}
        self._itemsize = problem.a.dtype.itemsize
        self._also_divided: list[list[str]] = [[], [], []]

        # 1. The sizes, to the grain of the tiles. Where a pad may be left out, they must still tell what divides them.
        may_skip_pads = [any(not pads_of(offer.case.traits)[axis] for offer in offers) for axis in range(3)]
        batch, *lengths = problem.sizes
        self._add_size("batch", batch, Rounding(1, _BITS["batch"], _KEPT_BATCHES if any(may_skip_pads) else None))
        for axis, name in enumerate(AXES):
            tiles = {offer.shape.block_tile[axis] for offer in offers}
            grain = math.gcd(*tiles)
            self._add_size(name, lengths[axis], Rounding(grain, _BITS[name], grain if any(may_skip_pads) else None))
            if may_skip_pads[axis]:
                self._add_divisors(axis, problems, lengths[axis], math.lcm(*tiles))

        # 2. What the layouts add.
        m, n, k = lengths
        for name, view, own in (("a", problem.a, (m, k)), ("b", problem.b, (n, k)), ("out", problem.out, (m, n))):
            self._add(f"{name}_straddles", _straddles_lines(view, own, problem.is_grouped), None)
        self.sharing = {"a": _sharing(problem.a, problem.is_grouped), "b": _sharing(problem.b, problem.is_grouped)}
        for name, view in (("a", problem.a), ("b", problem.b)):
            if self.sharing[name] == "other":
                self._add(f"{name}_elements", lang.abs(view.descriptor.element_space_size), rule_of(_ELEMENTS))

    def _add(self, name: str, value: Index, rule: Callable[[int], int] | None) -> None:
        if isinstance(value, int):
            self._constants[name] = int(value)
        else:
            self.named[name] = Bucket(value, rule)

    def _add_size(self, name: str, size: Index, rounding: Rounding) -> None:
        self._add(name, size, rule_of(rounding))
        if name in self.named:
            self.roundings[name] = rounding

    def _add_divisors(self, axis: int, problems: Sequence[GemmProblem], own: Index, multiple_of_tiles: int) -> None:
        """Lists all that a tile must divide along an axis: the size in each problem, and in each group."""
        sizes: list[Index] = []
        for problem in problems:
            groups = groups_of(problem)
            for each in groups.each if groups else [problem.sizes[1:]]:
                size = each[axis]
                if size is None:  # only the device knows it
                    size = 1
                if not any(same(size, other) for other in sizes):
                    sizes.append(size)
        for number, size in enumerate(sizes):
            name = AXES[axis] if same(size, own) else f"{AXES[axis]}_divisor_{number}"
            if not same(size, own):
                self._add(name, size, _divisor_rule(multiple_of_tiles))
            self._also_divided[axis].append(name)

    def with_constants(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """A user's pipeline may have changed its candidates since the call was measured. 1 promises nothing."""
        return {name: sizes.get(name, 1) for name in self.named} | self._constants

    def smallest(self, name: str, value: int) -> int:
        """Of the sizes that a rounded one stands for."""
        return self.roundings[name].smallest(value) if name in self.roundings else value

    def multiples(self, values: Mapping[str, int], m: Sequence[int]) -> np.ndarray:
        """[axis, M]: a number that a tile must divide, for it to divide the size in every problem and group."""
        table = np.ones((3, len(m)), np.int64)
        for axis, names in enumerate(self._also_divided):
            if names:
                table[axis] = math.gcd(*(values[name] for name in names if name != "m"))
            if "m" in names:
                table[axis] = np.gcd(table[axis], m)
        return table

    def _operand_bytes(self, name: str, rows: Floats, values: Mapping[str, int]) -> Floats:
        batches = min(1, values["batch"]) if self.sharing[name] == "batches" else values["batch"]
        elements = rows * (batches * values["k"])
        if self.sharing[name] == "other":
            elements = np.minimum(elements, values[f"{name}_elements"])
        return elements * self._itemsize

    def sizes(self, values: Mapping[str, int], m: Sequence[int], units: int, way: Way) -> GemmSizes:
        """For each M in place of the one in `values`. An array that is copied gets rows that start on lines."""
        rows = np.array(m, np.float64)
        return GemmSizes(
            batch=values["batch"],
            m=rows,
            n=values["n"] if way.n is None else way.n,
            k=values["k"] if way.k is None else way.k,
            split_k=np.ones(1),
            compute_units=units,
            a_bytes=self._operand_bytes("a", rows, values),
            b_bytes=float(self._operand_bytes("b", np.array(float(values["n"])), values)),
            straddles_lines=(
                bool(values["a_straddles"]) and "a" not in way.copied,
                bool(values["b_straddles"]) and "b" not in way.copied,
                bool(values["out_straddles"]) and "out" not in way.copied,
            ),
        )
