"""Attention and its gradients by dense float64 formulas, each result with the slack of the tolerance rule.

The slack is the rounding of P or dS to the operand type, and that of the fp32 sums, times the sizes of the terms.
Slopes of a score function come from a step along the imaginary axis, and so owe nothing to `lang.vjp`.
"""

import inspect
import math
from typing import NamedTuple

import numpy as np

import pytile as pt
from pytile import lang
from tests.support import F16, f64, unit

_SUM = 2.0**-18  # of a sum in fp32, relative to its terms' sizes
_STEP = 1e-40
_SWALLOWS = 1e20  # a bias from which float64 keeps no more of a score than float32 does
_FLUSHED = 2.0**-120


def _also_complex(traced, plain):
    return lambda x: plain(x) if isinstance(x, np.ndarray) and x.dtype.kind == "c" else traced(x)


tanh, log, exp = _also_complex(lang.tanh, np.tanh), _also_complex(lang.log, np.log), _also_complex(lang.exp, np.exp)


class Expected(NamedTuple):
    value: np.ndarray
    slack: np.ndarray

    @staticmethod
    def zeros(shape):
        return Expected(np.zeros(shape), np.zeros(shape))

    def add(self, at, value, slack):
        self.value[at] += value
        self.slack[at] += slack


class _Array:
    """Reads 0 outside its bounds."""

    def __init__(self, name, values, watch):
        self._name, self._watch = name, watch
        self._values = values if values.dtype.kind in "biu" else f64(values)
        self.shape = values.shape

    def __getitem__(self, key):
        values = np.atleast_1d(self._values)
        at = np.broadcast_arrays(*(key if isinstance(key, tuple) else (key,)))
        is_inside = np.all([(each >= 0) & (each < length) for each, length in zip(at, values.shape)], axis=0)
        flat = np.where(is_inside, np.ravel_multi_index(at, np.maximum(values.shape, 1), "clip"), values.size)
        return self._watch(self._name, flat, np.append(values, np.zeros(1, values.dtype))[flat])


def _call(function, leading, keywords, watch=lambda name, flat, value: value):
    arguments = {}
    for name in list(inspect.signature(function).parameters)[len(leading) :]:
        if isinstance(value := keywords.get(name), np.ndarray):
            arguments[name] = _Array(name, value, watch) if value.ndim else _Array(name, value, watch)[0]
        elif name in keywords:
            arguments[name] = value
    return np.broadcast_to(function(*(each.copy() for each in leading), **arguments), leading[-1].shape)


def _differentiated(function, products, position, keywords, names):
    """The scores, their slopes, and for each read of a named array: its name, the flat index and the slopes."""
    if function is None:
        return products, np.ones_like(products), []
    reads = []

    def stepped(moved):
        reads.clear()

        def watch(name, flat, value):
            if name not in names:
                return value
            reads.append((name, np.broadcast_to(flat, products.shape)))
            return value + 1j * _STEP * (len(reads) == moved)

        return _call(function, (products + 1j * _STEP * (moved == 0), *position), keywords, watch)

    first = stepped(0)
    slopes = [stepped(1 + at).imag / _STEP for at in range(len(reads))]
    return f64(first.real), first.imag / _STEP, [(*read, slope) for read, slope in zip(reads, slopes)]


def _sequences(q, k, keywords):
    """For each: its index along the batch, if any, and its positions, first of the queries and then of the keys."""

    def span(array, offsets, number):
        if offsets in keywords:
            return (), *map(int, [0, *keywords[offsets]][number : number + 2])
        return (number,), 0, array.shape[-2]

    for number in range(len(keywords["q_offsets"]) if "q_offsets" in keywords else len(q)):
        (q_batch, *queries), (k_batch, start, end) = span(q, "q_offsets", number), span(k, "kv_offsets", number)
        end = start + int(keywords["key_lengths"][number]) if "key_lengths" in keywords else end
        yield q_batch, slice(*queries), k_batch, slice(start, end)


def _unpaged(array):
    if not isinstance(array, pt.Paged):
        return array
    chosen = array.pages[array.table].swapaxes(1, 2)
    return chosen.reshape(*chosen.shape[:2], chosen.shape[2] * chosen.shape[3], chosen.shape[4])


def _visible(spec, position, keywords):
    *_, query, key = position
    left, right = spec.window or (None, None)
    ahead = key - query - (key.shape[1] - key.shape[0] if "bottom_right" in (spec.causal, spec.corner) else 0)
    visible = np.ones(key.shape, bool)
    if spec.causal:
        visible &= ahead <= 0
    if left is not None:
        visible &= ahead >= -left
    if right is not None:
        visible &= ahead <= right
    return visible & (_call(spec.mask, position, keywords) != 0) if spec.mask else visible


