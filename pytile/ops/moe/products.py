"""A `GroupedGemm` as a part of another operator, which chooses its tiling and traces it among its own launches."""

from collections.abc import Iterator, Mapping

import attrs

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops.grouped_gemm import GroupedGemm

TILING_FIELDS = (*GroupedGemm().tuned_fields, "copy_hints")


def tiling_of(gemm: GroupedGemm | None) -> dict[str, object]:
    return {name: getattr(gemm, name, None) for name in TILING_FIELDS}


def only_tiling(gemm: GroupedGemm) -> GroupedGemm:
    return GroupedGemm().replace(**tiling_of(gemm))


def for_each_row(bias: lang.TensorView, rows: lang.Index) -> lang.TensorView:
    """[expert, column] as [expert, row, column], which is how a GEMM sees a `pt.PerGroup`."""
    [(experts, expert_stride)], [(columns, column_stride)] = lang.strided_axes(bias) or []
    return bias.with_descriptor(
        lang.make_naive_tensor_descriptor((experts, rows, columns), (expert_stride, 0, column_stride))
    )


@attrs.frozen(kw_only=True, repr=False)
class _NamedGemm(GroupedGemm):
    kernel_name: str  # so that a profile tells the launches apart


def _coarse(bucket: pt.Bucket) -> pt.Bucket:
    """The groups' true sizes scatter around their mean, so its finer steps would only make more kernels."""
    rule = bucket.rule or int
    return pt.Bucket(bucket.size, lambda size: rule(1 << max(size - 1, 0).bit_length()))


class Product:
    """`name` is the field that holds its tiling, and starts the names of its buckets."""

    def __init__(
        self, name: str, tiling: GroupedGemm | None, epilogue: ep.EpilogueChainer | None, symbols: pt.Symbols
    ) -> None:
        self._name = name
        self._symbols = symbols
        gemm = _NamedGemm(kernel_name=f"moe_{name}", epilogue=epilogue, out_dtype=symbols.views["out"].dtype)
        self._gemm = gemm.replace(**tiling_of(tiling))

    def size_buckets(self, target: pt.Target) -> dict[str, pt.Bucket]:
        buckets = self._gemm.size_buckets(self._symbols, target)
        return {f"{self._name} {name}": _coarse(each) if name == "m" else each for name, each in buckets.items()}

    def _own_context(self, context: pt.ChoiceContext) -> pt.ChoiceContext:
        prefix = f"{self._name} "
        sizes = {name.removeprefix(prefix): size for name, size in context.sizes.items() if name.startswith(prefix)}
        return pt.ChoiceContext(self._symbols, sizes, context.target)

    def _tiling_with(self, fields: Mapping[str, object]) -> GroupedGemm:
        return only_tiling(self._gemm.replace(**fields))

    def choose_tiling(self, context: pt.ChoiceContext) -> GroupedGemm:
        return self._tiling_with(self._gemm.choose_fields(self._own_context(context)))

    def list_tilings(self, context: pt.ChoiceContext) -> Iterator[GroupedGemm]:
        return map(self._tiling_with, self._gemm.list_candidates(self._own_context(context)))

    def trace_launches(self, program: pt.ProgramTrace) -> None:
        self._gemm.replace(target=program.target.name).trace_launches(program, self._symbols)
