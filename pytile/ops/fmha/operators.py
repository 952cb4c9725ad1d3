"""`FmhaForward` and `FmhaBackward`."""

import math
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Self

import attrs
import numpy as np

import pytile as pt
from pytile import fields
from pytile.ops.dtypes import is_float
from pytile.ops.fmha import defaults
from pytile.ops.fmha.array_gradients import ArrayGradients, Task, plan_array_gradients
from pytile.ops.fmha.binding import MEANING_FIELDS, OWN_NAMES, Binder, user_keywords
from pytile.ops.fmha.cdna_backward import trace_cdna_backward
from pytile.ops.fmha.cdna_forward import trace_cdna_forward
from pytile.ops.fmha.cdna_shapes import CdnaPass
from pytile.ops.fmha.defaults import CDNA, PORTABLE, WARP_SPECIALIZED
from pytile.ops.fmha.epilogue import plan_epilogue
from pytile.ops.fmha.functions import keywords_of
from pytile.ops.fmha.gradients import BackwardPass
from pytile.ops.fmha.hopper_backward import trace_hopper_backward
from pytile.ops.fmha.hopper_forward import trace_hopper_forward
from pytile.ops.fmha.key_sums import plan_key_sums
from pytile.ops.fmha.portable_backward import sums_dk_with_dv, trace_portable_backward
from pytile.ops.fmha.portable_forward import trace_portable_forward
from pytile.ops.fmha.problem import Band, Meaning, Problem
from pytile.ops.fmha.query_sums import plan_query_sums
from pytile.ops.fmha.reference import Reference
from pytile.ops.fmha.shape import LEAST_TILE, TileFmhaShape
from pytile.ops.fmha.splitting import MOST_SPLITS
from pytile.ops.fmha.statistics import find_statistics
from pytile.ops.fmha.steps import plan_walk
from pytile.ops.fmha.tiling import Tiling
from pytile.ops.fmha.value_checks import check_values

_CORNERS = ("top_left", "bottom_right")


def _as_float(value: object) -> object:
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else value


def _is_window(value: object) -> bool:
    return (
        isinstance(value, tuple) and len(value) == 2 and all(n is None or (fields.is_int(n) and n >= 0) for n in value)
    )


_is_split = fields.rule(lambda count: fields.is_int(count) and 1 <= count <= MOST_SPLITS, f"from 1 to {MOST_SPLITS}")


