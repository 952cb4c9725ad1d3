"""Takes one test of a conversion to NumPy, to PyTorch, to the kernels in the simulator, and to the GPU."""

import contextlib

import numpy as np
import pytest

import pytile as pt
from pytile.core.dtypes import as_dtype
from pytile.lang.trace import reference_mode
from pytile.quantization import conversion
from pytile.quantization.quantized import with_storage


class Way:
    """It is "numpy", "torch" (on the CPU), "gpu" (PyTorch's), or a target whose kernels are simulated."""

    def __init__(self, name):
        self.name = name
        self.torch = pytest.importorskip("torch") if name in ("torch", "gpu") else None

    def put(self, value):
        """An array with the same strides, or a `Quantized` of such arrays. Anything else stays."""
        if isinstance(value, pt.Quantized):
            return with_storage(value, value.form, {name: self.put(array) for name, array in value.arrays.items()})
        if not isinstance(value, np.ndarray) or not self.torch:
            return value
        bits = self.torch.from_numpy(value.view(f"i{value.itemsize}"))
        placed = self.torch.empty_strided(bits.shape, bits.stride(), dtype=bits.dtype, device=self._device)
        return placed.copy_(bits).view(getattr(self.torch, value.dtype.name))

    def get(self, value):
        """The opposite. It requires that the arrays are of this way's library, and in its place."""
        if isinstance(value, pt.Quantized):
            return with_storage(value, value.form, {name: self.get(array) for name, array in value.arrays.items()})
        if not self.torch:
            assert type(value) is np.ndarray
            return value
        assert value.device.type == self._device
        return value.view(getattr(self.torch, f"int{8 * value.itemsize}")).cpu().numpy().view(as_dtype(value.dtype))

    @property
    def _device(self):
        return "cuda" if self.name == "gpu" else "cpu"

    @contextlib.contextmanager
    def active(self):
        with pytest.MonkeyPatch.context() as patch:
            if self.name != "numpy" and not self.torch:
                patch.setattr(conversion, "runs_as_kernel", lambda first: True)
                patch.setattr(conversion, "_first_equal", lambda spec: _simulated(spec.replace(target=self.name)))
            yield

    def __call__(self, function, /, *args, **kwargs):
        with self.active():
            return function(*map(self.put, args), **{name: self.put(value) for name, value in kwargs.items()})


_simulated = conversion._first_equal


def ways(*names):
    gpu = pytest.param("gpu", marks=pytest.mark.gpu)
    return pytest.mark.parametrize("way", [*names, gpu], indirect=True)


def meaning(matrix):
    """Of NumPy arrays, by the definition that references use, which shares no code with the conversions."""
    with np.errstate(all="ignore"), reference_mode():
        return matrix.form.compute(matrix.arrays)


def assert_same_bits(found, expected):
    assert (found.form, found.shape, found.block) == (expected.form, expected.shape, expected.block)
    for name, array in expected.arrays.items():
        assert found.arrays[name].dtype == array.dtype
        np.testing.assert_array_equal(*(each.view(f"u{each.itemsize}") for each in (found.arrays[name], array)), name)


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def random_scales(*shape, dtype="float16"):
    return np.random.default_rng(shape).uniform(0.5, 2, shape).astype(dtype)
