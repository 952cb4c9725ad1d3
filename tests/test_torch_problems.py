"""The benchmarks' problems: each side does the same work, and the check can fail."""

import importlib
import random
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

SMALL = [
    "Matmul(a=(3, 5, 7), b=(7, 6), layout='cr', slack=1)",
    "Matmul(a=(5, 7), b=(7, 6), dtype='float32', precision='tf32')",
    "Contraction(subscripts='akb,ck->cab', sizes={'a': 2, 'b': 3, 'c': 4, 'k': 5}, dtype='float16')",
    "Conv(direction='forward', n=2, c=4, k=6, size=(7, 6), filter=(3, 2), stride=2, padding=1, groups=2)",
    "Conv(direction='backward data', n=2, c=3, k=5, size=(9,), filter=(3,), dilation=2, order='first')",
    "Conv(direction='backward weight', n=2, c=4, k=4, size=(5, 5), filter=(3, 3), groups=4, slack=8)",
    "Permutation(shape=(3, 4, 5), axes=(2, 0, 1), dtype='int8')",
]


@pytest.fixture
def benchmarks(monkeypatch):
    """Imports a module of benchmarks/, with the arrays on the CPU."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    monkeypatch.setattr("problems.DEVICE", "cpu")
    monkeypatch.setattr("problems.Problem._set_peers_precision", lambda problem: None)
    return importlib.import_module


@pytest.mark.parametrize("text", SMALL)
def test_the_check_passes_our_result_and_fails_one_wrong_element(benchmarks, text):
    problem = eval(text, vars(benchmarks("problems")))
    assert repr(problem) == text
    torch.manual_seed(0)
    operands, keywords = problem.arguments()
    result, expected = problem.spec()(*operands, **keywords, mode="sim"), problem.expected(*operands)
    assert problem.agrees(result, *expected)
    result[(-1,) * result.ndim] += 1
    assert not problem.agrees(result, *expected)


def test_a_seed_decides_the_problems(benchmarks):
    draw = benchmarks("random_problems").draw
    assert [draw(random.Random(seed)) for seed in range(20)] == [draw(random.Random(seed)) for seed in range(20)]
    assert len({repr(draw(random.Random(seed))) for seed in range(20)}) == 20