def _nearby_splits(field: str, given: int | None, best: int | None) -> list[Mapping[str, object]]:
    nearby = (best // 2, best * 2) if best and not given else ()
    return [{field: splits} for splits in nearby if 1 <= splits <= MOST_SPLITS]


@attrs.frozen(kw_only=True, repr=False)
class _Fmha(pt.Operator):
    causal: bool | str = attrs.field(default=False, validator=fields.one_of(False, True, *_CORNERS))
    window: tuple[int | None, int | None] | None = attrs.field(
        default=None,
        converter=fields.plain,
        validator=fields.rule(_is_window, "(left, right): the keys seen on each side, 0 or more, or None for no limit"),
    )
    corner: str | None = attrs.field(default=None, validator=fields.one_of(*_CORNERS))
    scale: float | None = attrs.field(
        default=None,
        converter=_as_float,
        validator=fields.rule(lambda value: isinstance(value, float) and math.isfinite(value), "a finite number"),
    )
    score: Callable[..., object] | None = None
    mask: Callable[..., object] | None = None
    dropout: float = attrs.field(
        default=0.0,
        converter=_as_float,
        validator=fields.rule(lambda value: isinstance(value, float) and 0 <= value <= 1, "a share from 0 to 1"),
    )
    pipeline: str | None = attrs.field(default=None, validator=fields.one_of(PORTABLE, WARP_SPECIALIZED, CDNA))
    shape: TileFmhaShape | None = attrs.field(
        default=None, validator=fields.instance_of(TileFmhaShape, "pt.TileFmhaShape((128, 64))")
    )

    exports_other_sizes = True

    def __attrs_post_init__(self) -> None:
        who = type(self).__name__
        if self.corner and not self._meaning.band.hides_keys:
            raise pt.SpecError(f"{who}: corner={self.corner!r} places a window, and there is none; leave it out.")
        if self.corner and self.causal in _CORNERS and self.causal != self.corner:
            raise pt.SpecError(f"{who}: causal={self.causal!r} and corner={self.corner!r} differ; leave corner out.")
        for name, _ in user_keywords(self._meaning):
            if name in OWN_NAMES or name.startswith("d_") or pt.Arguments.is_reserved(name):
                raise pt.SpecError(
                    f"{who}: a function asks for {name!r}, a name that calls use themselves; rename that parameter, "
                    f"as to 'my_{name}_value'."
                )

    @property
    def _meaning(self) -> Meaning:
        left, right = self.window or (None, None)
        corner = self.causal if isinstance(self.causal, str) else self.corner
        return Meaning(Band(left, 0 if self.causal else right, corner), self.scale, self.score, self.mask, self.dropout)

    @property
    def exact_names(self) -> list[str]:
        return ["seed", *(keyword.name for keyword in user_keywords(self._meaning))]

    def check_values(self, arrays: Mapping[str, np.ndarray]) -> None:
        check_values(self._meaning, arrays)

    def size_buckets(self, symbols: pt.Symbols, target: pt.Target) -> Mapping[str, pt.Bucket]:
        return defaults.size_buckets(Problem(symbols, self._meaning))

    def _settled(self, cdna: CdnaPass, owned: int, why_not_hopper: str | None) -> tuple[int, int]:
        """The warps and the stages, once the pipeline has been seen to take the problem. `owned` are a block's rows."""
        assert self.shape and self.shape.warps and self.shape.stages
        problem, target, reason = cdna.problem, cdna.target, None
        if self.pipeline == WARP_SPECIALIZED:
            reason = defaults.why_not_warp_specialized(problem, target) or why_not_hopper
        elif self.pipeline == CDNA:
            reason = cdna.why_not(self.shape)
        if reason:
            raise pt.SpecError(f"the pipeline {self.pipeline!r} cannot serve this call: {reason}.")
        if owned % (LEAST_TILE * self.shape.warps):
            raise pt.SpecError(f"{self.shape} has a block own {owned} positions, and each warp needs a multiple of 16.")
        stepped = sum(self.shape.block_tile) - owned
        if target.warp_size == 64 and owned % (32 * self.shape.warps) == 0 and stepped % 32:
            raise pt.SpecError(
                f"{self.shape} gives each warp a multiple of 32 positions, which on {target} needs steps of a multiple "
                f"of 32 too, and not {stepped}; change that length, or use {owned // LEAST_TILE} warps."
            )
        return self.shape.warps, self.shape.stages

    def name_plan(self, symbols: pt.Symbols) -> str:
        assert self.shape is not None
        tile = "x".join(map(str, self.shape.block_tile))
        return "_".join([self.kernel_name, symbols.views["q"].dtype.name, str(self.pipeline), tile, str(self.target)])


@attrs.frozen(kw_only=True, repr=False)
class FmhaForward(_Fmha):
    """`attend(q, k, v)` gives `softmax(scale * q @ k.mT) @ v`, for arrays of [batch, head, position, size].

    `causal` is True, or where the lengths differ the corner of its diagonal, "top_left" or "bottom_right".
    `window=(left, right)` keeps so many keys on each side of that diagonal, which `corner` places if `causal` does not.
    `score(s, batch, head, query, key, ...)` changes each scaled product, and `mask(batch, head, query, key, ...)` says
    whether it counts. Their further parameters are arrays or numbers, which the call takes as keywords.

    Calls also take `out`, `lse`, `q_offsets`, `kv_offsets`, `key_lengths`, `sinks` and, for `dropout`, `seed`. Several
    query heads may share a key head, and `k` and `v` may be `pt.Paged`. `split_kv` blocks share each tile's keys.
    docs/attention.md has the rules.
    """

    split_kv: int | None = attrs.field(default=None, converter=fields.plain, validator=_is_split)

    operand_names = ("q", "k", "v")
    kernel_name = "fmha_forward"
    tuned_fields = ("pipeline", "shape", "split_kv")

    def backward(self, *arrays: object, **changes: object) -> "FmhaBackward":
        """The spec for the gradients of this one's result. `changes` are its fields, such as `atomic=True`."""
        if arrays:
            raise pt.SpecError(
                "backward() makes a spec, which takes the arrays; write backward()(q, k, v, o, lse, do)."
            )
        shared = {name: getattr(self, name) for name in (*MEANING_FIELDS, "target")}
        return FmhaBackward(**shared).replace(**changes)

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        binder = Binder(given, self._meaning, self.operand_names, ["out", "lse"])
        binder.bind_result("out", binder.q, binder.out_shape, "queries")
        if "lse" in given:
            binder.bind_lse(is_output=True)
        return binder.binding()

    def list_candidates(self, context: pt.ChoiceContext) -> Iterator[Mapping[str, object]]:
        problem = Problem(context.symbols, self._meaning)
        for pipeline, shape, splits in defaults.list_forward(problem, context, self.pipeline, self.shape):
            yield {"pipeline": pipeline, "shape": shape, "split_kv": self.split_kv or splits}

    def list_refinements(self, best: Self) -> list[Mapping[str, object]]:
        return _nearby_splits("split_kv", self.split_kv, best.split_kv)

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        assert self.shape and self.pipeline and self.split_kv
        problem, (queries, keys) = Problem(symbols, self._meaning), self.shape.block_tile
        cdna = CdnaPass(problem, program.target, is_backward=False)
        warps, stages = self._settled(cdna, queries, defaults.why_not_hopper_forward(self.shape))
        problem.require_limits(program)
        pack = 1 if self.pipeline == WARP_SPECIALIZED else problem.constants.group
        tiling = Tiling(problem, False, queries, keys, pack, self.split_kv)
        walk, epilogue = plan_walk(program, tiling, hides_spare_rows=False), plan_epilogue(program, tiling)
        traces = {PORTABLE: trace_portable_forward, WARP_SPECIALIZED: trace_hopper_forward, CDNA: trace_cdna_forward}
        traces[self.pipeline](program, walk, epilogue, warps, stages)
        epilogue.join_splits(program)

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> np.ndarray:
        return Reference(self._meaning, values, given).forward()


def _are_names(value: object) -> bool:
    return isinstance(value, tuple) and all(isinstance(name, str) for name in value) and len(set(value)) == len(value)


@attrs.frozen(kw_only=True, repr=False)
class FmhaBackward(_Fmha):
    """`backward(q, k, v, o, lse, do)` gives `(dq, dk, dv)`. Make it by `FmhaForward.backward()`.

    It takes the forward call's keywords, and its `o` and `lse`. The gradient of `score` is derived. `gradients` names
    arrays that `score` reads, or "sinks", whose gradients follow `dv`. Results repeat bit for bit, unless `atomic`
    lets blocks add in any order, which is faster. `dq`, `dk`, `dv` and `d_<name>` may be passed, to be written.
    `split_q` blocks share the queries that each tile of keys meets.
    """

    atomic: bool = attrs.field(default=False, validator=fields.flag)
    gradients: tuple[str, ...] = attrs.field(
        default=(), converter=fields.plain, validator=fields.rule(_are_names, "a tuple of names, such as ('bias',)")
    )
    split_q: int | None = attrs.field(default=None, converter=fields.plain, validator=_is_split)

    operand_names = ("q", "k", "v", "o", "lse", "do")
    kernel_name = "fmha_backward"
    tuned_fields = ("pipeline", "shape", "split_q")

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        known = [*(keyword.name for keyword in keywords_of("score", self.score)), "sinks"]
        for name in self.gradients:
            if name not in known:
                raise pt.SpecError(
                    f"FmhaBackward: gradients names {name!r}, but beside q, k and v only the score function's arrays "
                    f"and the sinks have one; choose from {', '.join(known)}."
                )

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        for name in ("k", "v"):
            if name in given and given.is_paged(name):
                raise pt.SpecError(f"{name} is paged, which only the forward pass takes; pass a plain array.")
        further = [f"d_{name}" for name in self.gradients]
        binder = Binder(given, self._meaning, self.operand_names, ["dq", "dk", "dv", *further])
        for name in ("o", "do"):
            binder.bind_like_result(name)
        binder.bind_lse(is_output=False)
        for name, side in [("q", "queries"), ("k", "keys"), ("v", "keys")]:
            binder.bind_result(f"d{name}", given.array(name), given.array(name).shape, side)
        for name, result in zip(self.gradients, further):
            layout = given.array(name)
            if not is_float(layout.dtype):
                raise pt.SpecError(f"gradients names {name}, which is {layout.dtype}; only floats have gradients.")
            binder.results[result] = own = given.result(result, pt.TensorSpec(layout.shape, layout.dtype))
            is_sinks = name == "sinks"
            binder.views[result] = (
                pt.View(own, ["heads"], role="output") if is_sinks else binder.view_like(name, own, True)
            )
        return binder.binding()

    def list_candidates(self, context: pt.ChoiceContext) -> Iterator[Mapping[str, object]]:
        problem = Problem(context.symbols, self._meaning)
        for pipeline, shape, splits in defaults.list_backward(problem, context, self.pipeline, self.shape, self.atomic):
            yield {"pipeline": pipeline, "shape": shape, "split_q": self.split_q or splits}

    def list_refinements(self, best: Self) -> list[Mapping[str, object]]:
        return _nearby_splits("split_q", self.split_q, best.split_q)

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        assert self.shape and self.pipeline and self.split_q
        problem, target, (queries, keys) = Problem(symbols, self._meaning), program.target, self.shape.block_tile
        adds_dq = defaults.adds_dq_atomically(problem, self.pipeline, self.atomic)
        why_not = defaults.why_not_hopper_backward(problem, target, self.shape, adds_dq)
        cdna = CdnaPass(problem, target, is_backward=True, adds_dq=adds_dq)
        warps, stages = self._settled(cdna, keys, why_not)
        problem.require_limits(program)
        sizes = defaults.backward_sizes(problem, self.pipeline, adds_dq)
        traces = {PORTABLE: trace_portable_backward, WARP_SPECIALIZED: trace_hopper_backward, CDNA: trace_cdna_backward}
        trace = traces[self.pipeline]
        of_keys = Tiling(problem, owns_keys=True, rows=keys, columns=queries, splits=self.split_q)

        # 1. What the kernels read, and the sums to which they add.
        key_sums = plan_key_sums(program, of_keys, sizes) if self.split_q > 1 else None
        query_sums = plan_query_sums(program, of_keys, sizes[0], self.pipeline == WARP_SPECIALIZED) if adds_dq else None
        cleared = query_sums.view if query_sums else None
        statistics = find_statistics(program, problem, queries, cleared, negates_delta=self.pipeline == CDNA)
        names = [name for name in self.gradients if name != "sinks"]
        arrays = plan_array_gradients(program, problem, names, in_any_order=adds_dq) if names else None
        if arrays:
            arrays.clear(program)

        def task(name: Task) -> tuple[ArrayGradients, Task] | None:
            return (arrays, name) if arrays else None

        # 2. dk and dv.
        walk = plan_walk(program, of_keys, hides_spare_rows=True)
        is_together = cdna.sums_dk_with_dv if self.pipeline == CDNA else sums_dk_with_dv(problem, target)
        first_task = task("add floats" if adds_dq else "find peaks")
        results = ("dk", "dv") if is_together else ("dk",)
        trace(program, BackwardPass(walk, statistics, sizes, results, key_sums, query_sums, first_task), warps, stages)
        if not is_together:
            trace(program, BackwardPass(walk, statistics, sizes, ("dv",), key_sums), warps, stages)
        if key_sums:
            key_sums.join(program)

        # 3. dq, and the arrays' gradients.
        if query_sums:
            query_sums.convert(program)
        else:
            rows, columns, warps = cdna.cut_for_dq(self.shape) if self.pipeline == CDNA else (keys, queries, warps)
            of_queries = Tiling(problem, owns_keys=False, rows=rows, columns=columns)
            walk = plan_walk(program, of_queries, hides_spare_rows=True)
            trace(program, BackwardPass(walk, statistics, sizes, ("dq",), arrays=task("add integers")), warps, stages)
        if arrays:
            arrays.convert(program)

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> tuple[np.ndarray, ...]:
        return tuple(Reference(self._meaning, values, given).backward(self.gradients))
