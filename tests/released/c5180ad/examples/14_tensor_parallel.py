"""An MLP that is split over ranks: torchrun --standalone --nproc-per-node 2 examples/14_tensor_parallel.py

Each rank has some of the hidden units, and torch.distributed adds up the results. Ranks take a GPU each if there are
enough, and are otherwise simulated. They share one cache of compiled kernels, with no locks to set up.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F

from pytile import lang
from pytile.ops import Gemm

up = Gemm(epilogue=lambda c, bias: lang.gelu(c + bias))
down = Gemm(out_dtype="float32")  # partial sums are added in fp32, and rounded once

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
has_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
dist.init_process_group("nccl" if has_gpu else "gloo", device_id=device if has_gpu else None)

torch.manual_seed(0)  # every rank makes the same layer, and uses a view of its own part
shapes = [(64, 128), (256 * ranks, 128), (256 * ranks,), (128, 256 * ranks)]
x, w1, b1, w2 = ((torch.randn(shape) / 4).to(device, torch.float16) for shape in shapes)
own = slice(256 * rank, 256 * (rank + 1))

y = down(up(x, w1[own].T, bias=b1[own]), w2[:, own].T)
dist.all_reduce(y)

expected = F.linear(F.gelu(F.linear(x.double(), w1.double(), b1.double())), w2.double())
torch.testing.assert_close(y.double(), expected, rtol=0, atol=0.01)
print(f"rank {rank} of {ranks}, on {device}: the sum is right")
dist.destroy_process_group()
