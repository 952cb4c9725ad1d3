"""Binding pins no size but those that a kernel is specialised on, for later calls and for torch.compile."""

import re
import types

import numpy as np
import pytest

from pytile import epilogue as ep
from pytile.kernel.call import bind
from pytile.kernel.kind import Kind
from pytile.kernel.passed import Passed
from pytile.kernel.recorded import record
from pytile.kernel.sizes import Size
from pytile.ops import (
    BatchedContraction,
    ConvBackwardData,
    ConvBackwardWeight,
    ConvForward,
    Gemm,
    GroupedGemm,
    Permute,
)


def zeros(*shape, dtype="float16"):
    return np.zeros(shape, dtype)


def add_bias(c, bias):
    return c + bias


ROW_SUMS = ep.ReduceOp("sum", to="sums", axis=-1) >> ep.StoreOp() >> ep.MoveWindowsOp()
# Each with the lengths that its kernel is specialised on.
CALLS = {
    "gemm": (Gemm(epilogue=add_bias), {"a": zeros(70, 64), "b": zeros(96, 64).T, "bias": zeros(96)}, []),
    "batches": (Gemm(), {"a": zeros(3, 1, 70, 64), "b": zeros(5, 64, 96), "out": zeros(3, 5, 70, 96)}, []),
    "vector": (Gemm(), {"a": zeros(64), "b": zeros(64, 96)}, []),
    "reduction": (Gemm(epilogue=ROW_SUMS), {"a": zeros(70, 64), "b": zeros(64, 96), "sums": zeros(70)}, []),
    "merged": (
        BatchedContraction("...k,nk", epilogue=add_bias),
        {"a": zeros(2, 32, 64), "b": zeros(48, 64), "bias": zeros(48)},
        [],
    ),
    "heads": (BatchedContraction("bshd,bthd->bhst"), {"a": zeros(2, 40, 4, 64), "b": zeros(2, 48, 4, 64)}, []),
    "inner axes": (BatchedContraction("akb,ckd->acbd"), {"a": zeros(5, 40, 16), "b": zeros(3, 40, 24)}, [16]),
    "lists": (GroupedGemm(), {"a": [zeros(8, 32), zeros(5, 64)], "b": [zeros(32, 16), zeros(64, 24)]}, []),
    "offsets": (GroupedGemm(), {"a": zeros(80, 32), "b": zeros(3, 32, 16), "offsets": zeros(3, dtype="int32")}, []),
    "permute": (Permute((0, 2, 3, 1)), {"x": zeros(2, 64, 8, 6)}, []),
    "words": (Permute((1, 0)), {"x": zeros(20, 64, dtype="complex128")}, []),
    "forward": (
        ConvForward(padding="same", epilogue=add_bias),
        {"x": zeros(5, 8, 9), "w": zeros(16, 8, 3), "bias": zeros(16)},
        [8, 9, 16, 8, 3, 16],
    ),
    "channels last": (
        ConvForward(stride=2, axes="NHWC"),
        {"x": zeros(5, 9, 11, 8), "w": zeros(16, 3, 3, 8)},
        [9, 11, 8, 16, 3, 3, 8],
    ),
    "data": (
        ConvBackwardData(stride=2),
        {"dy": zeros(5, 16, 4), "w": zeros(16, 8, 3), "input_shape": (5, 8, 9)},
        [16, 4, 16, 8, 3, 8, 9],
    ),
    "weight": (
        ConvBackwardWeight(stride=2),
        {"x": zeros(5, 8, 9), "dy": zeros(5, 16, 4), "weight_shape": (16, 8, 3)},
        [8, 9, 16, 4, 16, 8, 3],
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_recording_pins_only_what_the_kernel_is_specialised_on(name):
    spec, arguments, specialised = CALLS[name]
    passed = Passed(spec, (), arguments)
    call = types.SimpleNamespace(passed=passed, binding=bind(spec, passed), kernel=types.SimpleNamespace(spec=spec))
    recorded, binding = record(spec, call, None, lambda each: Kind.of(each) == Kind.of(call.binding))
    assert any(isinstance(size, Size) for size in binding.sizes.values())
    equalities = [re.fullmatch(r"(.*) == (\d+)", condition) for condition in recorded.recording.conditions]
    pinned = [int(found[2]) for found in equalities if found and not re.search("%|stride", found[1])]
    assert sorted(length for length in pinned if length != 1) == sorted(specialised)


@pytest.mark.parametrize("name", CALLS)
def test_outputs_keeps_every_symbolic_size(name):
    torch = pytest.importorskip("torch")
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    environment = ShapeEnv(duck_shape=False)
    mode = FakeTensorMode(shape_env=environment)
    sizes = []

    def fake(value):
        if isinstance(value, list):
            return [fake(item) for item in value]
        if isinstance(value, tuple):
            return tuple(fake(zeros(*value)).shape)
        tensor = mode.from_tensor(torch.from_numpy(value), static_shapes=False)
        sizes.extend(size for size in tensor.shape if isinstance(size, torch.SymInt))
        return tensor

    def shapes(outputs):
        return [each.shape for each in (outputs if isinstance(outputs, list) else [outputs])]

    spec, arguments, _ = CALLS[name]
    found = shapes(spec.outputs(**{name: fake(value) for name, value in arguments.items()}))
    assert all(size.node.expr.free_symbols for size in sizes), environment.format_guards()
    assert all(size.node.expr.free_symbols for shape in found for size in shape)
    assert [tuple(map(int, shape)) for shape in found] == shapes(spec.outputs(**arguments))
