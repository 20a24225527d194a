"""Real models for the download tests: files from huggingface.co, and what PyTorch makes of others.

Exports are cached. `python -m tests.real_files` makes them ahead of time.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs

CACHE = platformdirs.user_cache_path("singa_lite_tests")
PIPER = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def tokens(*shape, low=1000, high=5000):
    return np.random.default_rng(shape).integers(low, high, shape)


def sentences(batch):
    ids = tokens(batch, 11)
    return [ids, np.ones_like(ids), np.zeros_like(ids)]


def phonemes(batch):
    without_noise = np.array([0, 1, 0], np.float32)
    return [tokens(batch, 9, low=3, high=100), np.full(batch, 9), without_noise]


def pretrained(name, output, kind="AutoModel", part=None, **options):
    import torch
    import transformers

    class OneOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            net = getattr(transformers, kind).from_pretrained(name, **options)
            self.net = getattr(net, part) if part else net

        def forward(self, x):
            # Without a mask, GPT-2 calls an operator that the older exporter lacks.
            mask = {} if x.is_floating_point() else {"attention_mask": torch.ones_like(x)}
            return self.net(x, **mask)[output]

    return OneOutput().eval()


def recurrent():
    import torch

    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(16, 24, num_layers=2, bidirectional=True, batch_first=True)
            self.head = torch.nn.Linear(48, 5)

        def forward(self, x):
            return self.head(self.lstm(x)[0])

    torch.manual_seed(0)
    return Tagger().eval()


@dataclass(frozen=True)
class Published:
    repository: str
    file: str
    inputs: Callable

    def path(self):
        import huggingface_hub

        return Path(huggingface_hub.hf_hub_download(self.repository, self.file))


@dataclass(frozen=True)
class Exported:
    name: str
    module: Callable
    inputs: Callable
    dynamo: bool

    def path(self):
        import torch

        path = CACHE / f"{self.name}-{'dynamo' if self.dynamo else 'script'}" / "model.onnx"
        if not (done := path.with_name("done")).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            example = tuple(map(torch.from_numpy, self.inputs(2)))
            axes = (
                {"dynamic_shapes": [{0: "batch"}]}
                if self.dynamo
                else {"dynamic_axes": {"x": {0: "batch"}, "y": {0: "batch"}}}
            )
            with warnings.catch_warnings(action="ignore"):
                names = {"input_names": ["x"], "output_names": ["y"]}
                torch.onnx.export(self.module(), example, path, dynamo=self.dynamo, **names, **axes)
            done.touch()
        return path


CLASSIFIER = "AutoModelForImageClassification"
ARCHITECTURES = {
    "lstm": (recurrent, lambda batch: [floats(batch, 7, 16)]),
    "resnet-50": (
        lambda: pretrained("microsoft/resnet-50", "logits", CLASSIFIER),
        lambda batch: [floats(batch, 3, 224, 224)],
    ),
    "distilgpt2": (
        lambda: pretrained(
            "distilbert/distilgpt2", "logits", "AutoModelForCausalLM", use_cache=False
        ),
        lambda batch: [tokens(batch, 9)],
    ),
    "vit": (
        lambda: pretrained("google/vit-base-patch16-224", "logits", CLASSIFIER),
        lambda batch: [floats(batch, 3, 224, 224)],
    ),
    "whisper": (
        lambda: pretrained("openai/whisper-tiny", "last_hidden_state", part="encoder"),
        lambda batch: [floats(batch, 80, 3000)],
    ),
}
FILES = {
    "minilm": Published("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", sentences),
    "minilm-quantized": Published(
        "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", sentences
    ),
    "piper": Published("rhasspy/piper-voices", PIPER, phonemes),
    **{
        f"{name}-{exporter}": Exported(name, module, inputs, exporter == "dynamo")
        for name, (module, inputs) in ARCHITECTURES.items()
        for exporter in ("script", "dynamo")
    },
}

if __name__ == "__main__":
    for file in FILES.values():
        print(file.path())
