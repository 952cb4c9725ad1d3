"""The check of the attention suites passes PyTorch's attention in bf16, and fails a mask that is wrong by one key."""

import importlib
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

LENGTH = 600  # more than the reference takes at a time


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    monkeypatch.setattr("attention_suite.WINDOW", 400)
    return importlib.import_module("attention_suite")


def arrays():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(2, heads, LENGTH, 64, generator=generator).bfloat16() for heads in (4, 2, 2, 4)]


def by_pytorch(q, k, v, do, mask):
    leaves, positions = [array.detach().requires_grad_() for array in (q, k, v)], torch.arange(LENGTH)
    seen = mask(0, 0, positions[:, None], positions)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # the other one adds up dv in bf16
        o = torch.nn.functional.scaled_dot_product_attention(*leaves, seen, enable_gqa=True)
    return o, torch.autograd.grad(o, leaves, do)


@pytest.mark.parametrize("name", ["causal", "window", "documents"])
def test_it_passes_bf16_and_fails_one_missing_key(suite, name):
    documents = {"documents": (torch.arange(LENGTH) // 75).repeat(2, 1)} if name == "documents" else {}
    mask = suite.with_arrays(suite.MASKS[name], documents)
    expected = suite.Reference(*arrays(), mask)
    o, gradients = by_pytorch(*arrays(), mask)
    assert expected.has_output(o) and expected.has_gradients(gradients)

    def wrong(batch, head, query, key):
        """The last queries do not see their own keys."""
        return mask(batch, head, query, key) & ((key != query) | (query < LENGTH - 10))

    o, wrong_gradients = by_pytorch(*arrays(), wrong)
    assert not expected.has_output(o, suite.PEER_TOLERANCE)
    for at, gradient in enumerate(wrong_gradients):
        assert not expected.has_gradients([*gradients[:at], gradient, *gradients[at + 1 :]], suite.PEER_TOLERANCE)

    gradients[0][:, :, 0] = 0.05  # the first query has one key, and so no gradient
    assert not expected.has_gradients(gradients)


def test_it_follows_a_score_exactly(suite):
    q, k, v, do = (4 * array.double() for array in arrays())  # large enough to meet the cap
    leaves = [array.requires_grad_() for array in (q.clone(), k.clone(), v.clone())]
    keys, values = (array.repeat_interleave(2, 1) for array in leaves[1:])
    scores = 50 * torch.tanh(leaves[0] @ keys.mT / 8 / 50)
    o = scores.softmax(-1) @ values
    expected = suite.Reference(q, k, v, do, score=suite.capped_by_torch)
    assert expected.has_output(o, 1e-9) and expected.has_gradients(torch.autograd.grad(o, leaves, do), 1e-9)
    assert expected.has_lse(scores.logsumexp(-1)) and not expected.has_lse(scores.amax(-1))


def test_the_table_makes_the_keys_of_their_pages(suite):
    k, table = torch.randn(2, 3, 64, 8), torch.randperm(8).view(2, 4)
    assert torch.equal(suite.in_pages(k, table)[table].transpose(1, 2).flatten(2, 3), k)
