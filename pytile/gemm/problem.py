"""What every operator comes down to."""

from collections.abc import Mapping, Sequence
from typing import Literal

import attrs

from pytile import epilogue as ep
from pytile import lang
from pytile.core.errors import SpecError
from pytile.core.index import Index
from pytile.epilogue.runner import ChainArguments, Handover, run_chain
from pytile.gemm.regions import Groups, Sizes
from pytile.layout.runs import run_length, with_padded_runs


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

    def with_padded_taps(self, axis: Literal["n", "k"], multiple: int) -> "GemmProblem":
        """The same product, with zeros after each tap's channels, up to a multiple. A box then straddles no two taps.

        It is this problem if that axis has no taps that can be padded. Padding N moves the result's columns, so an
        epilogue's arrays forbid it.
        """
        dimension = 1 if axis == "n" else 2
        with_taps = self.b if axis == "n" else self.a
        run = None if lang.strided_axes(with_taps) else run_length(with_taps.descriptor, dimension)
        if not run or run % multiple == 0 or (axis == "n" and (self._e.arrays or self._e.reductions)):
            return self
        length = lang.ceil_div(run, multiple) * multiple
        other = self.out if axis == "n" else self.a
        of_b = with_padded_runs(self.b.descriptor, dimension, run, length)
        of_other = with_padded_runs(other.descriptor, 2, run, length)
        if of_b is None or of_other is None:
            return self
        b, other = self.b.with_descriptor(of_b), other.with_descriptor(of_other)
        if axis == "n":
            return attrs.evolve(self, b=b, e=attrs.evolve(self._e, out=other))
        return attrs.evolve(self, a=other, b=b)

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
