"""Trains a small convolutional network twice, with PyTorch's ops and with pytile's, and compares the losses.

On a laptop the kernels are simulated, forwards and backwards. With a GPU they are launched.
"""

import torch
import torch.nn.functional as F

import pytile.torch

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.allow_tf32 = False  # pytile's fp32 is exact, so compare like with like


def train(ops, steps=6):
    """Learns to tell which of four stripe patterns hides in noise. `ops` supplies conv2d and linear."""
    torch.manual_seed(0)
    labels, ramp = torch.arange(8) % 4, torch.arange(8.0)
    stripes = torch.stack([torch.sin(ramp * x + ramp[:, None] * y) for x, y in [(2, 0), (0, 2), (2, 2), (2, -2)]])
    images = (stripes[labels, None] + 0.5 * torch.randn(8, 1, 8, 8)).to(device)
    shapes = [(8, 1, 3, 3), (8,), (16, 8, 3, 3), (16,), (4, 256), (4,)]
    w1, b1, w2, b2, w3, b3 = weights = [(0.1 * torch.randn(shape)).to(device).requires_grad_() for shape in shapes]
    optimizer, losses = torch.optim.SGD(weights, lr=0.3, momentum=0.5), []
    for _ in range(steps):
        x = F.relu(ops.conv2d(images, w1, b1, padding="same"))
        x = F.relu(ops.conv2d(x, w2, b2, stride=2, padding=1))
        loss = F.cross_entropy(ops.linear(x.flatten(1), w3, b3), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


theirs, ours = train(F), train(pytile.torch)
print("step  PyTorch   pytile")
for step, pair in enumerate(zip(theirs, ours)):
    print(f"{step:4} {pair[0]:8.5f} {pair[1]:8.5f}")
torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)
assert ours[-1] < ours[0] / 2
