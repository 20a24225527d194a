"""The networks that PyTorch runs as `transformers` wrote them, and that we import as ONNX files."""

import warnings
from pathlib import Path

import platformdirs

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
DECODER = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
"""A small Llama: RMS normalisation, a gated feed-forward layer, rotary positions, grouped heads."""


def decoder_file() -> Path:
    """The decoder as PyTorch exports it, beside its weights. It is made once, and then cached."""
    name = "-".join(["decoder", *map(str, DECODER.values())])
    path = platformdirs.user_cache_path("singa_lite_benchmarks") / name / "model.onnx"
    if path.exists():
        return path
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    net = LlamaForCausalLM(LlamaConfig(**DECODER, use_cache=False)).eval()
    net.save_pretrained(path.parent)
    example, axes = torch.ones((2, 9), dtype=torch.int64), {0: "batch", 1: "length"}
    with warnings.catch_warnings(action="ignore"):
        exported = torch.onnx.export(net, (example,), dynamic_shapes=[axes], verbose=False)
    exported.save(draft := path.with_name("draft.onnx"), external_data=False)
    return draft.replace(path)