def _dropout_factors(spec, seed, sequences, heads):
    """[sequence, head, query, key]. Only the pattern is pytile's own, and test_dropout.py examines it by itself."""
    queries, keys = (max((each[at].stop - each[at].start for each in sequences), default=0) for at in (1, 3))
    q, k = (np.zeros((len(sequences), count, length, 1), F16) for count, length in [(heads, queries), (1, keys)])
    parts = np.array_split(np.tile(np.eye(keys, keys + 1, dtype=F16), (len(sequences), 1, 1, 1)), keys // 256 + 1, -1)
    probe = pt.ops.FmhaForward(dropout=spec.dropout)
    is_kept = np.concatenate([probe.reference(q, k, part, seed=seed) for part in parts], -1) != 0
    return is_kept / (1 - spec.dropout) if spec.dropout < 1 else is_kept * 0


def _counted(magnitudes):
    return np.where(np.abs(magnitudes) < _SWALLOWS, np.abs(magnitudes), 0)


@np.errstate(all="ignore")
def exact(spec, q, k, v, keywords, do=None, o=None, gradients=()):
    """By name: "out" and "lse", and with `do` the gradients. They take the row sums of `o * do` from `o`, if given."""
    k, v = _unpaged(k), _unpaged(v)
    heads, rounding, tiny = q.shape[-3], unit(q.dtype) + _SUM, 2.0**-25 if q.dtype == F16 else _FLUSHED
    scale = 1 / math.sqrt(q.shape[-1]) if spec.scale is None else spec.scale
    shapes = {"out": (*q.shape[:-1], v.shape[-1]), "lse": q.shape[:-1]}
    if do is not None:
        shapes |= {"dq": q.shape, "dk": k.shape, "dv": v.shape}
        shapes |= {f"d_{name}": keywords[name].shape for name in gradients}
    found = {name: Expected.zeros(shape) for name, shape in shapes.items()}
    sinks = f64(keywords["sinks"]) if "sinks" in keywords else np.full(heads, -np.inf)
    found["lse"].value[...] = sinks[:, None]
    found["lse"].slack[...] = _SUM * (1 + _counted(sinks[:, None]))

    sequences = list(_sequences(q, k, keywords))
    dropout = _dropout_factors(spec, keywords["seed"], sequences, heads) if spec.dropout else None
    for number, (q_batch, queries, k_batch, keys) in enumerate(sequences):
        for head in range(heads):
            # 1. The scores, and how far off each may be.
            rows, columns = (*q_batch, head, queries), (*k_batch, head // (heads // k.shape[-3]), keys)
            own_q, own_k, own_v = f64(q[rows]), f64(k[columns]), f64(v[columns])
            products, of_products = scale * own_q @ own_k.T, _SUM * abs(scale) * np.abs(own_q) @ np.abs(own_k).T
            position = (np.array(number), np.array(head), *np.indices(products.shape))
            scores, slopes, reads = _differentiated(spec.score, products, position, keywords, gradients)
            scores = np.where(_visible(spec, position, keywords), scores, -np.inf)
            is_seen = scores != -np.inf
            slopes = np.where(is_seen, slopes, 0)
            of_scores = np.abs(slopes) * of_products + 2.0**-21 * (4 + _counted(scores))

            # 2. The softmax, and each probability's relative error.
            largest = np.maximum(scores.max(1, keepdims=True, initial=-np.inf), sinks[head])
            origin = np.where(largest == -np.inf, 0, largest)
            total = np.exp(scores - origin).sum(1, keepdims=True) + np.exp(sinks[head] - origin)
            p, p_sink = (np.exp(each - origin) / np.where(total == 0, 1, total) for each in (scores, sinks[head]))
            lse = largest + np.log(total)
            of_lse = (p * of_scores).sum(1, keepdims=True) + _SUM + 2.0**-21 * np.abs(origin)
            of_row = (p * of_scores).sum(1, keepdims=True) + _SUM + 2.0**-21 * _counted(origin)
            relative = np.expm1(of_scores + of_row)
            factors = dropout[number, head, : len(own_q), : len(own_k)] if spec.dropout else 1.0
            weights = p * factors
            of_weights = weights * (rounding + relative) + tiny * is_seen * factors
            found["lse"].value[rows], found["lse"].slack[rows] = lse[:, 0], of_lse[:, 0]
            found["out"].add(rows, weights @ own_v, of_weights @ np.abs(own_v))
            if do is None:
                continue

            # 3. The gradients.
            own_do, own_o = f64(do[rows]), weights @ own_v if o is None else f64(o[rows])
            delta, of_delta = ((own_o * own_do).sum(1, keepdims=True), np.abs(own_o * own_do).sum(1, keepdims=True))
            d_scores = p * (own_do @ own_v.T * factors - delta)
            of_d_scores = np.abs(d_scores) * relative + p * _SUM * (
                np.abs(own_do) @ np.abs(own_v).T * factors + of_delta
            )
            of_slopes = np.abs(d_scores) * (_SUM + of_products) if spec.score else 0
            ds = d_scores * slopes
            of_ds = of_d_scores * np.abs(slopes) + of_slopes + rounding * np.abs(ds) + tiny * is_seen
            found["dq"].add(rows, scale * ds @ own_k, abs(scale) * of_ds @ np.abs(own_k))
            found["dk"].add(columns, scale * ds.T @ own_q, abs(scale) * of_ds.T @ np.abs(own_q))
            found["dv"].add(columns, weights.T @ own_do, of_weights.T @ np.abs(own_do))
            for name, flat, slope in reads:
                slope = np.where(is_seen, slope, 0)
                of_terms = (of_d_scores + _SUM * np.abs(d_scores)) * np.abs(slope) + of_slopes + 2.0**-32 * is_seen
                for sums, terms in zip(found[f"d_{name}"], (d_scores * slope, of_terms)):
                    sums += np.bincount(flat.ravel(), terms.ravel(), sums.size + 1)[:-1].reshape(sums.shape)
            if "sinks" in gradients:
                of_terms = p_sink * (np.abs(delta) * 2 * of_row + _SUM * of_delta)
                found["d_sinks"].add(head, -(p_sink * delta).sum(), of_terms.sum())
    return found
