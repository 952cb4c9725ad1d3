"""lang.vjp, in kernels and on a reference's arrays, against PyTorch's autograd in float64."""

import copy
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pytile as pt
from pytile import lang
from pytile.lang.trace import kernel, reference_mode
from pytile.lang.typed_arrays import typed
from tests.support import F16, F32, Where, normal, on

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def _tensor(value):
    return torch.as_tensor(value, dtype=torch.float64)


# The language's functions in PyTorch. Each case takes either this or `lang` as `m`.
TORCH = types.SimpleNamespace(
    **{name: getattr(torch, name) for name in ("abs", "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt")},
    **{name: getattr(torch, name) for name in ("reciprocal", "sin", "cos", "tanh", "erf", "sigmoid", "relu", "where")},
    **{name: getattr(functional, name) for name in ("silu", "gelu", "elu", "leaky_relu")},
    **{"floor": torch.floor, "ceil": torch.ceil, "rint": torch.round, "pow": torch.pow},
    fast_gelu=lambda x: functional.gelu(x, approximate="tanh"),
    maximum=lambda a, b: torch.maximum(a, _tensor(b)),
    minimum=lambda a, b: torch.minimum(a, _tensor(b)),
    clip=lambda x, low, high: torch.clamp(x, _tensor(low), _tensor(high)),
    clipped_relu=lambda x: torch.clamp(x, _tensor(0), _tensor(1)),
    swish=lambda x, beta: x * torch.sigmoid(beta * x),
    soft_relu=lambda x, alpha=1.0: -functional.logsigmoid(-alpha * x) / alpha,
    logistic=lambda x, alpha=1.0: alpha * torch.sigmoid(x - torch.log(_tensor(alpha))),
    power=lambda x, alpha, beta, gamma: (alpha + beta * x) ** gamma,
)
POINTS = [-1e4, -100, -7, -2.5, -1, -0.3, -1e-4, 0, 1e-4, 0.3, 1, 2, 2.5, 7, 100, 1e4]
X, Y = np.meshgrid(np.float32(POINTS), np.float32([-7, -1, 0, 0.5, 1, 2, 7, 9]), indexing="ij")
COTANGENT = normal(*X.shape, dtype=F32)


def _whole(view):
    return lang.make_tile_window(view, X.shape)


@pt.kernel(grid=1, warps=1)
def _pull_back(x, y, cotangent, dx: pt.Out, dy: pt.Out, function: pt.Const):
    _, pullback = lang.vjp(function, lang.load_tile(_whole(x)), lang.load_tile(_whole(y)))
    for view, gradient in zip((dx, dy), pullback(lang.load_tile(_whole(cotangent)))):
        assert (gradient.dtype, gradient.shape) == (x.dtype, X.shape)
        lang.store_tile(_whole(view), gradient)


@pt.kernel(grid=1, warps=1)
def _run(x, y, out: pt.Out, function: pt.Const):
    lang.store_tile(_whole(out), function(lang.load_tile(_whole(x)), lang.load_tile(_whole(y))))


def in_kernel(where, function, x=X, y=Y):
    return where(_pull_back, x, y, COTANGENT, np.empty_like(x), np.empty_like(x), function)


def in_reference(function, x=X, y=Y):
    with reference_mode():
        return lang.vjp(function, typed(x, F32), typed(y, F32))[1](typed(COTANGENT, F32))


def by_autograd(function, x=X, y=Y):
    inputs = [_tensor(array).requires_grad_() for array in (x, y)]
    value = function(*(tensor.clone() for tensor in inputs))
    return [g.numpy() for g in torch.autograd.grad(value, inputs, _tensor(COTANGENT), materialize_grads=True)]


def assert_gradients(found, expected, tolerance, largest=np.inf):
    for gradient, wanted in zip(found, expected, strict=True):
        counts = np.abs(wanted) < largest
        np.testing.assert_allclose(np.asarray(gradient)[counts], wanted[counts], tolerance, tolerance, equal_nan=False)


def check(where, case, x=X, y=Y, tolerance=2e-5):
    expected = by_autograd(lambda a, b: case(TORCH, a, b), x, y)
    assert_gradients(in_kernel(where, lambda a, b: case(lang, a, b), x, y), expected, tolerance, largest=1e30)
    assert_gradients(in_reference(lambda a, b: case(lang, a, b), x, y), expected, 1e-11)


