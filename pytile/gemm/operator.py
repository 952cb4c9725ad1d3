"""The base of the operators that come down to the universal GEMM kernel."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import ClassVar, Self

import attrs
import numpy as np

from pytile import epilogue as ep
from pytile.core.checks import at_least, instance_of, one_of, plain, rule
from pytile.core.dtypes import F16, F32, FLOAT8, PRECISIONS, DType
from pytile.core.errors import SpecError
from pytile.epilogue.chainer import keywords_of
from pytile.gemm.copy_hints import FOLLOWING_HINT, Hints, Typical, hint_buckets, hints_in, is_hints
from pytile.gemm.defaults import Defaults
from pytile.gemm.elementwise import is_elementwise
from pytile.gemm.folding import Fold, fold_batches, may_fold
from pytile.gemm.geometry import (
    GemmGeometry,
    as_result_type,
    bind_array,
    bind_result,
    checked_geometry,
    operand_layouts,
)
from pytile.gemm.matrices import GemmMatrices, batched, checked_matrices, note_late_items, problems_of
from pytile.gemm.naming import field_words
from pytile.gemm.offers import pads_of
from pytile.gemm.partitioners import StreamKTilePartitioner, TilePartitioner
from pytile.gemm.pipelines.base import GemmPipeline
from pytile.gemm.pipelines.skinny import GemmPipelineSkinny
from pytile.gemm.problem import GemmProblem
from pytile.gemm.realign import groups_on_copies, problem_on_copies
from pytile.gemm.realigner import Realigner, launch_after, launch_before
from pytile.gemm.reference import after_epilogue
from pytile.gemm.refinements import refinements
from pytile.gemm.result_runs import RUN_BUCKET
from pytile.gemm.settled import Epilogue
from pytile.gemm.shape import TileGemmShape, TileGemmTraits
from pytile.gemm.splitting import sums_over_k
from pytile.gemm.universal import require_promises, trace_gemm
from pytile.gemm.ways import Realignable, liberties_of, reads_by_tma
from pytile.kernel.arguments import Arguments
from pytile.kernel.binding import ArrayLayout, Binding, View
from pytile.kernel.names import argument_of, is_reserved
from pytile.kernel.operator import Bucket, ChoiceContext, Fields, Reference
from pytile.kernel.spec import Operator
from pytile.kernel.symbols import Symbols
from pytile.lang import TensorView
from pytile.lang.trace import ProgramTrace
from pytile.targets import Target

_GEMM_FIELDS = ("traits", "split_k", "partitioner", "shape", "pipeline")


def _as_epilogue(value: object) -> Epilogue:
    if isinstance(value, ep.EpilogueOp) or (isinstance(value, type) and issubclass(value, ep.EpilogueOp)):
        return ep.EpilogueChainer([value])
    for ready_made in (ep.CShuffleEpilogue, ep.Default2DEpilogue):
        if value is ready_made:
            raise SpecError(f"epilogue={ready_made.__name__} has to be called; write ep.{ready_made.__name__}().")
    if value is None or isinstance(value, ep.EpilogueChainer) or callable(value):
        return value
    raise SpecError(f"epilogue={value!r}, but it must be a function or a chain of ops joined by >>.")


@attrs.frozen(kw_only=True, repr=False)
class GemmOperator(Operator):
    """The base of the operators that are a product of two arrays, and then an epilogue. See docs/operators.md.

    A subclass names its two `operand_names`, and writes `describe_geometry` and `compute_product`; and `view_matrices`,
    unless its views are matrices already. It gets all of `Gemm`'s fields, defaults, epilogues and tuning.

    `precision="tf32"` lets fp32 operands be rounded to tf32 for the matrix units. A kernel that does not, as on a
    target that has no such instruction, has "exact" in its `plan.spec`. `copy_hints` is chosen for a plan that copies:
    it has the lengths and the order of axes that the copies are fitted to, and decides only their speed.
    """

    shape: TileGemmShape | None = attrs.field(
        default=None, validator=instance_of(TileGemmShape, "TileGemmShape((128, 128, 32))")
    )
    partitioner: TilePartitioner | None = attrs.field(
        default=None, validator=instance_of(TilePartitioner, "GemmTile1DPartitioner()")
    )
    pipeline: GemmPipeline | None = attrs.field(
        default=None, validator=instance_of(GemmPipeline, "GemmPipelineCompV3()")
    )
    epilogue: Epilogue = attrs.field(default=None, converter=_as_epilogue)
    split_k: int | None = attrs.field(default=None, converter=plain, validator=at_least(1))
    traits: TileGemmTraits | None = attrs.field(
        default=None, validator=instance_of(TileGemmTraits, "TileGemmTraits(pad_k=True)")
    )
    out_dtype: DType | None = attrs.field(default=None, converter=as_result_type)
    precision: str = attrs.field(default="exact", validator=one_of(*PRECISIONS))
    copy_hints: Hints | None = attrs.field(
        default=None, converter=plain, validator=rule(is_hints, "pairs of a name and a number, as a plan's spec has")
    )

    tuned_fields = _GEMM_FIELDS
    own_keyword_names: ClassVar[Sequence[str]] = ()  # further arguments, which `describe_geometry` reads
    realigns_by_default: ClassVar[bool] = False  # whether an open `realign` may make copies

    def __attrs_post_init__(self) -> None:
        who = type(self).__name__
        if isinstance(self.operand_names, str) or len(self.operand_names) != 2:
            raise SpecError(f"{who} has operand_names={self.operand_names!r}; name two, as in ('a', 'b').")
        chain = self.make_epilogue_chain()
        for op in chain.ops:
            for keyword in keywords_of(op, type(op).__name__):
                name = keyword.name
                is_result = name == "out" and keyword.use in ("output", "update")
                is_taken = is_reserved(name) or name in self.operand_names or name in self.own_keyword_names
                if is_taken and not is_result:
                    raise SpecError(
                        f"the epilogue uses the name {name!r}, which {who} reserves; rename it, say to "
                        f"'my_{name}_value'."
                    )
        chain.keywords()  # which refuses a name that two ops use in different ways

    exports_other_sizes = True  # the one kernel states its own limits

    # ---- What an operator supplies ----

    def describe_geometry(self, first: ArrayLayout, second: ArrayLayout, given: Arguments) -> GemmGeometry:
        """Checks the operands' shapes, names their sizes, and says what the result is. Their dtypes are checked."""
        raise SpecError(
            f"{type(self).__name__} has no describe_geometry(self, first, second, given); write one, as "
            "docs/operators.md shows."
        )

    def view_matrices(self, views: Mapping[str, TensorView], constants: Hashable) -> Iterable[GemmMatrices]:
        """The products that write each element of the result once. `views` and `constants` are the `Symbols`' own.

        By default there is one, of operands whose views are [..., m, k] and [..., n, k].
        """
        first, second = self.operand_names
        return [GemmMatrices(batched(views[first]), batched(views[second]))]

    def compute_product(self, values: Mapping[str, np.ndarray], geometry: GemmGeometry) -> np.ndarray:
        """The result before the epilogue, by NumPy. `values` has a float64 copy of each array."""
        raise SpecError(
            f"{type(self).__name__} has no compute_product(self, values, geometry); write one, as docs/operators.md "
            "shows."
        )

    def bind_epilogue_array(self, geometry: GemmGeometry, keyword: ep.Keyword, name: str, layout: ArrayLayout) -> View:
        """Checks an array that the epilogue asks for, and sees it with the result's axes. Inputs broadcast."""
        return bind_array(geometry, keyword, name, layout)

    def realign_arrays(self, symbols: Symbols, realigner: Realigner) -> Symbols:
        """Under `realign`: the same product on copies, for `view_matrices`. Strided matrices are copied without it.

        Write it where several elements of a matrix are one of the array, as under a convolution's taps.
        """
        return symbols

    # ---- What an operator with a kernel of its own can use ----

    def make_epilogue_chain(self) -> ep.EpilogueChainer:
        """A chain with the epilogue's meaning and keywords, though the field may be a function or None."""
        return self.epilogue if isinstance(self.epilogue, ep.EpilogueChainer) else ep.Default2DEpilogue(self.epilogue)

    def make_problems(
        self, symbols: Symbols, program: ProgramTrace | None = None, matrices: Sequence[GemmMatrices] | None = None
    ) -> list[GemmProblem]:
        """The matrices with the epilogue's arrays. Pass the program if their epilogues are to be traced.

        `matrices` stand in for those of `view_matrices`, which only an elementwise epilogue cannot notice.
        """
        if matrices is None:
            return self._problems_of(self._checked_matrices(symbols), symbols, program)
        return self._problems_of(checked_matrices(type(self).__name__, matrices), symbols, program)

    def has_elementwise_epilogue(self, symbols: Symbols, target: Target) -> bool:
        """Whether the epilogue is known to take no notice of coordinates, shapes or neighbours, and not to reduce."""
        if self.epilogue is None:
            return True
        return is_elementwise(self.make_epilogue_chain(), self.make_problems(symbols)[0], target)

    def estimate_seconds(self, context: ChoiceContext) -> float:
        """Roughly what the GEMM kernel would take with the fields that it chooses, its copies included."""
        cycles = self._defaults(context.symbols, context.target, context.sizes).estimate_cycles(context.sizes)
        return cycles / context.target.card.clock

    def _checked_matrices(self, symbols: Symbols) -> list[GemmMatrices]:
        return checked_matrices(type(self).__name__, self.view_matrices(symbols.views, symbols.constants))

    def _problems_of(
        self, matrices: Sequence[GemmMatrices], symbols: Symbols, program: ProgramTrace | None
    ) -> list[GemmProblem]:
        problems = problems_of(type(self).__name__, matrices, symbols, self.make_epilogue_chain().keywords(), program)
        if self.precision == "tf32":
            return [attrs.evolve(problem, precision="tf32") for problem in problems]
        return problems

    def _problems_on_copies(
        self, symbols: Symbols, program: ProgramTrace | None, realigner: Realigner
    ) -> list[GemmProblem]:
        copies = self.realign_arrays(symbols, realigner)
        if not isinstance(copies, Symbols):
            raise SpecError(f"{type(self).__name__}.realign_arrays returned {copies!r}; return the symbols, evolved.")
        matrices = [groups_on_copies(each, realigner) for each in self._checked_matrices(copies)]
        return [problem_on_copies(each, realigner) for each in self._problems_of(matrices, copies, program)]

    def _realignable(self, symbols: Symbols) -> Realignable:
        key: tuple[object, ...] = ()
        if type(self).realign_arrays is not GemmOperator.realign_arrays:
            shared = attrs.fields_dict(GemmOperator)
            own = [getattr(self, field.name) for field in attrs.fields(type(self)) if field.name not in shared]
            key = type(self), repr(own), repr(symbols.constants)
        return Realignable(
            symbols, self.make_problems(symbols), functools.partial(self._problems_on_copies, symbols, None), key
        )

    # ---- Binding arguments ----

    def bind_arguments(self, given: Arguments) -> Binding:
        return self._bind_with_geometry(given)[0]

    def _bind_with_geometry(self, given: Arguments) -> tuple[Binding, GemmGeometry]:
        # 1. The names.
        keywords = self.make_epilogue_chain().keywords()
        of_result = keywords.pop("out", None)
        required = [name for name, keyword in keywords.items() if not keyword.optional]
        optional = [name for name, keyword in keywords.items() if keyword.optional]
        given.check_names([*self.operand_names, *required], ["out", *self.own_keyword_names, *optional])

        # 2. The operands and the result.
        first, second = operand_layouts(given, self.operand_names)
        if self.precision == "tf32" and first.dtype != F32:
            raise SpecError(
                f"precision='tf32' is for float32 operands, and {self.operand_names[0]} is {first.dtype}; leave it out."
            )
        described = self.describe_geometry(first, second, given)
        geometry = checked_geometry(type(self).__name__, described, self.operand_names)
        is_updated = of_result is not None and of_result.use == "update"
        out = bind_result(geometry, given, first.dtype, self.out_dtype, is_updated)

        # 3. The epilogue's arrays and numbers.
        arrays, scalars = {}, []
        for keyword in keywords.values():
            for name in _names_given(keyword, given):
                if given.is_number(name) and keyword.use not in ("output", "update"):
                    scalars.append(name)
                else:
                    arrays[name] = self.bind_epilogue_array(geometry, keyword, name, given.array(name))

        # 4. Any input may be one of the outputs that have the result's shape.
        inputs = [name for name, view in arrays.items() if view.role == "input"]
        outputs = [name for name in arrays if name not in inputs and not keywords[name].reduces]
        in_place = list(itertools.product(inputs, ["out", *outputs]))
        views = {**geometry.operands, "out": out, **arrays}
        return Binding(geometry.sizes, views, {"out": out.layout}, scalars, geometry.constants, in_place), geometry

    # ---- Choosing open fields ----

    def size_buckets(self, symbols: Symbols, target: Target) -> Mapping[str, Bucket]:
        for name, view in symbols.views.items():
            if argument_of(name) in self.operand_names or view.dtype in FLOAT8:
                _require_dtype(name, view.dtype, target)
        defaults = self._defaults(symbols, target, {})
        names = dict(zip(("a", "b", "out"), (*self.operand_names, "out")))
        copied = [symbols.views[names[role]] for role in defaults.list_copied() if names[role] in symbols.views]
        return defaults.buckets() | hint_buckets(copied, defaults.is_folded)

    def _fold(self, symbols: Symbols, target: Target) -> Fold | None:
        """Where the batches can be folded, and none of the user's code would notice."""
        has_plain_matrices = type(self).view_matrices is GemmOperator.view_matrices
        if not has_plain_matrices or type(self).realign_arrays is not GemmOperator.realign_arrays or not may_fold(self):
            return None
        fold = fold_batches(symbols, *self.operand_names)
        return fold if fold and self.has_elementwise_epilogue(symbols, target) else None

    def _defaults(self, symbols: Symbols, target: Target, sizes: Mapping[str, int]) -> Defaults:
        """`sizes` are the values of the buckets, or empty while those are being named."""
        # A pad of False needs the tile that the first release chose, which was for the sizes as they are given.
        fold = None if self.traits and False in pads_of(self.traits) else self._fold(symbols, target)
        seen = fold.symbols if fold else symbols
        hints = self.copy_hints or hints_in(sizes) or ()
        realignable = attrs.evolve(self._realignable(seen), follows_result=FOLLOWING_HINT in hints)
        return Defaults(self, realignable, fold, target, sizes.get(RUN_BUCKET))

    def choose_fields(self, context: ChoiceContext) -> Fields:
        fields = self._defaults(context.symbols, context.target, context.sizes).choose(context.sizes)
        if isinstance(traits := fields["traits"], TileGemmTraits) and traits.realign:
            fields["copy_hints"] = self.copy_hints or hints_in(context.sizes)
        has_tf32 = context.target.has("tf32") and not isinstance(fields["pipeline"], GemmPipelineSkinny)
        if self.precision == "tf32" and not has_tf32:
            return {**fields, "precision": "exact"}
        return fields

    def list_candidates(self, context: ChoiceContext) -> Iterable[Fields]:
        return self._defaults(context.symbols, context.target, context.sizes).list_candidates(context.sizes)

    def list_refinements(self, best: Self) -> Iterable[Fields]:
        return refinements(self, best)

    def restrict_record(self, recorded: Self) -> Self:
        if sums_over_k(self.pipeline):
            return recorded
        is_stream_k = isinstance(recorded.partitioner, StreamKTilePartitioner)
        return recorded.replace(
            split_k=self.split_k, partitioner=self.partitioner if is_stream_k else recorded.partitioner
        )

    def list_alternatives(self) -> Iterable[Fields]:
        given = [name for name in _GEMM_FIELDS if getattr(self, name) is not None]
        if sums_over_k(self.pipeline) is False:  # any other pipeline would compute something else
            given.remove("pipeline")
        for count in range(1, len(given) + 1):
            for names in itertools.combinations(given, count):
                yield dict.fromkeys(names)

    # ---- Tracing, and the reference ----

    def trace_launches(self, program: ProgramTrace, symbols: Symbols) -> None:
        fold = self._fold(symbols, program.target)
        if fold and getattr(self.traits, f"pad_{fold.axis}"):  # whole tiles would gain nothing
            symbols = fold.symbols
        matrices = self._checked_matrices(symbols)
        problems = self._problems_of(matrices, symbols, program)
        uses_tma = reads_by_tma(self.pipeline, program.target)
        realigner = Realigner(program, uses_tma, liberties_of(self), Typical(self.copy_hints, symbols))
        if self.traits is not None and self.traits.realign:
            for problem in problems:  # the zeros of a copy keep no promise
                require_promises(program, self, problem)
            problems = self._problems_on_copies(symbols, program, realigner)
        launch_before(realigner, self.kernel_name)
        for number, (problem, previous) in enumerate(zip(problems, [None, *problems])):
            name = f"{self.kernel_name}_{number}" if number else self.kernel_name
            trace_gemm(program, self, problem, symbols.compute_units, name, previous)
        launch_after(realigner, self.kernel_name)
        note_late_items(program, matrices)

    def name_plan(self, symbols: Symbols) -> str:
        operands = "tf32" if self.precision == "tf32" else next(iter(symbols.views.values())).dtype.name
        return "_".join([self.kernel_name, operands, str(self.out_dtype), *field_words(self), str(self.target)])

    def compute_reference(self, values: Mapping[str, np.ndarray], given: Arguments) -> Reference:
        binding, geometry = self._bind_with_geometry(given)
        product = np.asarray(self.compute_product(values, geometry))
        if product.shape != geometry.result_shape:
            raise SpecError(
                f"{type(self).__name__}.compute_product gives the shape {product.shape}, but describe_geometry gives "
                f"{geometry.result_shape}; make them agree."
            )
        operands = binding.views[self.operand_names[0]].layout.dtype
        return after_epilogue(self.make_epilogue_chain(), product, operands, geometry, binding, values)


def _names_given(keyword: ep.Keyword, given: Arguments) -> Sequence[str]:
    """The call's arrays and numbers for one keyword."""
    if keyword.name not in given:
        return []
    if keyword.use != "inputs":
        return [keyword.name]
    if not given.is_list(keyword.name):
        raise SpecError(f"the epilogue takes *{keyword.name}, so pass a list, as in {keyword.name}=[d0, d1].")
    return given.items_of(keyword.name)


def _require_dtype(name: str, dtype: DType, target: Target) -> None:
    if dtype not in target.operand_dtypes:
        others = [other for other in target.operand_dtypes if other in FLOAT8] or [F16]
        raise SpecError(
            f"{name} is {dtype}, which {target} lacks; convert its values to {' or '.join(map(str, others))}."
        )
