"""What every operator comes down to."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import attrs

from pytile import epilogue as ep
from pytile import lang
from pytile.core.errors import SpecError
from pytile.core.index import Index
from pytile.epilogue.runner import ChainArguments, Handover, run_chain
from pytile.gemm.regions import Groups, Sizes
from pytile.layout.runs import run_length, with_padded_runs

Axis = Literal["m", "n", "k"]


@attrs.frozen
class GemmProblem:
    """`out[g, m, n] = epilogue(sum over k of a[g, m, k] * b[g, n, k])`, as views. Operators make these."""

    a: lang.TensorView
    b: lang.TensorView
    _e: ChainArguments
    _groups: Groups | None = None
    precision: str = attrs.field(default="exact", kw_only=True)  # the operator's, to pass on to `lang.BlockGemm`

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
    def is_grouped(self) -> bool:
        """Whether it is several GEMMs of different sizes. The views then hold for the current work item alone."""
        return self._groups is not None

    @property
    def sizes(self) -> Sizes:
        """The batch, M, N and K; of groups, typical ones."""
        batch, m, n, k = self._groups.typical if self._groups else (*self.out.shape, self.a.shape[2])
        return batch, m, n, k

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
        has_arrays = self._e.arrays or self._e.reductions
        if run is None or run % multiple == 0 or self.is_grouped or (axis != "k" and has_arrays):
            return self
        views = {"a": self.a, "b": self.b, "out": self.out}
        for name, (view, place) in self._views_along(axis).items():
            descriptor = with_padded_runs(view.descriptor, place, run, lang.ceil_div(run, multiple) * multiple)
            if descriptor is None:
                return self
            views[name] = view.with_descriptor(descriptor)
        return attrs.evolve(self, a=views["a"], b=views["b"], e=attrs.evolve(self._e, out=views["out"]))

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
