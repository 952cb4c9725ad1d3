"""What the norms do with a piece of some rows, forward and backward."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.rows.launches import Finish, Terms
from pytile.ops.rows.norm_epilogue import NormEpilogue
from pytile.ops.rows.piece import Piece, Reader
from pytile.ops.rows.quantizing import quantize_rows
from pytile.ops.rows.summaries import Asking, moments_of, sums_of


def _load_total(chunk: Piece) -> lang.Tile:
    return chunk.load("x") + chunk.load("residual") if "residual" in chunk.views else chunk.load("x")


def _share(piece: Piece) -> lang.Tile:
    """What turns a row's sum into its mean."""
    return lang.reciprocal(lang.make_tile((), "float32", piece.extent.length))


class _Affine:
    """The weight and the bias, if the call has them."""

    def __init__(self, piece: Piece) -> None:
        self._readers = {name: piece.column_reader(name) for name in ("weight", "bias") if name in piece.views}

    def weigh(self, chunk: Piece, tile: lang.Tile) -> lang.Tile:
        return tile * self._readers["weight"](chunk) if "weight" in self._readers else tile

    def apply(self, chunk: Piece, tile: lang.Tile) -> lang.Tile:
        weighted = self.weigh(chunk, tile)
        return weighted + self._readers["bias"](chunk) if "bias" in self._readers else weighted


class _Normalized(NamedTuple):
    values: Reader
    scale: lang.Tile  # 1 / sqrt(variance + epsilon), for each row
    sums: Sequence[lang.Tile]  # if there was a g: that of g where the mean is subtracted, and that of g * values


@attrs.frozen(eq=False)
class NormKernels:
    symbols: pt.Symbols
    subtracts_mean: bool
    epsilon: float
    epilogue: NormEpilogue | None

    def _normalize(self, piece: Piece, g: Reader | None = None) -> Asking[_Normalized]:
        def products(chunk: Piece) -> list[lang.Tile]:
            x = _load_total(chunk)
            return [x * x, g(chunk) * x] if g else [x * x]

        if self.subtracts_mean:
            _, centre, offset, squares, *sums = yield moments_of(piece, _load_total, g)
        else:
            squares, *sums = yield sums_of(piece, 2 if g else 1, products)
        # Past the last row it would be infinite if epsilon is 0, and spoil the sums over rows.
        scale = piece.without_spare_rows(lang.rsqrt(squares * _share(piece) + self.epsilon))
        if sums:
            sums[-1] = sums[-1] * scale

        def values(chunk: Piece) -> lang.Tile:
            x = _load_total(chunk)
            return (chunk.padded_again(0.0, x - centre) - offset if self.subtracts_mean else x) * scale

        return _Normalized(values, scale, sums)

    def forward(self, piece: Piece) -> Asking[Finish]:
        affine = _Affine(piece)
        normalized = yield from self._normalize(piece)

        def result(chunk: Piece) -> lang.Tile:
            y = affine.apply(chunk, normalized.values(chunk))
            if self.epilogue is None:
                return y
            changed = self.epilogue.apply(y, self.epilogue.load_arguments(self.symbols, chunk))
            is_whole = isinstance(changed, lang.Tile) and changed.shape == y.shape
            return changed if is_whole else lang.make_tile(chunk.tiling.distribution, "float32", changed)

        stored: Reader = result
        if "scales" in piece.views:
            stored = yield from quantize_rows(piece, result, piece.views["out"].dtype)

        def finish(chunk: Piece) -> Terms:
            out = stored(chunk)
            return {"total": _load_total(chunk), "out": out} if "total" in chunk.views else {"out": out}

        return finish

    @property
    def _needs_d_x(self) -> bool:
        return "d_x" in self.symbols.views or "d_residual" in self.symbols.views

    @property
    def backward_questions(self) -> int:
        """An epilogue's slope depends on the normalised row, so the sums of gradients cannot join the first."""
        return 2 if self.epilogue and self._needs_d_x else 1

    def _pull_back(self, chunk: Piece, affine: _Affine, values: lang.Tile) -> tuple[lang.Tile, Terms]:
        """The gradients of the epilogue's first argument, and of its arrays."""
        if self.epilogue is None:
            return chunk.load("d_out"), {}
        arguments = self.epilogue.load_arguments(self.symbols, chunk)
        names = [name for name in arguments if f"d_{name}" in self.symbols.views]
        d_y, gradients = self.epilogue.pull_back(affine.apply(chunk, values), arguments, names, chunk.load("d_out"))
        # The function's slope may be infinite or NaN in the padding.
        terms = {f"d_{name}": chunk.without_spare_rows(gradient) for name, gradient in gradients.items()}
        return chunk.without_spare_rows(chunk.padded_with(0.0, d_y)), terms

    def backward(self, piece: Piece) -> Asking[Finish]:
        """g is the gradient of the normalised values."""
        affine = _Affine(piece)

        def summed(chunk: Piece) -> list[lang.Tile]:
            values = normalized.values(chunk)
            g = affine.weigh(chunk, self._pull_back(chunk, affine, values)[0])
            return [g, g * values] if self.subtracts_mean else [g * values]

        if self._needs_d_x and not self.epilogue:
            normalized = yield from self._normalize(piece, lambda chunk: affine.weigh(chunk, chunk.load("d_out")))
        else:
            normalized = yield from self._normalize(piece)
        sums = normalized.sums
        if self._needs_d_x and self.epilogue:
            sums = yield sums_of(piece, 2 if self.subtracts_mean else 1, summed)
        means = [total * _share(piece) for total in sums]

        def finish(chunk: Piece) -> Terms:
            values = normalized.values(chunk)
            d_y, of_arrays = self._pull_back(chunk, affine, values)
            terms = {"d_weight": d_y * values, "d_bias": d_y, **of_arrays}
            if self._needs_d_x:
                d_x = affine.weigh(chunk, d_y) - values * means[-1]
                d_x = (d_x - means[0] if self.subtracts_mean else d_x) * normalized.scale
                terms["d_x"] = terms["d_residual"] = d_x + chunk.load("d_total") if "d_total" in chunk.views else d_x
            return {name: tile for name, tile in terms.items() if name in self.symbols.views}

        return finish
