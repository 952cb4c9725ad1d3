"""A whole Llama, for training and for generation. Each forward function is written once, and its gradient is derived.

Usage: python examples/llama.py [--model NAME_OR_FOLDER] [--int4] [--tokens N] [PROMPT]

It needs transformers 5, for the files and the tokenizer. Without a GPU it runs in the simulator, slowly.
"""

import argparse
import math

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pytile as pt
from pytile import epilogue as ep
from pytile import lang, ops
from pytile.torch import function, linear_cross_entropy

PAGE = 16  # positions
ROTATIONS = ("default", "llama3")
copy, best = ops.Elementwise(lambda x: x), ops.TopK(1)
embed = function(ops.Elementwise(lambda x, token, pad=-1: lang.where(token == pad, lang.stop_gradient(x), x)))
attend = function(ops.FmhaForward(causal="bottom_right"))
swiglu = function(ops.Gemm(epilogue=ep.GatedEpilogue(lambda gate, up: lang.silu(gate) * up)))
project, project_down, project_to_logits = (function(ops.Gemm()) for _ in range(3))


class SplitHeads(torch.autograd.Function):
    """[batch, position, head, size] as views of q, k and v. PyTorch's `split` would join their gradients itself."""

    @staticmethod
    def forward(ctx, qkv, counts):
        ctx.shape, ctx.counts = qkv.shape, counts
        return qkv.transpose(1, 2).split(counts, 1)

    @staticmethod
    def backward(ctx, *grads):
        joined = grads[0].new_empty(ctx.shape)
        for grad, part in zip(grads, joined.transpose(1, 2).split(ctx.counts, 1)):
            copy(grad, out=part)
        return joined, None


def rotary_tables(config, device):
    rope, size = config.rope_parameters, config.head_dim
    frequencies = rope["rope_theta"] ** -(torch.arange(0, size, 2, device=device) / size)
    if rope["rope_type"] == "llama3":  # which slows the long waves down
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / rope["factor"])
    angles = torch.arange(config.max_position_embeddings, device=device)[:, None] * frequencies
    return angles.cos(), angles.sin()


class Cache:
    """Keys and values in pages. Any free page may serve a sequence; here they take turns."""

    def __init__(self, model, batch, length):
        config, like, count = model.config, model.embedding, batch * math.ceil(length / PAGE)
        self.pages = like.new_zeros(len(model.layers), count, PAGE, 2 * config.num_key_value_heads, config.head_dim)
        self.table = torch.arange(count, dtype=torch.int32, device=like.device).view(-1, batch).T
        self.lengths = self.table.new_zeros(batch)


