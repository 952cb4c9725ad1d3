"""The base of the operators that come down to the universal GEMM kernel."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import ClassVar, Self, TypeVar, cast

import attrs
import numpy as np

from pytile import epilogue as ep
from pytile.core.checks import at_least, instance_of, one_of, plain, rule
from pytile.core.dtypes import F32, PRECISIONS, DType
from pytile.core.errors import SpecError
from pytile.epilogue.chainer import keywords_of, narrowing_of
from pytile.gemm.binding import (
    RESULT_COLUMNS,
    BoundKeywords,
    fixed_result_type,
    keywords_by_width,
    narrowed,
    needs_blocks,
)
from pytile.gemm.copy_hints import FOLLOWING_HINT, Hints, Typical, buffer_buckets, hint_buckets, hints_in, is_hints
from pytile.gemm.defaults import Defaults
from pytile.gemm.elementwise import is_elementwise
from pytile.gemm.folding import Fold, fold_batches, may_fold
from pytile.gemm.geometry import (
    GemmGeometry,
    as_result_type,
    bind_array,
    bind_result,
    checked_geometry,
    natural_result_type,
    operand_layouts,
    operand_type,
)
from pytile.gemm.matrices import GemmMatrices, batched, checked_matrices, note_late_items, problems_of, views_for
from pytile.gemm.naming import field_words
from pytile.gemm.offers import pads_of
from pytile.gemm.operand_functions import OperandField
from pytile.gemm.operand_types import require_arithmetic, require_dtypes
from pytile.gemm.operands import make_operands, quantized_source_of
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
from pytile.gemm.splitting import applies_scales, sums_over_k
from pytile.gemm.universal import require_promises, trace_gemm
from pytile.gemm.ways import Realignable, liberties_of, reads_by_tma
from pytile.kernel.arguments import Arguments
from pytile.kernel.binding import ArrayLayout, Binding, View
from pytile.kernel.names import is_reserved
from pytile.kernel.operator import Bucket, ChoiceContext, Fields, Reference
from pytile.kernel.spec import Operator
from pytile.kernel.symbols import Symbols
from pytile.lang import TensorView
from pytile.lang.trace import ProgramTrace
from pytile.targets import Target

Weight = TypeVar("Weight")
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
    # Whether its matrices are the last two axes of its views. It then takes `Quantized` and `Gathered` arrays, ops that
    # narrow the result, and `operand_functions`.
    has_plain_matrices: ClassVar[bool] = False

    def __attrs_post_init__(self) -> None:
        who = type(self).__name__
        if isinstance(self.operand_names, str) or len(self.operand_names) != 2:
            raise SpecError(f"{who} has operand_names={self.operand_names!r}; name two, as in ('a', 'b').")
        chain = self.make_epilogue_chain()
        asked = [("the epilogue", keyword) for op in chain.ops for keyword in keywords_of(op, type(op).__name__)]
        asked += [(field.name, keyword) for field in self._functions for keyword in field.keywords]
        for asker, keyword in asked:
            name = keyword.name
            is_result = name == "out" and keyword.use in ("output", "update")
            is_taken = is_reserved(name) or name in self.operand_names or name in self.own_keyword_names
            if is_taken and not is_result:
                raise SpecError(
                    f"{asker} uses the name {name!r}, which {who} reserves; rename it, say to 'my_{name}_value'."
                )
        chain.keywords()  # which refuses a name that two ops use in different ways
        keywords_by_width(chain)
        narrows = narrowing_of(chain).parts > 1
        if not self.has_plain_matrices and (narrows or any(self.operand_functions)):
            raise SpecError(
                f"{who}'s matrices merge axes of its arrays, so it takes no op that narrows the result, and no "
                "function of an operand; use Gemm or GroupedGemm."
            )
        if needs_blocks(chain) and not self.has_plain_matrices:
            raise SpecError(
                f"{who}'s matrices merge axes of its arrays, so it takes no op that works on blocks of the result; "
                "use Gemm or GroupedGemm."
            )

    exports_other_sizes = True  # the one kernel states its own limits

    def prepare(self, weight: Weight) -> Weight:
        """An equal weight of [..., K, N], plain or `Quantized`, laid out so that the target reads it fastest.

        Do it once, when the weight is loaded. The result lives in memory only, and is no format to store.
        """
        from pytile.quantization.repack import prepared

        if not self.has_plain_matrices:
            raise SpecError(f"{type(self).__name__} takes weights as they are; prepare is for Gemm and GroupedGemm.")
        return cast(Weight, prepared(weight, self.target))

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

    @property
    def operand_functions(self) -> tuple[Callable[..., object] | None, Callable[..., object] | None]:
        """For each operand, a function of its elements, as `Gemm`'s `a_elementwise` and `b_elementwise` are."""
        return None, None

    # ---- What an operator with a kernel of its own can use ----

    def make_epilogue_chain(self) -> ep.EpilogueChainer:
        """A chain with the epilogue's meaning and keywords, though the field may be a function or None."""
        if isinstance(self.epilogue, ep.EpilogueChainer):
            return self.epilogue.with_sink(ep.Default2DEpilogue())
        return ep.Default2DEpilogue(self.epilogue)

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
        listed = checked_matrices(type(self).__name__, self.view_matrices(symbols.views, symbols.constants))
        if not self.has_plain_matrices:
            return listed
        # The skinny pipeline multiplies in fp32 anyway, and groups whose formats differ need one type for one shape.
        in_fp32 = isinstance(self.pipeline, GemmPipelineSkinny)
        seen = [self._with_operands(matrices, symbols, in_fp32) for matrices in listed]
        if len({matrices.a.dtype for matrices in seen}) > 1:
            return [self._with_operands(matrices, symbols, in_fp32=True) for matrices in listed]
        return seen

    @property
    def _functions(self) -> list[OperandField]:
        return [OperandField(*pair) for pair in zip(self.operand_names, self.operand_functions)]

    def _with_operands(self, matrices: GemmMatrices, symbols: Symbols, in_fp32: bool) -> GemmMatrices:
        views = views_for(matrices, symbols)
        functions = [
            field.bound({name: batched(views[name]) for name in field.asked_among(views)}, symbols.scalars)
            for field in self._functions
        ]
        a, b, quantization = make_operands(
            matrices.a,
            matrices.b,
            functions,
            applies_scales(self.pipeline),
            shifts_k=matrices.k_ends is not None,
            in_fp32=in_fp32,
        )
        return attrs.evolve(matrices, a=a, b=b, quantization=quantization)

    def _problems_of(
        self, matrices: Sequence[GemmMatrices], symbols: Symbols, program: ProgramTrace | None
    ) -> list[GemmProblem]:
        problems = problems_of(type(self).__name__, matrices, symbols, self.make_epilogue_chain(), program)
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
        """The geometry is that of the sums, and has the arrays of the operands' functions among its operands."""
        # 1. The names.
        chain = self.make_epilogue_chain()
        wide_keywords, keywords = keywords_by_width(chain)
        of_result = keywords.pop("out", None)
        of_operands = [field.keywords for field in self._functions]
        asked = [*of_operands[0], *of_operands[1], *wide_keywords.values(), *keywords.values()]
        required = dict.fromkeys(keyword.name for keyword in asked if not keyword.optional)
        optional = [keyword.name for keyword in asked if keyword.optional]
        given.check_names([*self.operand_names, *required], ["out", *self.own_keyword_names, *optional])

        # 2. The operands and the result.
        first, second = operand_layouts(given, self.operand_names, self.has_plain_matrices)
        dtype = operand_type(given, self.operand_names)
        if self.precision == "tf32" and dtype != F32:
            raise SpecError(
                f"precision='tf32' is for float32 operands, and {self.operand_names[0]} is {dtype}; leave it out."
            )
        sums = checked_geometry(type(self).__name__, self.describe_geometry(first, second, given), self.operand_names)
        geometry = narrowed(sums, chain)
        is_updated = of_result is not None and of_result.use == "update"
        natural = natural_result_type(given, self.operand_names)
        fixed = fixed_result_type(chain, self.out_dtype, given)
        out = bind_result(geometry, given, natural, fixed, is_updated, self.has_plain_matrices)

        # 3. The arrays and numbers of the operands' functions, and of the epilogue.
        bound = BoundKeywords(given, self.has_plain_matrices)
        for side, operand in enumerate((first, second)):
            see = functools.partial(self._view_like_operand, side, (first, second), given)
            bound.bind_for_operand(of_operands[side], operand, see)
        sums = attrs.evolve(sums, operands={**sums.operands, **bound.views})
        bound.bind_for_epilogue(wide_keywords, sums, self.bind_epilogue_array)
        in_place = bound.list_in_place(bound.bind_for_epilogue(keywords, geometry, self.bind_epilogue_array), keywords)
        views = {**geometry.operands, "out": out, **bound.views}
        sizes = {**geometry.sizes, **bound.sizes}
        binding = Binding(sizes, views, {"out": out.layout}, bound.scalars, geometry.constants, in_place)
        if RESULT_COLUMNS in geometry.sizes:  # where a gate's second half starts, in B
            # Where both operands have scales, it counts too whether that is the start of a block of them.
            divisor = 128 if all(map(given.is_quantized, self.operand_names)) else 16
            binding = attrs.evolve(binding, divisors={RESULT_COLUMNS: divisor})
        return binding, sums

    def _view_like_operand(
        self, side: int, operands: tuple[ArrayLayout, ArrayLayout], given: Arguments, layout: ArrayLayout
    ) -> View:
        first, second = (operands[0], layout) if side else (layout, operands[1])
        return self.describe_geometry(first, second, given).operands[self.operand_names[side]]

    # ---- Choosing open fields ----

    def size_buckets(self, symbols: Symbols, target: Target) -> Mapping[str, Bucket]:
        require_dtypes(symbols.views, self.operand_names, target)
        if any(map(quantized_source_of, symbols.views.values())):
            require_arithmetic(self.make_problems(symbols)[0].a.dtype, target)
        defaults = self._defaults(symbols, target, {})
        names = dict(zip(("a", "b", "out"), (*self.operand_names, "out")))
        copied = [symbols.views[names[role]] for role in defaults.list_copied() if names[role] in symbols.views]
        for_buffers = buffer_buckets(copied, defaults.is_folded) if target.has("buffer") else {}
        return defaults.buckets() | hint_buckets(copied, defaults.is_folded) | for_buffers

    def _fold(self, symbols: Symbols, target: Target) -> Fold | None:
        """Where the batches can be folded, and none of the user's code would notice."""
        has_batches = type(self).view_matrices is GemmOperator.view_matrices
        if not has_batches or type(self).realign_arrays is not GemmOperator.realign_arrays or not may_fold(self):
            return None
        a, b = ([field.operand, *field.asked_among(symbols.views)] for field in self._functions)
        fold = fold_batches(symbols, a, b, keeps_columns=narrowing_of(self.make_epilogue_chain()).parts > 1)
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
        first, *others = symbols.views.values()
        operands = "tf32" if self.precision == "tf32" else first.dtype.name
        if any(sources := [quantized_source_of(view) for view in (first, *others[:1])]):
            operands = "_".join(source.encoding.code_dtype.name for source in sources if source)
        return "_".join([self.kernel_name, operands, str(self.out_dtype), *field_words(self), str(self.target)])

    def compute_reference(self, values: Mapping[str, np.ndarray], given: Arguments) -> Reference:
        binding, geometry = self._bind_with_geometry(given)
        mapped = {field.operand: field.evaluate(values, binding) for field in self._functions if field.function}
        values = {**values, **mapped}
        product = np.asarray(self.compute_product(values, geometry))
        if product.shape != geometry.result_shape:
            raise SpecError(
                f"{type(self).__name__}.compute_product gives the shape {product.shape}, but describe_geometry gives "
                f"{geometry.result_shape}; make them agree."
            )
        is_quantized = any(map(given.is_quantized, self.operand_names))
        operands = F32 if is_quantized else binding.views[self.operand_names[0]].layout.dtype
        return after_epilogue(self.make_epilogue_chain(), product, operands, geometry, binding, given, values)
