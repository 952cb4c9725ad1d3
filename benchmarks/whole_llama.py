"""examples/llama.py at Llama 3.2 1B's sizes, with random weights, beside transformers. It needs a GPU.

Usage: python benchmarks/whole_llama.py [train] [generate]

Run it with PYTILE_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR set to empty directories, for the times of first steps.
"""

import functools
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from measure import interleaved
from torch import Tensor

Llama = runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples" / "llama.py"))["Llama"]
CONFIG = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131072,
    rms_norm_eps=1e-5,
    tie_word_embeddings=True,
    rope_parameters={
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
)
BATCH, LENGTH = 4, 2048
PROMPT, NEW_TOKENS = 128, 256
PARTS = {
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "o": ["self_attn.o_proj"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
    "attention_norm": ["input_layernorm"],
    "mlp_norm": ["post_attention_layernorm"],
}


def save_random_model(folder: str) -> None:
    with torch.device("cuda"):
        transformers.LlamaForCausalLM(CONFIG).bfloat16().save_pretrained(folder)


def load_peer(folder: str, dtype: torch.dtype = torch.bfloat16) -> transformers.LlamaForCausalLM:
    return transformers.LlamaForCausalLM.from_pretrained(folder, dtype=dtype).cuda()


def seconds_of(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


# ---- Training ----


def step(model: torch.nn.Module, *args: Tensor, **kwargs: object) -> Tensor:
    model.zero_grad()
    result = model(*args, **kwargs)
    loss = result if isinstance(result, Tensor) else result.loss
    del result  # and its logits
    loss.backward()
    return loss.detach()


def gradients_of_peer(model: transformers.LlamaForCausalLM) -> dict[str, Tensor]:
    """Under the example's names, and in its shapes."""
    found = {"embedding": model.model.embed_tokens.weight.grad, "last_norm": model.model.norm.weight.grad}
    for number, layer in enumerate(model.model.layers):
        for name, parts in PARTS.items():
            found[f"layers.{number}.{name}"] = torch.cat([layer.get_submodule(each).weight.grad for each in parts]).t()
    return found


def worst_error(gradients: dict[str, Tensor], exact: dict[str, Tensor]) -> float:
    return max(float((gradients[name] - each).norm() / each.norm()) for name, each in exact.items())


def extra_memory(model: torch.nn.Module, call: Callable[[], object]) -> int:
    """The peak of a step, gradients included, above all that was there."""
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def train(folder: str) -> bool:
    tokens = torch.randint(CONFIG.vocab_size, (BATCH, LENGTH), device="cuda")
    targets = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)
    ours, peer = Llama(folder, "cuda"), load_peer(folder).train()
    steps = {
        "pytile": (ours, functools.partial(step, ours, tokens, targets)),
        "torch.compile": (peer, functools.partial(step, torch.compile(peer), tokens, labels=tokens, use_cache=False)),
        "eager": (peer, functools.partial(step, peer, tokens, labels=tokens, use_cache=False)),
    }
    firsts = [seconds_of(call) for _, call in steps.values()]
    memory = [extra_memory(*each) for each in steps.values()]
    times = [statistics.median(each) for each in interleaved([call for _, call in steps.values()], rounds=5)]

    # One sequence at a time, since fp32 needs much memory. Each has as many targets as the others.
    precise = load_peer(folder, torch.float32)
    for sequence in tokens.split(1):
        (precise(sequence, labels=sequence, use_cache=False).loss / BATCH).backward()
    exact, errors = gradients_of_peer(precise), []
    for model, call in steps.values():
        call()
        found = (
            {name: each.grad for name, each in ours.named_parameters()} if model is ours else gradients_of_peer(peer)
        )
        errors.append(worst_error(found, exact))

    print("\n| | Step, ms | Over pytile's | Memory, GiB | First step, s | Worst gradient's error |")
    print("|---|---|---|---|---|---|")
    for name, seconds, most, first, error in zip(steps, times, memory, firsts, errors):
        speed = f"{seconds * 1e3:.1f} | {seconds / times[0]:.3f}"
        print(f"| {name} | {speed} | {most / 2**30:.2f} | {first:.1f} | {error:.4f} |")
    return errors[0] <= 1.5 * max(errors[1:])


# ---- Generation ----


def tokens_a_second(generate: Callable[[int], object]) -> float:
    """From the difference of two lengths, so that neither the prompt nor capturing a graph counts."""
    counts = (NEW_TOKENS // 4, NEW_TOKENS)
    for count in (NEW_TOKENS, *counts):
        generate(count)
    short, long = (min(seconds_of(functools.partial(generate, count)) for _ in range(2)) for count in counts)
    return (counts[1] - counts[0]) / (long - short)


def bytes_of_a_token(model: torch.nn.Module) -> int:
    """The matrices, and the keys and values of a mean position."""
    matrices = [getattr(layer, name) for layer in model.layers for name in ("qkv", "o", "gate_up", "down")]
    matrices.append(model.embedding if model.head is None else model.head)
    arrays = [array for each in matrices for array in ([each] if isinstance(each, Tensor) else each.arrays.values())]
    cached = 2 * CONFIG.num_hidden_layers * CONFIG.num_key_value_heads * CONFIG.head_dim * (PROMPT + NEW_TOKENS // 2)
    return sum(array.nbytes for array in arrays) + 2 * cached


def generate(folder: str) -> bool:
    prompt = torch.randint(CONFIG.vocab_size, (1, PROMPT), device="cuda")
    source, copy = torch.randn(2, 2**28, device="cuda")
    bandwidth = 2 * source.nbytes / statistics.median(interleaved([lambda: copy.copy_(source)])[0])
    print(f"\n| | Tokens a second | Limit at a copy's {bandwidth / 1e12:.2f} TB/s |\n|---|---|---|")
    for name, is_int4 in (("pytile, bf16", False), ("pytile, int4", True)):
        ours = Llama(folder, "cuda", int4=is_int4)
        rate = tokens_a_second(lambda count, ours=ours: list(ours.generate(prompt, count)))
        print(f"| {name} | {rate:.0f} | {bandwidth / bytes_of_a_token(ours):.0f} |", flush=True)
    peer = load_peer(folder)
    for name, cache in (("transformers, eager", "dynamic"), ("transformers, compiled on a static cache", "static")):
        options = {"do_sample": False, "cache_implementation": cache, "eos_token_id": None, "pad_token_id": 0}
        rate = tokens_a_second(lambda count, options=options: peer.generate(prompt, max_new_tokens=count, **options))
        print(f"| {name} | {rate:.0f} | |", flush=True)
    return True


def main() -> int:
    parts = {"train": train, "generate": generate}
    if not set(sys.argv[1:]) <= parts.keys() or not torch.cuda.is_available():
        sys.exit(__doc__)
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__, "and transformers", transformers.__version__)
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(folder)
        results = [parts[name](folder) for name in sys.argv[1:] or parts]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