def gpt_oss(m, gate, up):
    a = m.minimum(gate, 7)
    return a * m.sigmoid(1.702 * a) * (m.clip(up, -7, 7) + 1)


def in_place(m, x, y):
    alias = x
    x += y
    product = m.tanh(alias) * y
    return product + x


UNARY = "abs exp exp2 expm1 log log2 log1p sqrt rsqrt reciprocal sin cos tanh erf sigmoid relu silu gelu fast_gelu"
UNARY += " elu leaky_relu clipped_relu soft_relu logistic floor ceil rint"
CASES = {name: lambda m, x, y, name=name: getattr(m, name)(x) for name in UNARY.split()} | {
    "arithmetic": lambda m, x, y: (x - y) * -x / (y + 0.25) + 3 / (y - 3) - (+y),
    "remainder": lambda m, x, y: x % (y + 0.25),
    "maximum": lambda m, x, y: m.maximum(x, y),
    "minimum": lambda m, x, y: m.minimum(x, y),
    "bounds": lambda m, x, y: m.clip(x, y + 0.125, 2 * y + 0.0625),
    "pow": lambda m, x, y: m.pow(x, y),
    "**": lambda m, x, y: x**y,
    "constant powers": lambda m, x, y: m.pow(x, 3) + m.pow(x, 0) + m.pow(x, 1) + y**2 + 2**y,
    "fractional power": lambda m, x, y: m.pow(x, 1.5) + m.power(y, 8.0, 0.5, -2.5),
    "parameters": lambda m, x, y: m.swish(x, y) + m.soft_relu(x, alpha=y + 0.25),
    "logistic's alpha": lambda m, x, y: m.logistic(x, y + 8),
    "root of relu": lambda m, x, y: m.sqrt(m.relu(x)),
    "squared relu": lambda m, x, y: m.relu(x) ** 2 * y,
    "GeGLU": lambda m, x, y: m.gelu(x) * y,
    "gpt-oss": gpt_oss,
    "masks as factors": lambda m, x, y: x * (y > 0) + x * (y > 1),
    "returned as is": lambda m, x, y: y,
    "in place": in_place,
}


@on("gfx942")
@pytest.mark.parametrize("name", CASES)
def test_a_gradient_is_pytorchs_wherever_that_is_finite(where, name):
    check(where, CASES[name])


@on("gfx942")
def test_a_branch_that_is_not_chosen_has_no_effect(where):
    def function(x, y):
        root = lang.sqrt(x)
        return lang.where(x > 0, lang.log(x), 0) + lang.where(x > 1, root, y) + lang.where(x <= 2, 1, root * root)

    safe = np.where(X > 0, X, np.inf).astype(float)
    expected = [COTANGENT * (1 / safe + (X > 1) * 0.5 / np.sqrt(safe) + (X > 2)), COTANGENT * (X <= 1)]
    assert_gradients(in_kernel(where, function), expected, 1e-5)
    assert_gradients(in_reference(function), expected, 1e-12)


@on("gfx942")
def test_overwritten_registers_keep_their_values_for_the_rules(where):
    def function(x, y):
        scale = lang.floor(y)
        scale *= x
        x *= scale
        y.assign(lang.exp(y))
        y *= y
        x *= y
        scale.assign(0)
        return x

    expected = by_autograd(lambda x, y: x * x * torch.floor(y) * torch.exp(2 * y))
    assert_gradients(in_kernel(where, function), expected, 1e-5)
    assert_gradients(in_reference(function), expected, 1e-12)


@on("gfx942")
def test_the_caller_may_change_every_tile_before_the_pullback(where):
    def function(x, y):
        def product(a, b):
            a *= y
            return a * b + x

        value, pullback = lang.vjp(product, x, x)
        kept = +x
        for tile in (x, y, value):
            tile.assign(np.nan)
        pullback(1.0)[0].assign(0)
        first, second = pullback(2.0)
        return first + 2 * second + kept

    np.testing.assert_allclose(where(_run, X, Y, np.empty_like(X), function), 6 * X * Y + X, 1e-6)


