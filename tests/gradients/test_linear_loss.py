import gc

import pytest

import pytile as pt

torch = pytest.importorskip("torch")
from pytile.torch import linear_cross_entropy  # noqa: E402
from tests.gradients.checking import check, leaves  # noqa: E402

F = torch.nn.functional


def problem(device, rows, dtype=torch.float32, **further):
    tensors = leaves(dtype, device, x=(*rows, 8), weight=(37, 8), **further)
    targets = torch.randint(37, rows, generator=torch.Generator().manual_seed(0))
    return {**tensors, "targets": targets.masked_fill(targets % 5 == 0, -100).to(device)}


def reference(x, weight, targets, linear_bias=None, **options):
    losses = F.cross_entropy(F.linear(x, weight, linear_bias).flatten(0, -2), targets.flatten(), **options)
    return losses.view(targets.shape) if losses.dim() else losses


@pytest.mark.parametrize(
    ("reduction", "dtype", "smoothing"),
    [("mean", torch.bfloat16, 0.0), ("sum", torch.float16, 0.1), ("none", torch.float32, 0.0)],
)
def test_chunks_of_rows_give_the_loss_of_all(device, reduction, dtype, smoothing):
    options = {"reduction": reduction, "label_smoothing": smoothing}
    tensors = problem(device, (3, 91), dtype, linear_bias=(37,))
    check(
        lambda **named: linear_cross_entropy(**named, **options), lambda **named: reference(**named, **options), tensors
    )


@pytest.mark.parametrize("rows", [0, 3])
def test_with_no_target_that_counts_the_mean_is_nan_and_the_gradients_are_zero(device, rows):
    x, weight, targets = problem(device, (rows,)).values()
    loss = linear_cross_entropy(x, weight, torch.full_like(targets, -100))
    loss.backward()
    assert loss.isnan() and not x.grad.any() and not weight.grad.any()


def test_one_compiled_graph_serves_many_lengths(device):
    torch._dynamo.reset()
    compiled = torch.compile(linear_cross_entropy, backend="aot_eager", fullgraph=True, dynamic=True)
    check(compiled, reference, problem(device, (9,)))
    with torch.compiler.set_stance("fail_on_recompile"):
        check(compiled, reference, problem(device, (14,)))


@pytest.mark.gpu
def test_it_never_holds_all_the_logits():
    x, weight = leaves(torch.bfloat16, "cuda", x=(8192, 64), weight=(32000, 64)).values()
    targets = torch.randint(32000, (8192,), device="cuda")
    linear_cross_entropy(x, weight, targets).backward()
    gc.collect()  # a first call's trace holds its callers' frames in cycles
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    linear_cross_entropy(x, weight, targets).backward()
    assert torch.cuda.max_memory_allocated() - before < 8192 * 32000 * 2 / 3


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"weight": torch.ones(8, 37)}, r"must be \[..., K\] and \[classes, K\]"),
        ({"targets": torch.ones(4)}, "a tensor of integers"),
        ({"targets": torch.full((4,), 37)}, "37"),
        ({"reduction": "avg"}, "reduction='avg'"),
        ({"linear_bias": torch.ones(8)}, "each of 37 classes"),
    ],
)
def test_bad_arguments_are_refused(changes, match):
    with pytest.raises(pt.SpecError, match=match):
        linear_cross_entropy(**{**problem("cpu", (4,)), **changes})
