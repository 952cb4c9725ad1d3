"""Attention and its gradients by NumPy, a whole sequence and head at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

import pytile as pt
from pytile import lang
from pytile.ops.fmha.dropout import is_kept, kept_scale
from pytile.ops.fmha.functions import IndexedArray, checked_result, keywords_of
from pytile.ops.fmha.problem import Meaning

_Watcher = Callable[[str, tuple[np.ndarray, ...], np.ndarray], np.ndarray]


class _Head(NamedTuple):
    """One query head of one sequence. The first two index the arrays."""

    queries: tuple[int | slice, ...]
    keys: tuple[int | slice, ...]
    position: tuple[np.ndarray, ...]  # batch, head, query and key


def _inside(array: np.ndarray, coordinates: Sequence[np.ndarray]) -> np.ndarray:
    return np.all([(at >= 0) & (at < length) for at, length in zip(coordinates, array.shape)], axis=0)


def _read(array: np.ndarray, coordinates: Sequence[np.ndarray]) -> np.ndarray:
    """What lies outside reads 0."""
    is_inside = _inside(array, coordinates)
    values = np.zeros(is_inside.shape, array.dtype)
    values[is_inside] = array[tuple(at[is_inside] for at in coordinates)]
    return values


def _unpaged(values: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    if name in values:
        return values[name]
    pages, table = values[f"{name}.pages"], values[f"{name}.table"].astype(np.int64)
    with_blank = np.concatenate([pages, np.zeros((1, *pages.shape[1:]))])
    chosen = with_blank[np.where((table >= 0) & (table < len(pages)), table, -1)].swapaxes(1, 2)
    return chosen.reshape(*chosen.shape[:2], table.shape[1] * pages.shape[2], pages.shape[3])


class Reference:
    def __init__(self, meaning: Meaning, values: Mapping[str, np.ndarray], given: pt.Arguments) -> None:
        self._meaning, self._values, self._given = meaning, values, given
        self.q, self.k, self.v = (_unpaged(values, name) for name in "qkv")
        self._scale = 1 / math.sqrt(self.q.shape[-1]) if meaning.scale is None else meaning.scale

    def _span(self, array: np.ndarray, offsets: str, sequence: int) -> tuple[tuple[int, ...], int, int]:
        if offsets not in self._values:
            return (sequence,), 0, array.shape[-2]
        start, end = [0, *self._values[offsets]][sequence : sequence + 2]
        return (), int(start), int(end - start)

    def _each_head(self) -> Iterator[_Head]:
        heads, group = self.q.shape[-3], self.q.shape[-3] // self.k.shape[-3]
        for sequence in range(len(self._values.get("q_offsets", self.q))):
            q_batch, q_start, queries = self._span(self.q, "q_offsets", sequence)
            k_batch, k_start, keys = self._span(self.k, "kv_offsets", sequence)
            if "key_lengths" in self._values:
                keys = int(np.clip(self._values["key_lengths"][sequence], 0, keys))
            for head in range(heads):
                of_queries: tuple[int | slice, ...] = (*q_batch, head, slice(q_start, q_start + queries))
                of_keys: tuple[int | slice, ...] = (*k_batch, head // group, slice(k_start, k_start + keys))
                scalars = (np.array(number, np.int32) for number in (sequence, head))
                yield _Head(of_queries, of_keys, (*scalars, *np.indices((queries, keys), np.int32)))

    def _call(self, field: str, leading: Sequence[np.ndarray], watch: _Watcher | None = None) -> np.ndarray:
        def argument(name: str) -> object:
            if self._given.is_integer(name):
                return np.array(self._given.integer(name), np.int32)
            value = self._values[name]
            if self._given.is_number(name):
                return value
            dtype = self._given.array(name).dtype
            if dtype.kind in "biu":  # which arrive as floats, and may serve as coordinates or as masks
                value = value.astype(bool if dtype.kind == "b" else lang.arithmetic_type(dtype))

            def read(key: tuple[object, ...]) -> np.ndarray:
                coordinates = tuple(np.broadcast_arrays(*(np.asarray(at, np.int64) for at in key)))
                found = _read(np.atleast_1d(value), coordinates)
                return watch(name, coordinates, found) if watch else found

            return IndexedArray(name, value.shape, dtype, read) if value.ndim else read((0,))

        function = getattr(self._meaning, field)
        arguments = {
            each.name: argument(each.name) for each in keywords_of(field, function) if each.name in self._given
        }
        return cast(np.ndarray, checked_result(field, function(*(+array for array in leading), **arguments)))

    def _visible(self, head: _Head) -> np.ndarray:
        (left, right, corner), (_, _, query, key) = self._meaning.band, head.position
        diagonal = query.astype(np.int64) + (query.shape[1] - query.shape[0] if corner == "bottom_right" else 0)
        visible = np.ones(query.shape, bool)
        if left is not None:
            visible &= diagonal - key <= left
        if right is not None:
            visible &= key - diagonal <= right
        return visible & (np.asarray(self._call("mask", head.position)) != 0) if self._meaning.mask else visible

    def _dropout_factors(self, head: _Head) -> np.ndarray | float:
        if not self._meaning.dropout:
            return 1.0
        seed = self._values["seed"].reshape(()) if "seed" in self._values else self._given.integer("seed")
        kept = is_kept(self._meaning.dropout, np.array(int(seed) % 2**64, np.uint64), *head.position)
        return np.asarray(kept) * kept_scale(self._meaning.dropout)

    def _softmax(self, head: _Head, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities, with the sink's as a last column, and `lse`."""
        sink = self._values["sinks"][head.position[1]] if "sinks" in self._values else -np.inf
        logits = np.where(self._visible(head), np.asarray(scores), -np.inf)
        logits = np.concatenate([logits, np.full((len(logits), 1), sink)], 1)
        largest = logits.max(1, keepdims=True)
        powers = np.exp(logits - np.where(largest == -np.inf, 0, largest))
        total = powers.sum(1, keepdims=True)
        return powers / np.where(total == 0, 1, total), (largest + np.log(total))[:, 0]

    def _products(self, head: _Head) -> np.ndarray:
        return self.q[head.queries] @ self.k[head.keys].T * self._scale

    def forward(self) -> np.ndarray:
        out = np.zeros((*self.q.shape[:-1], self.v.shape[-1]))
        for head in self._each_head():
            scores = self._products(head)
            if self._meaning.score:
                scores = self._call("score", (scores, *head.position))
            probabilities = self._softmax(head, scores)[0][:, :-1]
            out[head.queries] = probabilities * self._dropout_factors(head) @ self.v[head.keys]
        return out

    def _differentiate(
        self, head: _Head, names: Sequence[str]
    ) -> tuple[np.ndarray, Callable[[np.ndarray], tuple[np.ndarray, ...]], list[tuple[str, tuple[np.ndarray, ...]]]]:
        """As the kernels do: see array_gradients.py."""
        products, reads = self._products(head), []
        if not self._meaning.score:
            return products, lambda cotangent: (cotangent,), []

        def note(name: str, coordinates: tuple[np.ndarray, ...], value: np.ndarray) -> np.ndarray:
            if name in names:
                reads.append((name, coordinates))
            return value

        def with_zeros(scores: np.ndarray, *zeros: np.ndarray) -> np.ndarray:
            unused = iter(zeros)
            result = self._call(
                "score", (scores, *head.position), lambda name, _, x: x + next(unused) if name in names else x
            )
            return result + np.zeros(products.shape)

        self._call("score", (products, *head.position), note)
        return *lang.vjp(with_zeros, products, *(np.zeros(products.shape) for _ in reads)), reads

    def backward(self, names: Sequence[str]) -> list[np.ndarray]:
        """It needs neither `o` nor `lse`."""
        dq, dk, dv = (np.zeros(array.shape) for array in (self.q, self.k, self.v))
        further = {name: np.zeros(np.atleast_1d(self._values[name]).shape) for name in names}
        for head in self._each_head():
            scores, pullback, reads = self._differentiate(head, names)
            with_sink, factors, do = (
                self._softmax(head, scores)[0],
                self._dropout_factors(head),
                self._values["do"][head.queries],
            )
            probabilities = with_sink[:, :-1]
            d_probabilities = do @ self.v[head.keys].T * factors
            delta = (probabilities * d_probabilities).sum(1, keepdims=True)
            terms = pullback(probabilities * (d_probabilities - delta))
            d_scores, *of_reads = (np.where(probabilities == 0, 0, np.asarray(each)) for each in terms)
            dq[head.queries] = d_scores @ self.k[head.keys] * self._scale
            dk[head.keys] += d_scores.T @ self.q[head.queries] * self._scale
            dv[head.keys] += (probabilities * factors).T @ do
            for (name, coordinates), term in zip(reads, of_reads):
                coordinates = tuple(np.broadcast_to(at, term.shape) for at in coordinates)
                is_inside = _inside(further[name], coordinates)
                np.add.at(further[name], tuple(at[is_inside] for at in coordinates), term[is_inside])
            if "sinks" in further:
                further["sinks"][head.position[1]] -= (with_sink[:, -1:] * delta).sum()
        return [dq, dk, dv, *(further[name].reshape(self._values[name].shape) for name in names)]
