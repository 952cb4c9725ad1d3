"""Holds a derived function to PyTorch's autograd in float64."""

import torch

import pytile.torch

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def leaves(dtype=torch.float32, device="cpu", seed=0, **shapes):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()
        for name, shape in shapes.items()
    }


def listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def assert_near(found, expected, tolerance, what):
    assert found.shape == expected.shape, what
    error = torch.linalg.vector_norm(found.detach().double().cpu() - expected.detach().cpu())
    least = 3 if expected.numel() == 1 else 0  # a lone sum of many terms may cancel
    size = max(least, torch.linalg.vector_norm(expected.detach()))
    assert error <= tolerance * size, f"{what} is off by {error}, of {size}"


def check(call, reference, tensors, tolerance=None):
    """Both take the tensors by name. `call` may be a spec. It returns the gradients."""
    if isinstance(call, pytile.KernelSpec):
        call = pytile.torch.function(call)
    exact = {
        name: each.detach().double().requires_grad_(each.requires_grad) if each.is_floating_point() else each
        for name, each in tensors.items()
    }
    wanted = [name for name, each in tensors.items() if each.requires_grad]
    tolerance = tolerance or max(TOLERANCES[each.dtype] for each in tensors.values() if each.dtype in TOLERANCES)
    results, expected = listed(call(**tensors)), listed(reference(**exact))
    generator = torch.Generator().manual_seed(1)
    grads = [torch.randn(result.shape, generator=generator).to(result) for result in results]
    found = torch.autograd.grad(results, [tensors[name] for name in wanted], grads, materialize_grads=True)
    loss = sum((each * grad).sum() for each, grad in zip(expected, grads, strict=True))
    right = torch.autograd.grad(loss, [exact[name] for name in wanted], materialize_grads=True)
    for position, pair in enumerate(zip(results, expected)):
        assert_near(*pair, tolerance, f"result {position}")
    for name, one, other in zip(wanted, found, right):
        assert one.dtype == tensors[name].dtype
        assert_near(one, other, tolerance, f"the gradient of {name}")
    return dict(zip(wanted, found))


def saved_shapes(call, /, *args, **kwargs):
    """Of what the call keeps for its backward pass."""
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: shapes.append(tuple(each.shape)) or each, lambda x: x):
        call(*args, **kwargs)
    return [shape for shape in shapes if 0 not in shape]
