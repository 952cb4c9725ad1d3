"""examples/llama.py against transformers."""

import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from tests.gradients.checking import assert_near  # noqa: E402

example = runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples" / "llama.py"))
Llama = example["Llama"]
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def save_tiny(folder, **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        **{
            "vocab_size": 101,
            "num_hidden_layers": 2,
            "max_position_embeddings": 64,
            "initializer_range": 0.2,
            **sizes,
            **changes,
        }
    )
    model = transformers.LlamaForCausalLM(config)
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(weight, 1, 0.3)
    model.save_pretrained(folder)
    return model.eval()


def greedy(model, prompts, count):
    for _ in range(count):
        prompts = torch.cat([prompts, model(prompts).logits[:, -1:].argmax(-1)], 1)
    return prompts[:, -count:]


@on_both
def test_a_tiny_model_has_the_loss_and_the_gradients_of_transformers(tmp_path, device):
    rope = {**LLAMA_3, "original_max_position_embeddings": 32}
    theirs = save_tiny(tmp_path, tie_word_embeddings=True, rope_parameters=rope, pad_token_id=7).double()
    ours, tokens = Llama(tmp_path, device, torch.float32), torch.randint(101, (2, 10))
    tokens[0, 3] = 7
    loss = ours(tokens[:, :-1].to(device), tokens[:, 1:].to(device))
    expected = theirs(tokens, labels=tokens).loss
    (loss + expected.to(device)).backward()
    assert_near(loss, expected, 1e-5, "the loss")
    assert_near(ours.embedding.grad, theirs.model.embed_tokens.weight.grad, 1e-4, "the embedding")
    for layer, its in zip(ours.layers, theirs.model.layers, strict=True):
        attention, mlp = its.self_attn, its.mlp
        parts = {"qkv": [attention.q_proj, attention.k_proj, attention.v_proj], "o": [attention.o_proj]}
        parts |= {"gate_up": [mlp.gate_proj, mlp.up_proj], "down": [mlp.down_proj]}
        parts |= {"attention_norm": [its.input_layernorm], "mlp_norm": [its.post_attention_layernorm]}
        for name, modules in parts.items():
            assert_near(getattr(layer, name).grad, torch.cat([each.weight.grad for each in modules]).t(), 1e-4, name)


@on_both
def test_a_tiny_model_generates_the_same_tokens_across_a_pages_end(tmp_path, device):
    theirs, prompts = save_tiny(tmp_path), torch.randint(101, (2, 14))
    tokens = torch.cat(list(Llama(tmp_path, device, torch.float32).generate(prompts.to(device), 5)), 1)
    assert torch.equal(tokens.cpu(), greedy(theirs, prompts, 5))


@on_both
def test_int4_weights_give_the_logits_of_their_values(tmp_path, device):
    save_tiny(tmp_path, hidden_size=128, intermediate_size=128, num_hidden_layers=1, initializer_range=0.05)
    packed, plain = Llama(tmp_path, device, int4=True), Llama(tmp_path, device)
    plain.head.data = packed.head.dequantize().bfloat16()
    for name in ("qkv", "o", "gate_up", "down"):
        getattr(plain.layers[0], name).data = getattr(packed.layers[0], name).dequantize().bfloat16()
    tokens = torch.randint(101, (1, 3), device=device)
    with torch.no_grad():
        assert_near(packed(tokens), plain(tokens).double(), 3e-2, "the logits")


class Kernels(TorchDispatchMode):
    """Notes PyTorch's own ops that compute floats."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        computes = op.namespace == "aten" and not op.is_view and "empty" not in op.name()
        if computes and isinstance(result, torch.Tensor) and result.is_floating_point():
            self.names.append(op.name())
        return result


def test_pytorch_only_fills_two_tensors_and_adds_the_tied_embeddings_two_gradients(tmp_path):
    save_tiny(tmp_path, tie_word_embeddings=True, num_hidden_layers=1)
    model, tokens = Llama(tmp_path, dtype=torch.float32), torch.randint(101, (2, 9))
    with Kernels() as kernels:
        torch.autograd.grad(model(tokens, tokens), list(model.parameters()))
    assert kernels.names == ["aten::zeros_like", "aten::ones_like", "aten::add.Tensor"]


def test_another_architecture_is_refused(tmp_path):
    save_tiny(tmp_path, attention_bias=True)
    with pytest.raises(ValueError, match="no Llama with SwiGLU, no biases"):
        Llama(tmp_path)


@pytest.mark.slow
def test_a_real_checkpoint_in_the_simulator():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        prompt = transformers.AutoTokenizer.from_pretrained(name)(
            "The capital of France", return_tensors="pt"
        ).input_ids
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    ours, logits = Llama(name, dtype=torch.float32), []
    ours.register_forward_hook(lambda module, arguments, result: logits.append(result))
    tokens = torch.cat(list(ours.generate(prompt, 2)), 1)
    assert torch.equal(tokens, greedy(theirs, prompt, 2))
    expected = theirs(torch.cat([prompt, tokens[:, :-1]], 1)).logits[0, -2:]
    assert_near(torch.cat(logits), expected, 1e-4, "the logits")
