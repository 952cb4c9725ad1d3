"""Checks an attention call's arguments, and says how the kernels see them."""

from collections.abc import Sequence

import numpy as np

import pytile as pt
from pytile.ops.fmha.functions import Keyword, integer_size, keywords_of
from pytile.ops.fmha.problem import SEED_PART_BITS, SEED_PARTS, Constants, Meaning

MEANING_FIELDS = ("causal", "window", "corner", "scale", "score", "mask", "dropout")
OWN_NAMES = ("q", "k", "v", "o", "lse", "do", "dq", "dk", "dv", "sinks", "seed")  # which no function may ask for
_SEQUENCE_KEYWORDS = ("q_offsets", "kv_offsets", "key_lengths")
_DTYPES = ("float16", "bfloat16", "float32")
_LARGEST_HEAD = 256


def user_keywords(meaning: Meaning) -> list[Keyword]:
    """One that both functions ask for is optional only if it is for both."""
    asked = [*keywords_of("score", meaning.score), *keywords_of("mask", meaning.mask)]
    required = {keyword.name for keyword in asked if not keyword.is_optional}
    return [Keyword(name, name not in required) for name in dict.fromkeys(keyword.name for keyword in asked)]


def _laid_out_like(model: pt.ArrayLayout, shape: Sequence[int]) -> pt.TensorSpec:
    """A new array whose heads lie inside its positions if the model's do, as they do straight after a projection."""
    *batch, heads, positions, size = shape
    head_stride, position_stride = model.used_strides[-3:-1]
    if head_stride is None or position_stride is None or not 0 < head_stride < position_stride:
        return pt.TensorSpec(tuple(shape), model.dtype)
    strides = (positions * heads * size,) * len(batch) + (size, heads * size, 1)
    return pt.TensorSpec(tuple(shape), model.dtype, strides)


