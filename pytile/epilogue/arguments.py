"""The arrays and numbers that a chain works with."""

from collections.abc import Mapping

import attrs

from pytile import lang
from pytile.epilogue.columns import Narrowing
from pytile.epilogue.reductions import Reduction
from pytile.epilogue.shaped import ShapedArray
from pytile.ir.values import Scalar
from pytile.lang.view import tensor_of


@attrs.frozen
class ChainArguments:
    """Views are [batch, row, column], like the result."""

    out: lang.TensorView
    arrays: Mapping[str, lang.TensorView]
    numbers: Mapping[str, Scalar]
    # Filled while tracing: inputs that are read after an output was stored, and so may not be that output.
    read_late: set[tuple[str, str]]
    reductions: Mapping[str, Reduction] = attrs.Factory(dict)
    narrowing: Narrowing = attrs.Factory(Narrowing)
    # The arrays of the ops before a narrowing one. In halves, an output is seen `with_parts_as_batches`.
    wide: Mapping[str, lang.TensorView] = attrs.Factory(dict)
    shaped: Mapping[str, ShapedArray] = attrs.Factory(dict)
    slice_multiple: tuple[int, int] = (1, 1)

    @property
    def inputs(self) -> dict[str, lang.TensorView]:
        """The arrays that are only read."""
        return {name: view for name, view in self.arrays.items() if tensor_of(view).role == "input"}