@on("gfx942")
def test_casts_pass_gradients_between_floats_only(where):
    def function(x, y):
        half = lang.cast_tile(y, F16)
        half *= 3  # which widens it
        is_negative = lang.bitcast(lang.cast_tile(x, F32), "int32") < 0
        return half + lang.cast_tile(y, "int32") + x // 2 + lang.where(is_negative, x, 0) + lang.argmax(x, 1, True)

    expected = [COTANGENT * (X < 0), COTANGENT * 3.0]
    assert_gradients(in_kernel(where, function), expected, 1e-6)
    assert_gradients(in_reference(function), expected, 1e-6)


@on("gfx942")
def test_coordinates_and_constant_conditions_are_constants(where):
    def function(x, y):
        _, columns = lang.tile_coordinates(x)
        return lang.where(True, lang.relu(copy.deepcopy(x)) * columns, y) + lang.where(False, x, y)

    expected = [COTANGENT * (X > 0) * np.arange(8), COTANGENT]
    assert_gradients(in_kernel(where, function), expected, 1e-6)
    assert_gradients(in_reference(function), expected, 1e-6)


@on("gfx942")
def test_fp64_arguments_have_fp64_gradients(where):
    x, y = X.astype(float), Y.astype(float)
    found = in_kernel(where, lambda a, b: gpt_oss(lang, a, b) + lang.gelu(a), x, y)
    assert_gradients(found, by_autograd(lambda a, b: gpt_oss(TORCH, a, b) + TORCH.gelu(a)), 1e-11)


@on("gfx942", "sm_90")
def test_broadcast_arguments_of_an_epilogue_are_not_summed(where):
    def backward(acc, row, column, scale):
        _, pullback = lang.vjp(lambda a, r, c, s: (a + r * s) * c, acc, row, column, scale)
        return sum(weight * gradient for weight, gradient in zip((1, 2, 3, 4), pullback(acc)))

    a, b = normal(20, 16), normal(16, 24)
    row, column = normal(24, dtype=F32), normal(20, 1, dtype=F32)
    acc = a.astype(float) @ b.astype(float)
    expected = acc * (2 * column + 3 * (acc + row * 0.5) + 4 * row.astype(float) * column)
    spec, keywords = pt.ops.Gemm(epilogue=backward), {"row": row, "column": column, "scale": 0.5}
    np.testing.assert_allclose(where(spec, a, b, out=np.empty((20, 24), F32), **keywords), expected, 1e-4, 1e-4)
    np.testing.assert_allclose(spec.reference(a, b, **keywords), expected, 1e-12, 1e-12)


@on("gfx942")
def test_rows_columns_and_numbers_broadcast_inside_a_loop(where):
    def function(x, y):
        row, column = lang.reduce(y, "max", 0, keepdims=True), lang.reduce(x, "max", 1, keepdims=True)
        total = lang.make_tile(x.distribution, fill=0)
        for step in lang.range(3):
            _, pullback = lang.vjp(lambda r, c, s, step=step: (x + r * s) * c * step, row, column, 2)
            total += sum(pullback(1))
        return total

    np.testing.assert_allclose(where(_run, X, Y, np.empty_like(X), function), 3 * (3 * X + 2 * Y + X * Y), 1e-5, 1e-3)


def through_lds(x, y):
    window = _whole(lang.allocate_lds(X.shape, F32))
    lang.store_tile(window, x)
    lang.block_sync_lds()
    return lang.load_tile(window, like=y) * y


def in_loop(x, y):
    for _ in lang.range(3):
        x *= y
    return x


def in_branch(x, y):
    with lang.when(lang.thread_id() == 0):
        x.assign(0)
    return x


@on("gfx942")
def test_loops_and_memory_may_make_constants(where):
    def function(x, y):
        constant = lang.floor(y)
        product = x * constant
        return product + x * through_lds(in_loop(constant, 2), lang.tile_coordinates(x)[1] + 0 * constant)

    expected = COTANGENT * np.floor(Y) * (1 + 8 * np.arange(8))
    assert_gradients(in_kernel(where, function), [expected, 0 * X], 1e-5)