class Binder:
    """Binds what both directions take."""

    def __init__(self, given: pt.Arguments, meaning: Meaning, required: Sequence[str], optional: Sequence[str]) -> None:
        keywords = user_keywords(meaning)
        for name in MEANING_FIELDS:
            if name in given and all(keyword.name != name for keyword in keywords):
                raise pt.SpecError(
                    f"{name} is a field of the spec, and no keyword of its call; use FmhaForward({name}=...)."
                )
        if "do" in required and "do" not in given:
            raise pt.SpecError("the backward pass needs (q, k, v, o, lse, do); pass the forward call an lse= to fill.")
        given.check_names(
            [*required, *(keyword.name for keyword in keywords if not keyword.is_optional)],
            [
                *optional,
                *_SEQUENCE_KEYWORDS,
                "sinks",
                "seed",
                *(keyword.name for keyword in keywords if keyword.is_optional),
            ],
        )
        self.given = given
        self.sizes: dict[str, int] = {}
        self.views: dict[str, pt.View] = {}
        self.results: dict[str, pt.ArrayLayout] = {}
        self._numbers: list[str] = []
        self._integers: list[str] = []
        self._ranks: dict[str, int] = {}

        self.q = given.array("q")
        self._check_rank("q", self.q.shape, "q_offsets")
        if self.q.dtype.name not in _DTYPES:
            raise pt.SpecError(f"q is {self.q.dtype}, and attention takes {', '.join(_DTYPES)}; convert q, k and v.")
        self.k_shape, self.v_shape = self._shape_of("k"), self._shape_of("v")
        self._check_heads()
        self.size, self.value_size = given.specialize(self.q.shape[-1]), given.specialize(self.v_shape[-1])
        self._bind_sequences()
        self._check_corner(meaning)
        self.sizes |= {"heads": self.q.shape[-3], "key_heads": self.k_shape[-3]}
        self.sizes |= {"queries": self.q.shape[-2], "keys": self.k_shape[-2]}
        self.bind_by_position("q", self.q, "queries")
        for name in ("k", "v"):
            self._bind_keys(name)
        self._bind_sinks()
        self._bind_seed(meaning.dropout)
        for keyword in keywords:
            self._bind_keyword(keyword.name)

    # ---- q, k and v ----

    def _check_rank(self, name: str, shape: Sequence[int], offsets: str) -> None:
        if offsets in self.given and len(shape) != 3:
            raise pt.SpecError(f"{name} has the shape {shape}; with {offsets}, pass [head, position, size].")
        if offsets not in self.given and len(shape) != 4:
            raise pt.SpecError(
                f"{name} has the shape {shape}; pass [batch, head, position, size], or for packed sequences "
                f"[head, position, size] and {offsets}."
            )

    def _shape_of(self, name: str) -> tuple[int, ...]:
        """Of k or v, or of the array that its pages stand for."""
        if self.given.is_paged(name):
            if "kv_offsets" in self.given:
                raise pt.SpecError(
                    f"{name} is paged, and its table places each sequence; pass key_lengths, not kv_offsets."
                )
            layout, table = map(self.given.array, self.given.parts_of(name))
            shape: tuple[int, ...] = (
                table.shape[0],
                layout.shape[1],
                table.shape[1] * layout.shape[2],
                layout.shape[3],
            )
        else:
            layout = self.given.array(name)
            shape = layout.shape
        self._check_rank(name, shape, "kv_offsets")
        if layout.dtype != self.q.dtype:
            raise pt.SpecError(f"q is {self.q.dtype} and {name} is {layout.dtype}; convert them to one dtype.")
        return shape

    def _shapes(self) -> str:
        return f"q has the shape {self.q.shape}, k {self.k_shape} and v {self.v_shape}"

    def _check_heads(self) -> None:
        q, k, v = self.q.shape, self.k_shape, self.v_shape
        order = "The axes are [batch, head, position, size]; swap them if yours are in another order."
        if k[:-1] != v[:-1]:
            raise pt.SpecError(f"{self._shapes()}, but k and v may differ only in their last axis.")
        if q[-1] != k[-1]:
            raise pt.SpecError(f"{self._shapes()}, but q and k need the same head size, which is the last axis.")
        if k[-3] == 0 or q[-3] == 0 or q[-3] % k[-3] != 0:
            raise pt.SpecError(
                f"{self._shapes()}, but the {k[-3]} key heads must divide the {q[-3]} query heads. {order}"
            )
        if not (0 < q[-1] <= _LARGEST_HEAD and 0 < v[-1] <= _LARGEST_HEAD):
            raise pt.SpecError(f"{self._shapes()}, but a head's size must be from 1 to {_LARGEST_HEAD}. {order}")

    def bind_by_position(self, name: str, layout: pt.ArrayLayout, side: str, is_output: bool = False) -> None:
        """An array with the leading axes of q or of k. Packed ones get a batch of 1."""
        is_packed = ("q_offsets" if side == "queries" else "kv_offsets") in self.given
        axes: list[str | int] = [1 if is_packed else "sequences", "heads" if side == "queries" else "key_heads", side]
        if name != "lse":
            axes.append(self.given.specialize(layout.shape[-1]))
        strides = (0, *layout.used_strides) if is_packed else layout.used_strides
        self.views[name] = pt.View(layout, axes, strides, "output" if is_output else "input")

    def _bind_keys(self, name: str) -> None:
        if not self.given.is_paged(name):
            self.bind_by_position(name, self.given.array(name), "keys")
            return
        pages_name, table_name = self.given.parts_of(name)
        pages, table = self.given.array(pages_name), self.given.array(table_name)
        self.sizes |= {f"{name}_pages": pages.shape[0], f"{name}_table_length": table.shape[1]}
        page = [self.given.specialize(length) for length in pages.shape[2:]]
        self.views[pages_name] = pt.View(pages, [f"{name}_pages", "key_heads", *page])
        self.views[table_name] = pt.View(table, ["sequences", f"{name}_table_length"])

    # ---- Sequences ----

    def _bind_sequences(self) -> None:
        counts = {}
        for name, shape in [("q", self.q.shape), ("k", self.k_shape)]:
            if len(shape) == 4:
                counts[name] = shape[0]
        for name in _SEQUENCE_KEYWORDS:
            if name in self.given:
                layout = self.given.array(name)
                if len(layout.shape) != 1 or layout.dtype.name not in ("int32", "int64"):
                    raise pt.SpecError(
                        f"{name} is {layout.dtype} of the shape {layout.shape}; pass a vector of int32 or int64, with "
                        "an entry for each sequence."
                    )
                counts[name], self.views[name] = layout.shape[0], pt.View(layout, ["sequences"])
        first, *others = counts.values()
        if any(count != first for count in others):
            found = ", ".join(f"{name} has {count}" for name, count in counts.items())
            advice = " Offsets hold each sequence's end, with no 0 in front." if {"q", "k"} - counts.keys() else ""
            raise pt.SpecError(f"the number of sequences must agree, but {found}.{advice}")
        self.sizes["sequences"] = first

    def _check_corner(self, meaning: Meaning) -> None:
        if not meaning.band.hides_keys or meaning.band.corner:
            return
        queries, keys = self.q.shape[-2], self.k_shape[-2]
        if len(self.q.shape) == len(self.k_shape) and queries == keys:
            return
        found = f"there are {queries} queries and {keys} keys, going by [..., head, position, size]"
        if len(self.q.shape) != len(self.k_shape):
            found = "only one of q and k is packed"
        raise pt.SpecError(f"{found}, so {ambiguity(meaning)}")

    # ---- Keywords ----

    def _bind_sinks(self) -> None:
        if "sinks" not in self.given:
            return
        sinks, heads = self.given.array("sinks"), self.q.shape[-3]
        if sinks.shape != (heads,) or sinks.dtype.name not in _DTYPES:
            raise pt.SpecError(
                f"sinks is {sinks.dtype} of the shape {sinks.shape}; pass a logit for each of the {heads} query heads, "
                f"in one of {', '.join(_DTYPES)}."
            )
        self.views["sinks"] = pt.View(sinks, ["heads"])

    def _bind_seed(self, dropout: float) -> None:
        if not dropout:
            if "seed" in self.given:
                raise pt.SpecError("seed is for dropout, and the spec has none; set dropout=, or leave the seed out.")
            return
        if "seed" not in self.given:
            raise pt.SpecError(f"dropout={dropout} needs a seed; pass seed=1234, and the same to the backward pass.")
        if self.given.is_number("seed"):
            raise pt.SpecError("seed is a float or a bool; pass an int, or an array of one.")
        if self.given.is_integer("seed"):
            seed = self.given.integer("seed") % 2**64
            for at, name in enumerate(SEED_PARTS):
                self.sizes[name] = seed // 2 ** (SEED_PART_BITS * at) % 2**SEED_PART_BITS
            return
        layout = self.given.array("seed")
        if layout.dtype.kind not in "iu" or any(length != 1 for length in layout.shape):
            raise pt.SpecError(f"seed is {layout.dtype} of the shape {layout.shape}; pass an int, or an array of one.")
        self.views["seed"] = pt.View(layout, [1], [None])

    def _bind_keyword(self, name: str) -> None:
        if name not in self.given:
            return
        if name in _SEQUENCE_KEYWORDS:  # which is bound already
            self._ranks[name] = 1
            return
        if self.given.is_number(name):
            self._numbers.append(name)
            return
        if self.given.is_integer(name):
            value = self.given.integer(name)
            if not -pt.MAX_SIZE <= value <= pt.MAX_SIZE:
                raise pt.SpecError(f"{name}={value} is beyond ±{pt.MAX_SIZE}; pass a float, or an int64 with no axes.")
            self._integers.append(integer_size(name))
            self.sizes[integer_size(name)] = value
            return
        layout = self.given.array(name)
        self._ranks[name] = len(layout.shape)
        self.sizes |= {f"{name}_length{axis}": length for axis, length in enumerate(layout.shape)}
        self.views[name] = self.view_like(name, layout)

    def view_like(self, name: str, layout: pt.ArrayLayout, is_output: bool = False) -> pt.View:
        """Of an array that has the shape of a function's array `name`."""
        axes = [f"{name}_length{axis}" for axis in range(len(layout.shape))]
        return pt.View(layout, axes or [1], layout.used_strides or [None], "output" if is_output else "input")

    # ---- Results ----

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.q.shape[:-1], self.v_shape[-1]

    def bind_result(self, name: str, model: pt.ArrayLayout, shape: Sequence[int], side: str) -> None:
        self.results[name] = self.given.result(name, _laid_out_like(model, shape))
        self.bind_by_position(name, self.results[name], side, is_output=True)

    def bind_like_result(self, name: str) -> None:
        layout = self.given.array(name)
        if layout.shape != self.out_shape or layout.dtype != self.q.dtype:
            raise pt.SpecError(
                f"{name} is {layout.dtype} of the shape {layout.shape}, but the forward pass's result is "
                f"{self.q.dtype} of {self.out_shape}. The arguments are (q, k, v, o, lse, do)."
            )
        self.bind_by_position(name, layout, "queries")

    def bind_lse(self, is_output: bool) -> None:
        layout = self.given.array("lse")
        if layout.shape != self.q.shape[:-1] or layout.dtype != np.float32:
            raise pt.SpecError(
                f"lse is {layout.dtype} of the shape {layout.shape}; pass float32 of {self.q.shape[:-1]}, with an "
                "element for each query."
            )
        self.bind_by_position("lse", layout, "queries", is_output)

    def binding(self) -> pt.Binding:
        group = self.given.specialize(self.q.shape[-3] // self.k_shape[-3])
        constants = Constants(self.size, self.value_size, group, tuple(self._ranks.items()))
        return pt.Binding(self.sizes, self.views, self.results, self._numbers, constants, signed=self._integers)


def ambiguity(meaning: Meaning) -> str:
    field = "causal" if meaning.band.right == 0 and meaning.band.left is None else "corner"
    return (
        f"the diagonal is ambiguous. Say {field}='bottom_right' to line the last query up with the last key, as when "
        f"decoding, or {field}='top_left' for the first with the first, as PyTorch's is_causal does."
    )
