"""Makes tiny random checkpoints, and records the logits and greedy texts of transformers on them.

transformers runs in f32, on weights that are first rounded to what each file can hold.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch
from convert import Type, write_gguf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM

HERE = Path(__file__).parent
PROMPTS = ["the cat sat on the mat and the rat ran to the man at noon", "a", "then the men met"]
NEW_TOKENS = 6
BLOCK = 128

USUAL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama.gguf": ("llama", {}),
    "qwen2": ("qwen2", {}),
    "qwen2.gguf": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "qwen3_moe.gguf": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe_fp8": (
        "qwen3_moe",
        EXPERTS
        | {"hidden_size": 144, "num_hidden_layers": 1, "num_experts": 2, "norm_topk_prob": True},
    ),
}


def make_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.train_from_iterator(PROMPTS, trainers.BpeTrainer(vocab_size=32, show_progress=False))
    return tokenizer


def gguf_type(name: str) -> Type:
    """Types that differ within a layer, as they do in llama.cpp's mixtures."""
    parts = {"v_proj": Type.Q8_0, "down_proj": Type.Q5_0, "o_proj": Type.F16, "mlp.gate.": Type.F32}
    return next((kind for part, kind in parts.items() if part in name), Type.Q4_0)


def in_fp8(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The values, their scales by block, and the weights that those stand for."""
    n, k = weight.shape
    # The scales differ by far more than the rounding of the activations could hide.
    scales = 4.0 ** torch.randint(-4, 0, (-(-n // BLOCK), -(-k // BLOCK))).float()
    each = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:n, :k]
    values = (weight / each).to(torch.float8_e4m3fn)
    return values, scales, values.float() * each


def make(name: str, tokenizer: Tokenizer, work: Path) -> dict[str, Any]:
    model_type, changes = MODELS[name]
    config = AutoConfig.for_model(
        model_type, vocab_size=tokenizer.get_vocab_size(), **USUAL | changes
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(work)
    settings = json.loads((work / "config.json").read_text())
    weights = load_file(work / "model.safetensors")
    for key, weight in weights.items():
        # Norms start as ones, and biases as zeros.
        weights[key] = (
            (weight + torch.randn_like(weight) * 0.3 * (weight.ndim == 1)).bfloat16().float()
        )
    if name.endswith(".gguf"):
        arrays = {key: weight.numpy() for key, weight in weights.items()}
        write_gguf(HERE / name, settings, arrays, HERE / "tokenizer.json", "qwen2", gguf_type)
        for key, values in arrays.items():
            kind = gguf_type(key) if values.ndim > 1 else Type.F32
            weights[key] = torch.tensor(
                gguf.quants.dequantize(gguf.quants.quantize(values, kind), kind)
            )
    else:
        stored = {key: weight.bfloat16() for key, weight in weights.items()}
        if name.endswith("fp8"):
            settings["quantization_config"] = {
                "quant_method": "fp8",
                "weight_block_size": [BLOCK] * 2,
            }
            for key in [key for key in weights if key.endswith("_proj.weight")]:
                stored[key], stored[f"{key}_scale_inv"], weights[key] = in_fp8(weights[key] / 3)
        (HERE / name).mkdir(exist_ok=True)
        (HERE / name / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        save_file(stored, HERE / name / "model.safetensors")

    save_file(weights, work / "model.safetensors", {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(work, dtype=torch.float32)
    prompts = [torch.tensor([tokenizer.encode(prompt).ids]) for prompt in PROMPTS]
    texts = [model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False)[0] for ids in prompts]
    return {
        "logits": [[round(it, 5) for it in model(ids).logits[0, -1].tolist()] for ids in prompts],
        "texts": [tokenizer.decode(text.tolist()) for text in texts],
    }


def main() -> None:
    torch.manual_seed(0)
    tokenizer = make_tokenizer()
    tokenizer.save(str(HERE / "tokenizer.json"), pretty=False)
    expected = {}
    for name in MODELS:
        with tempfile.TemporaryDirectory() as work:
            expected[name] = make(name, tokenizer, Path(work))
    (HERE / "expected.json").write_text(json.dumps({"prompts": PROMPTS, "models": expected}) + "\n")


if __name__ == "__main__":
    main()
