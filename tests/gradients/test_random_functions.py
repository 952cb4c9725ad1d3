"""Random functions, in every place that takes one, against PyTorch's autograd in float64."""

import random

import pytest

from pytile import epilogue as ep
from pytile import lang, ops

torch = pytest.importorskip("torch")
from pytile.torch import function  # noqa: E402
from tests.gradients.checking import check, leaves  # noqa: E402

F = torch.nn.functional
# Each is written in `lang`, and then in PyTorch. They keep values of about 1 to about 1.
STEPS = [
    (lambda x, y: x + y, lambda x, y: x + y),
    (lambda x, y: x - 0.5 * y, lambda x, y: x - 0.5 * y),
    (lambda x, y: x * lang.tanh(y), lambda x, y: x * y.tanh()),
    (lambda x, y: x / (1 + y * y), lambda x, y: x / (1 + y * y)),
    (lambda x, y: lang.gelu(x) + y, lambda x, y: F.gelu(x) + y),
    (lambda x, y: lang.silu(x) * lang.sigmoid(y), lambda x, y: F.silu(x) * y.sigmoid()),
    (lambda x, y: lang.sin(x) * lang.exp(-y * y), lambda x, y: x.sin() * (-y * y).exp()),
    (lambda x, y: lang.log1p(x * x) - lang.rsqrt(2 + y * y), lambda x, y: (x * x).log1p() - (2 + y * y).rsqrt()),
    (lambda x, y: lang.relu(x) + abs(y), lambda x, y: x.relu() + y.abs()),
    (lambda x, y: lang.maximum(x, y), lambda x, y: torch.maximum(x, y)),
    (lambda x, y: lang.clip(x, -0.7, 0.9) * y, lambda x, y: x.clamp(-0.7, 0.9) * y),
    (lambda x, y: lang.where(y > 0.1, x, 0.3 * y), lambda x, y: torch.where(y > 0.1, x, 0.3 * y)),
]


def random_function(rng):
    """Of three values, in `lang` and in PyTorch."""
    steps = [
        (rng.randrange(len(STEPS)), rng.choice([0, -1]) if count == 3 else -1, rng.randrange(count))
        for count in range(3, 3 + rng.randint(2, 5))
    ]
    steps[0] = (steps[0][0], 0, 1)

    def written_in(language):
        program = [(STEPS[step][language], first, second) for step, first, second in steps]

        def evaluate(c, p, q):
            values = [c, p, q]
            for step, first, second in program:
                values.append(step(values[first], values[second]))
            return values[-1] + 0.1 * p * q

        return evaluate

    return written_in(0), written_in(1)


def broadcast(rng, shape):
    lengths = [length if rng.random() < 0.6 else 1 for length in shape]
    return tuple(lengths[rng.choice([0, 0, len(shape)]) :])


def in_epilogue(ours, theirs, rng):
    shapes = {"a": (2, 7, 8), "b": (8, 12), "p": broadcast(rng, (2, 7, 12)), "q": broadcast(rng, (7, 12))}
    return ops.Gemm(epilogue=ours), lambda a, b, p, q: theirs(a @ b, p, q), shapes


def in_gate(ours, theirs, rng):
    shapes = {"a": (7, 8), "b": (8, 12), "q": broadcast(rng, (7, 6))}
    return ops.Gemm(epilogue=ep.GatedOp(ours)), lambda a, b, q: theirs(*(a @ b).chunk(2, -1), q), shapes


def in_operand(ours, theirs, rng):
    shapes = {"a": (7, 8), "b": (8, 12), "p": broadcast(rng, (7, 8)), "q": broadcast(rng, (7, 8))}
    return ops.Gemm(a_elementwise=ours), lambda a, b, p, q: theirs(a, p, q) @ b, shapes


def in_convolution(ours, theirs, rng):
    shapes = {"x": (2, 3, 6), "w": (4, 3, 3), "p": broadcast(rng, (2, 4, 4)), "q": broadcast(rng, (4, 4))}
    return ops.ConvForward(epilogue=ours), lambda x, w, p, q: theirs(F.conv1d(x, w), p, q), shapes


def alone(ours, theirs, rng):
    shapes = {"c": (2, 3, 4, 9), "p": broadcast(rng, (2, 3, 4, 9)), "q": broadcast(rng, (3, 4, 9))}
    return ops.Elementwise(ours), theirs, shapes


def in_score(ours, theirs, rng):
    attend = function(ops.FmhaForward(score=lambda s, b, head, query, key, p, r: ours(s, p[head, key], r[query, key])))
    shapes = {"q": (1, 2, 5, 16), "k": (1, 2, 7, 16), "v": (1, 2, 7, 16), "p": (2, 7), "r": (5, 7)}
    return attend, lambda q, k, v, p, r: theirs(q @ k.mT / 4, p[:, None], r).softmax(-1) @ v, shapes


def in_norm(ours, theirs, rng):
    shapes = {"x": (2, 5, 24), "weight": (24,), "p": broadcast(rng, (2, 5, 24)), "q": broadcast(rng, (5, 24))}
    return ops.LayerNorm(epilogue=ours), lambda x, weight, p, q: theirs(F.layer_norm(x, (24,), weight), p, q), shapes


PLACES = {in_epilogue: 8, in_gate: 4, in_operand: 3, in_convolution: 2, alone: 8, in_score: 1, in_norm: 3}


@pytest.mark.parametrize(("place", "seed"), [(place, seed) for place, count in PLACES.items() for seed in range(count)])
def test_gradients_are_those_of_autograd(device, place, seed):
    rng = random.Random(f"{place.__name__} {seed}")
    call, reference, shapes = place(*random_function(rng), rng)
    is_bfloat16 = place in (in_epilogue, in_gate) and seed % 2 == 1
    tensors = leaves(torch.bfloat16 if is_bfloat16 else torch.float32, device, seed, **shapes)
    for name in rng.sample(list(tensors), rng.choice([0, 0, 1, 2])):
        tensors[name].requires_grad_(False)
    if not any(each.requires_grad for each in tensors.values()):
        tensors[next(iter(tensors))].requires_grad_()
    check(call, reference, tensors, 4e-2 if is_bfloat16 else 1e-4)