class Llama(torch.nn.Module):
    """With `int4` its matrices are no parameters, so it has no loss, and cannot be moved or saved."""

    def __init__(self, name_or_folder, device="cpu", dtype=torch.bfloat16, int4=False):
        super().__init__()
        checkpoint = AutoModelForCausalLM.from_pretrained(name_or_folder, dtype=dtype)  # only to read its files
        self.config = config = checkpoint.config
        is_plain = config.model_type == "llama" and not (config.attention_bias or config.mlp_bias)
        if not (is_plain and config.hidden_act == "silu" and config.rope_parameters["rope_type"] in ROTATIONS):
            raise ValueError(f"{name_or_folder} is no Llama with SwiGLU, no biases, and a rotation of {ROTATIONS}.")
        stored = checkpoint.state_dict()

        def load(prefix, *names):
            """Matrices that read the same input become one, of [inputs, outputs]."""
            weight = torch.cat([stored[f"{prefix}{name}.weight"].to(device) for name in names]).t()
            return quantized(weight) if int4 and weight.dim() == 2 else torch.nn.Parameter(weight)

        self.layers = torch.nn.ModuleList(torch.nn.Module() for _ in range(config.num_hidden_layers))
        for number, layer in enumerate(self.layers):
            prefix = f"model.layers.{number}."
            layer.attention_norm = load(prefix, "input_layernorm")
            layer.mlp_norm = load(prefix, "post_attention_layernorm")
            layer.qkv = load(prefix + "self_attn.", "q_proj", "k_proj", "v_proj")
            layer.o, layer.down = load(prefix, "self_attn.o_proj"), load(prefix, "mlp.down_proj")
            layer.gate_up = load(prefix + "mlp.", "gate_proj", "up_proj")
        self.last_norm = load("model.", "norm")
        self.embedding = torch.nn.Parameter(stored["model.embed_tokens.weight"].to(device))
        if checkpoint.lm_head.weight is not checkpoint.model.embed_tokens.weight:
            self.head = load("", "lm_head")
        else:
            self.head = quantized(self.embedding.detach().T) if int4 else None

        self.heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
        rotary = ep.RotaryOp("cos", "sin", config.head_dim, columns=sum(self.heads[:2]) * config.head_dim)
        self.project_qkv = function(ops.Gemm(epilogue=rotary))
        self.norm = function(ops.RmsNorm(epsilon=config.rms_norm_eps))
        self.tables = rotary_tables(config, device)

    def features(self, tokens, cache=None):
        """Of tokens[batch, position], which follow those in the cache."""
        batch, length = tokens.shape
        positions = torch.arange(length, device=tokens.device).expand(batch, -1)
        if cache:
            positions = positions + cache.lengths[:, None]
            slots = (cache.table.gather(1, positions // PAGE) * PAGE + positions % PAGE).flatten()
            cache.lengths += length
        cos, sin = (copy(pt.Gathered(table, positions.flatten())) for table in self.tables)
        x = embed(pt.Gathered(self.embedding, tokens.flatten()), tokens.reshape(-1, 1), self.config.pad_token_id)
        total = torch.zeros_like(x)
        for number, layer in enumerate(self.layers):
            # Each norm first adds the last branch to the residual stream.
            x, total = self.norm(x, layer.attention_norm, residual=total, total=True)
            qkv = self.project_qkv(x, layer.qkv, cos=cos, sin=sin).unflatten(1, (sum(self.heads), -1))
            q, k, v = SplitHeads.apply(qkv.unflatten(0, (batch, length)), self.heads)
            if cache:
                copy(qkv[:, self.heads[0] :], out=pt.Gathered(cache.pages[number].flatten(0, 1), slots))
                k, v = (pt.Paged(pages, cache.table) for pages in cache.pages[number].transpose(1, 2).chunk(2, 1))
            x = attend(q, k, v, key_lengths=cache and cache.lengths).transpose(1, 2).reshape(batch * length, -1)
            x, total = self.norm(project(x, layer.o), layer.mlp_norm, residual=total, total=True)
            x = project_down(swiglu(x, layer.gate_up), layer.down)
        return self.norm(x, self.last_norm, residual=total).unflatten(0, (batch, length))

    def forward(self, tokens, targets=None, cache=None, last=slice(None)):
        """The logits at the `last` positions; or given each position's next token, the mean loss."""
        x, head = self.features(tokens, cache)[:, last], self.embedding.T if self.head is None else self.head
        return project_to_logits(x, head) if targets is None else linear_cross_entropy(x, head.T, targets)

    @torch.no_grad()
    def generate(self, prompts, count):
        """Yields so many next tokens for each prompt, greedily. On a GPU, all but the first two steps are one graph."""
        if prompts.shape[1] + count > self.config.max_position_embeddings:
            raise ValueError(f"the model has {self.config.max_position_embeddings} positions; ask for fewer tokens.")
        cache, latest = Cache(self, len(prompts), prompts.shape[1] + count), prompts.new_empty(len(prompts), 1)
        graph = torch.cuda.CUDAGraph() if prompts.is_cuda else None
        for step in range(count):
            if graph and step == 2:
                with torch.cuda.graph(graph):
                    best(self(latest, cache=cache, last=-1), indices=latest)
            if graph and step >= 2:
                graph.replay()
            else:
                best(self(latest if step else prompts, cache=cache, last=-1), indices=latest)
            yield latest.clone()


def quantized(weight):
    return ops.Gemm().prepare(pt.quantize(weight, pt.int4, block=(128, 1)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=32 if torch.cuda.is_available() else 2)
    parser.add_argument("--int4", action="store_true")
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    model, tokenizer = Llama(options.model, device, int4=options.int4), AutoTokenizer.from_pretrained(options.model)
    new = model.generate(tokenizer(options.prompt, return_tensors="pt").input_ids.to(device), options.tokens)
    print(options.prompt + tokenizer.decode([int(token) for token in new]))
