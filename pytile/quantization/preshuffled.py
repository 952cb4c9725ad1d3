"""A plain weight in the order of preshuffling.py, as `prepare` gives it on CDNA."""

from collections.abc import Callable, Mapping
from typing import NoReturn

import attrs
import numpy as np

from pytile import lang
from pytile.core.dtypes import DType
from pytile.core.errors import SpecError
from pytile.kernel.wrappers import Wrapper, outline_of, tagged_like
from pytile.lang.sources import Computation, Elements, Fetch, Later, derived_view, tags_like
from pytile.lang.view import tensor_of
from pytile.quantization.form import SpeltForm
from pytile.quantization.preshuffling import matrix_array, matrix_shape, matrix_view, require_whole_runs, unshuffled
from pytile.quantization.storage import transposed
from pytile.runtime.arrays import ArrayLayout


@attrs.frozen(eq=False, kw_only=True)
class PreshuffledSource(Computation):
    """A GEMM takes `matrix` in its place, which is a plain view."""

    matrix: lang.TensorView

    @property
    def nature(self) -> str:
        return "is preshuffled"

    @property
    def keeps_zeros(self) -> bool:
        return True

    def fetch(self, fetch: Fetch, elements: Elements) -> Later:
        return fetch.read(self.matrix.in_bounds(*range(len(self.tags))), elements)


@attrs.frozen(kw_only=True, cache_hash=True)
class PreshuffledForm(SpeltForm):
    """Its one part is "bands"."""

    k_axis: int
    itemsize: int

    @property
    def title(self) -> str:
        return "preshuffled weight"

    def describe(self, layouts: Mapping[str, ArrayLayout]) -> ArrayLayout:
        bands = layouts["bands"]
        return tagged_like(tuple(matrix_shape(bands.shape, self.k_axis)), bands.dtype, bands)

    def make_view(self, name: str, views: Mapping[str, lang.TensorView]) -> lang.TensorView:
        matrix = matrix_view(views["bands"], self.k_axis)
        source = PreshuffledSource(tags=tags_like(matrix), matrix=matrix)
        return derived_view(source, matrix.shape, attrs.evolve(tensor_of(matrix), name=name))

    def compute(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        return matrix_array(values["bands"], self.k_axis, self.itemsize)


def _no_array(complaint: str) -> str:
    return f"{complaint} a preshuffled weight, which is no array; call its unshuffle() for a plain copy."


class Preshuffled(Wrapper):
    """A plain weight whose elements lie in an order of pytile's own. It goes where a `pt.Quantized` does."""

    form: PreshuffledForm

    def __init__(self, bands: object, k_axis: int) -> None:
        stored = outline_of("bands", bands)
        require_whole_runs("bands", stored, k_axis)
        self.form = PreshuffledForm(k_axis=k_axis, itemsize=stored.dtype.itemsize)
        self.arrays = {"bands": bands}
        self.shape = tuple(matrix_shape(stored.shape, k_axis))
        self.dtype: DType = stored.dtype

    @property
    def mT(self) -> "Preshuffled":
        """With the last two axes exchanged. Nothing is copied."""
        return Preshuffled(transposed(self.arrays["bands"]), -3 - self.form.k_axis)

    def with_arrays(self, *, bands: object) -> "Preshuffled":
        """The same format on the array of another such weight, or on a copy. Nothing is copied."""
        new = outline_of("bands", bands)
        if (new.dtype, len(new.shape)) != (self.dtype, len(self.shape)):
            raise SpecError(
                f"with_arrays got bands as {new.dtype} of the shape {new.shape}; pass {self.dtype}, with "
                f"{len(self.shape)} axes."
            )
        return Preshuffled(bands, self.form.k_axis)

    def unshuffle(self) -> object:
        """The matrix as a new plain array, of the same library and on the same device."""
        return unshuffled(self.arrays["bands"], self.form.k_axis)

    # ---- Uses that need an array ----

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        """NumPy would otherwise take it for an array of one object."""
        raise SpecError(_no_array("NumPy cannot read"))

    @classmethod
    def __torch_function__(cls, function: Callable[..., object], *args: object, **kwargs: object) -> NoReturn:
        raise SpecError(_no_array(f"PyTorch's {function.__name__} cannot read"))

    def __getitem__(self, index: object) -> NoReturn:
        raise SpecError(_no_array("you cannot index"))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_no_array(f"there is no {name!r} in"))

    def __repr__(self) -> str:
        return f"Preshuffled(shape={self.shape}, dtype={self.dtype})"
