"""Trains a small block whose three fused kernels are each written once, forward only, and compares with PyTorch."""

import torch
import torch.nn.functional as F

from pytile import epilogue as ep
from pytile import lang, ops
from pytile.torch import function

norm = function(ops.LayerNorm(epilogue=lambda y, scale: y * (1 + scale)))
gated = function(ops.Gemm(epilogue=ep.GatedEpilogue(lambda gate, up: lang.relu(gate) ** 2 * up)))
project = function(ops.Gemm(epilogue=lambda c, alpha, residual: alpha * c + residual))


def by_pytile(x, scale, w_up, w_down, alpha):
    return project(gated(norm(x, scale=scale), w_up), w_down, alpha=alpha, residual=x)


def by_pytorch(x, scale, w_up, w_down, alpha):
    gate, up = (F.layer_norm(x, x.shape[-1:]) * (1 + scale) @ w_up).chunk(2, -1)
    return alpha * (gate.relu() ** 2 * up @ w_down) + x


def train(block):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, wanted = torch.randn(2, 2, 12, 32, device=device)
    weights = [
        (torch.randn(shape, device=device) / 8).requires_grad_() for shape in [(2, 1, 32), (32, 96), (48, 32), ()]
    ]
    optimizer, losses = torch.optim.Adam(weights, lr=0.03), []
    for _ in range(5):
        optimizer.zero_grad()
        loss = F.mse_loss(block(x, *weights), wanted)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


ours, theirs = train(by_pytile), train(by_pytorch)
torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)
print("The losses follow PyTorch's:", *(f"{loss:.4f}" for loss in ours))
