"""What the norms do with a piece of some rows, forward and backward."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.rows.norm_epilogue import NormEpilogue
from pytile.ops.rows.piece import Piece
from pytile.ops.rows.summaries import Asking, moments_of, sums_of


class _Normalized(NamedTuple):
    values: lang.Tile
    scale: lang.Tile  # 1 / sqrt(variance + epsilon), for each row
    sums: Sequence[lang.Tile]  # if there was a g: that of g where the mean is subtracted, and that of g * values


@attrs.frozen(eq=False)
class NormKernels:
    symbols: pt.Symbols
    subtracts_mean: bool
    epsilon: float
    epilogue: NormEpilogue | None

    def _load_total(self, piece: Piece) -> lang.Tile:
        return piece.load("x") + piece.load("residual") if "residual" in piece.views else piece.load("x")

    def _load_affine(self, piece: Piece) -> tuple[lang.Tile | None, lang.Tile | None]:
        weight, bias = (piece.load_columns(name) if name in piece.views else None for name in ("weight", "bias"))
        return weight, bias

    def _normalize(self, piece: Piece, x: lang.Tile, g: lang.Tile | None = None) -> Asking[_Normalized]:
        if self.subtracts_mean:
            _, centre, offset, squares, *sums = yield moments_of(piece, x, g)
            x = piece.padded_with(0.0, x - centre) - offset
        else:
            squares, *sums = yield sums_of(x * x, *([] if g is None else [g * x]))
        # Past the last row it would be infinite if epsilon is 0, and spoil the sums over rows.
        scale = piece.without_spare_rows(lang.rsqrt(squares * _share(piece) + self.epsilon))
        if sums:
            sums[-1] = sums[-1] * scale
        return _Normalized(x * scale, scale, sums)

    def forward(self, piece: Piece) -> Asking[None]:
        total = self._load_total(piece)
        weight, bias = self._load_affine(piece)
        normalized = yield from self._normalize(piece, total)
        y = _plus(_times(normalized.values, weight), bias)
        if self.epilogue:
            y = self.epilogue.apply(y, self.epilogue.load_arguments(self.symbols, piece))
        if "total" in piece.views:
            piece.store("total", total)
        piece.store("out", y)

    @property
    def _needs_d_x(self) -> bool:
        return "d_x" in self.symbols.views or "d_residual" in self.symbols.views

    @property
    def backward_questions(self) -> int:
        """An epilogue's slope depends on the normalised row, so the sums of gradients cannot join the first."""
        return 2 if self.epilogue and self._needs_d_x else 1

    def backward(self, piece: Piece) -> Asking[dict[str, lang.Tile]]:
        total, d_y = self._load_total(piece), piece.load("d_out")
        d_total = piece.load("d_total") if "d_total" in piece.views else None
        weight, bias = self._load_affine(piece)
        terms: dict[str, lang.Tile] = {}

        # 1. The row's statistics, and g, which is the gradient of the normalised values.
        if self.epilogue:
            values, scale, sums = yield from self._normalize(piece, total)
            arguments = self.epilogue.load_arguments(self.symbols, piece)
            names = [name for name in arguments if f"d_{name}" in self.symbols.views]
            d_y, gradients = self.epilogue.pull_back(_plus(_times(values, weight), bias), arguments, names, d_y)
            # The function's slope may be infinite or NaN in the padding.
            terms = {f"d_{name}": piece.without_spare_rows(gradient) for name, gradient in gradients.items()}
            d_y = piece.without_spare_rows(piece.padded_with(0.0, d_y))
            g = _times(d_y, weight)
            if self._needs_d_x:
                sums = yield sums_of(*([g] if self.subtracts_mean else []), g * values)
        else:
            g = _times(d_y, weight)
            values, scale, sums = yield from self._normalize(piece, total, g if self._needs_d_x else None)

        # 2. The gradients.
        terms |= {"d_weight": d_y * values, "d_bias": d_y}
        if self._needs_d_x:
            d_x = g - values * (sums[-1] * _share(piece))
            if self.subtracts_mean:
                d_x -= sums[0] * _share(piece)
            terms["d_x"] = terms["d_residual"] = _plus(d_x * scale, d_total)
        return {name: tile for name, tile in terms.items() if name in self.symbols.views}


def _share(piece: Piece) -> lang.Tile:
    """What turns a row's sum into its mean."""
    return lang.reciprocal(lang.make_tile((), "float32", piece.extent.length))


def _times(tile: lang.Tile, factor: lang.Tile | None) -> lang.Tile:
    return tile if factor is None else tile * lang.cast_tile(factor, "float32")


def _plus(tile: lang.Tile, term: lang.Tile | None) -> lang.Tile:
    return tile if term is None else tile + lang.cast_tile(term, "float32")