@pytest.mark.parametrize(
    ("function", "what", "line", "has_reference"),
    [
        (lambda x, y: lang.bitcast(lang.bitcast(x, "int32") + 1, F32) * y, "lang.bitcast", 0, True),
        (lambda x, y: lang.inline_asm({"amd": "v_mov_b32 %0, %1"}, abs, x, dtype=F32), "lang.inline_asm", 0, True),
        (lambda x, y: x - lang.reduce(x, "max", 1, keepdims=True), "lang.reduce", 0, True),
        (lambda x, y: lang.scan(x, lambda a, b: a + b), "lang.scan", 0, True),
        (lambda x, y: lang.join(lang.split(x, 2, 1)[::-1], 1), "lang.split", 0, True),
        (lambda x, y: (x.T * 2).T, "a transpose", 0, True),
        (through_lds, "a round trip through memory", 2, False),
        (in_loop, "a run-time loop", 1, False),
        (in_branch, "a run-time branch", 1, False),
    ],
)
def test_what_has_no_derivative_is_refused_at_its_line(function, what, line, has_reference):
    message = rf"test_derivative.py:{function.__code__.co_firstlineno + line}: lang.vjp cannot differentiate {what}"
    with pytest.raises(pt.SpecError, match=message):
        in_kernel(Where("gfx942"), function)
    if has_reference:
        with pytest.raises(pt.SpecError, match=message):
            in_reference(function)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: lang.vjp(lambda a: (a, a), x), "must return one tile"),
        (lambda x, y: lang.vjp(lambda a: a, x > 0), "only floats have gradients"),
        (lambda x, y: lang.vjp(lambda a: lang.vjp(lang.exp, a)[0], x), "second derivatives"),
        (lambda x, y: lang.vjp(lang.exp, 1.0)[1](x), "does not broadcast"),
    ],
)
def test_misuse_is_refused(function, message):
    with pytest.raises(pt.SpecError, match=message):
        Where("gfx942")(_run, X, Y, np.empty_like(X), function)
    with pytest.raises(pt.SpecError, match=message), reference_mode():
        function(typed(X, F32), typed(Y, F32))


def test_numpy_cannot_hide_a_dependence():
    with pytest.raises(pt.SpecError, match="cannot follow"):
        in_reference(lambda x, y: np.asarray(x) * y)


@pytest.mark.parametrize("activation", [lang.silu, lang.gelu, lang.fast_gelu, lang.tanh, lang.soft_relu])
def test_the_backward_code_is_short(activation):
    def steps():
        functions = [step.function for op in kernel().scopes[-1].body for step in getattr(op, "steps", ())]
        return len(functions) - functions.count("copy")

    def function(x, y):
        start = steps()
        activation(x) * y
        forward = steps() - start
        gradients = lang.vjp(lambda a, b: activation(a) * b, x, y)[1](y)
        assert steps() - start - 2 * forward <= 12
        return gradients[0]

    Where("gfx942")(_run, X, Y, np.empty_like(X), function)


_UNARY = st.sampled_from(["tanh", "sigmoid", "silu", "gelu", "fast_gelu", "erf", "sin", "relu", "abs", "soft_relu"])
_BINARY = {
    "add": lambda m, a, b: a + b,
    "subtract": lambda m, a, b: a - 0.5 * b,
    "multiply": lambda m, a, b: a * b,
    "divide": lambda m, a, b: a / (1 + b * b),
    "maximum": lambda m, a, b: m.maximum(a, b - 0.3),
    "where": lambda m, a, b: m.where(a > 0.3, b, -a),
}
_STEPS = st.tuples(_UNARY | st.sampled_from(list(_BINARY)), st.integers(0, 9), st.integers(0, 9))


@settings(max_examples=15)
@given(st.lists(_STEPS, min_size=2, max_size=7))
def test_random_compositions(steps):
    def case(m, *arguments):
        values = list(arguments)
        for name, *places in steps:
            a, b = (values[-1 - at % len(values)] for at in places)
            values.append(_BINARY[name](m, a, b) if name in _BINARY else getattr(m, name)(a))
        return values[-1] + values[-2]

    check(Where("gfx942"), case, *(normal(*X.shape, dtype=F32, seed=seed) for seed in (1, 2)), tolerance=1e-4)
