"""Sends an ordinary model's linear and convolution modules to pytile with one call, and compares a training step.

On a laptop the kernels are simulated. With a GPU they are launched.
"""

import copy

import torch
from torch import nn

import pytile.torch

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.allow_tf32 = False  # pytile's fp32 is exact, so compare like with like
torch.manual_seed(0)

untouched = nn.Sequential(
    nn.Conv2d(3, 8, 3, padding="same", padding_mode="reflect"),
    nn.BatchNorm2d(8),  # this and the other modules stay PyTorch's
    nn.Tanh(),
    nn.Flatten(),
    nn.Linear(8 * 6 * 6, 4),
).to(device)
converted = pytile.torch.convert(copy.deepcopy(untouched))  # it works in place, hence the copy

images, labels = torch.randn(4, 3, 6, 6, device=device), torch.arange(4, device=device)
for name, model in (("PyTorch", untouched), ("pytile", converted)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    losses = []
    for _ in range(3):
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(f"{loss.item():.5f}")
    print(f"{name:8} losses {' '.join(losses)}")

# The two have learnt the same weights, under the same names, so a checkpoint of one loads into the other.
torch.testing.assert_close(converted.state_dict(), untouched.state_dict(), rtol=1e-4, atol=1e-5)
untouched.load_state_dict(converted.state_dict())
assert isinstance(converted[0], nn.Conv2d)

# tf32 gives up 13 of fp32's bits for the speed of the matrix units, where the GPU has them.
exact = converted(images)
pytile.torch.convert(converted, precision="tf32")
print(f"tf32 moves the outputs by {(converted(images) - exact).abs().max().item():.0e} at most")
