"""What is timed: a network, the shape of its batch, and an optimizer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from typing import Any

import numpy as np

import singa_lite
from benchmarks.from_transformers import DECODER, MINILM, MINILM_ONNX, decoder_file
from singa_lite import Parameter, Tensor, autograd, layer, models, tensor
from singa_lite.layer import Sequential

CLASSES = 10
LENGTHS = np.random.default_rng(0).permutation(range(20, 200)).tolist()


@dataclass(frozen=True)
class Workload:
    """With a `vocabulary`, the inputs are ids. `optimizer` is "SGD" (with momentum) or "AdamW".

    `from_file` makes the same network out of a published ONNX file, for the imported contender.
    `twin` names the network that PyTorch takes from `transformers`, in place of a recording.

    A round of steps is timed as one. It has a batch cut to each of `lengths`, or else `steps`
    equal batches, which `fit` takes in `epochs` passes. With `padded`, every row but the first
    ends early, in zeros.
    """

    make: Callable[[], layer.Layer]
    shape: tuple[int, ...]
    optimizer: str = "SGD"
    vocabulary: int = 0
    from_file: Callable[[], layer.Layer] | None = None
    lengths: Sequence[int] = ()
    twin: str = ""
    steps: int = 0
    epochs: int = 1
    padded: bool = False

    @property
    def steps_per_round(self) -> int:
        return self.steps or len(self.lengths) or 1

    def batches(self, x: np.ndarray) -> list[np.ndarray]:
        batches = [x[:, :length].copy() for length in self.lengths] or [x]
        if self.padded:
            rng = np.random.default_rng(0)
            for batch in batches:
                for row in batch[1:]:
                    row[rng.integers(len(row) // 3, len(row)) :] = 0
        return list(islice(cycle(batches), self.steps_per_round))

    def build(self) -> tuple[layer.Layer, np.ndarray, np.ndarray]:
        """The network, with the same weights in every process, and a batch for it."""
        singa_lite.seed(0)
        rng, net = np.random.default_rng(0), self.make().eval()
        for _, part in net.walk():  # Random masks would keep the losses from being compared.
            for name in "ratio", "dropout", "feedforward_dropout":
                if isinstance(getattr(part, name, None), float):
                    setattr(part, name, 0.0)
        ids = rng.integers(1, self.vocabulary or 2, size=self.shape)  # 0 is for padding.
        x = ids if self.vocabulary else rng.standard_normal(self.shape, np.float32)
        with autograd.no_grad():
            logits = net.forward(x[:1])
        rows = len(x) * logits.size // logits.shape[-1]
        return net.train(), x, rng.integers(CLASSES, size=rows)


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return autograd.softmax_cross_entropy(autograd.flatten(logits, axis=-1), labels)


def on_images(*layers: Any) -> Sequential:
    return Sequential(*layers, layer.GlobalAvgPool(), layer.Flatten(), layer.Linear(CLASSES))


def on_sequences(*layers: Any) -> Sequential:
    return Sequential(*layers, lambda x: x.mean(1), layer.Linear(CLASSES))


def mobilenet() -> Sequential:
    def unit(channels: int, size: int, stride: int = 1, group: int = 1) -> list[layer.Layer]:
        options = {"stride": stride, "padding": size // 2, "group": group, "bias": False}
        return [layer.Conv2d(channels, size, **options), layer.BatchNorm2d(), layer.ReLU()]

    widths, layers = [32, 64, 128, 128, 256, 256, 512, 512, 512], unit(32, 3, 2)
    for i, (before, after) in enumerate(pairwise(widths)):
        layers += unit(before, 3, 2 if i in (1, 3, 5) else 1, before) + unit(after, 1)
    return on_images(*layers)


def encoder(depth: int, width: int, heads: int) -> Sequential:
    settings = (width, heads, 4 * width, 0.0, "gelu")
    return on_sequences(*[layer.TransformerEncoderLayer(*settings) for _ in range(depth)])


def recurrent(kind: Any, hidden: int, **options: Any) -> Sequential:
    return on_sequences(kind(hidden, batch_first=True, **options), lambda result: result[0])


def minilm() -> Sequential:
    return on_sequences(models.BERT.from_pretrained(MINILM))


class MiniLMFile(layer.Layer):
    def __init__(self) -> None:
        from huggingface_hub import hf_hub_download

        import onnx_io

        self.bert = onnx_io.load(hf_hub_download(MINILM_ONNX, "onnx/model.onnx"))

    def forward(self, ids: Tensor) -> Any:
        mask = autograd.minimum(ids, 1)
        return self.bert(input_ids=ids, attention_mask=mask, token_type_ids=ids * 0)


def imported_minilm() -> Sequential:
    return on_sequences(MiniLMFile())


def imported_decoder() -> layer.Layer:
    import onnx_io

    return onnx_io.load(decoder_file())


class Shift(layer.Layer):
    def initialize(self, x: Tensor) -> None:
        self.b = Parameter(tensor.zeros((x.shape[1], *[1] * (x.ndim - 2))))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.b


def twice(make: Callable[[], Any], shape: tuple[int, ...]) -> Workload:
    """A layer after a cheap one with weights, so that its input needs a gradient too."""
    return Workload(lambda: on_images(Shift(), make(), layer.ReLU(), make()), shape)


CORE = {
    "mlp-small": Workload(lambda: models.MLP(CLASSES, [64]), (32, 64)),
    "mlp": Workload(lambda: models.MLP(CLASSES, [512, 512]), (128, 784), "AdamW"),
    "cnn": Workload(models.CNN, (64, 1, 28, 28)),
    "resnet18": Workload(lambda: models.resnet18(CLASSES, small_images=True), (32, 3, 32, 32)),
    "mobilenet": Workload(mobilenet, (16, 3, 128, 128)),
    "encoder": Workload(lambda: encoder(6, 384, 12), (16, 64, 384), "AdamW"),
    "lstm": Workload(lambda: recurrent(layer.LSTM, 256, num_layers=2), (32, 50, 128), "AdamW"),
}

FILES = {
    f"{name}{suffix}": Workload(make, (size, *shape), *rest)
    for name, make, batch, shape, *rest in [
        ("minilm", minilm, 16, (64,), "AdamW", 30522, imported_minilm),
        ("resnet50", lambda: models.resnet50(CLASSES), 8, (3, 224, 224)),
    ]
    for suffix, size in [("", batch), ("-batch1", 1)]
}
FILES["decoder"] = Workload(
    imported_decoder, (8, 128), "AdamW", DECODER["vocab_size"], twin="decoder"
)

WIDE = {
    "conv-odd": twice(lambda: layer.Conv2d(37, 3, padding=1), (7, 37, 45, 43)),
    "conv-narrow": twice(lambda: layer.Conv2d(8, 3, padding=1), (16, 8, 96, 96)),
    "conv-1x1": twice(lambda: layer.Conv2d(200, 1), (8, 200, 28, 28)),
    "conv-7x7": twice(lambda: layer.Conv2d(48, 7, stride=2, padding=3), (8, 3, 128, 128)),
    "conv-dilated": twice(lambda: layer.Conv2d(96, 3, dilation=2, padding=2), (4, 96, 33, 33)),
    "conv-grouped": twice(lambda: layer.Conv2d(128, 3, group=32, padding=1), (8, 128, 28, 28)),
    "conv-3-filters": twice(lambda: layer.Conv2d(3, 5, padding=2), (4, 40, 90, 90)),
    "conv-depthwise-7x7": twice(lambda: layer.Conv2d(96, 7, group=96, padding=3), (8, 96, 28, 28)),
    "conv-1d": twice(lambda: layer.Conv1d(80, 5, padding=2), (8, 80, 1000)),
    "conv-3d": twice(lambda: layer.Conv3d(24, 3, padding=1), (2, 24, 16, 24, 24)),
    "conv-batch1": twice(lambda: layer.Conv2d(64, 5, padding=2), (1, 64, 60, 60)),
    "conv-transposed": twice(
        lambda: layer.ConvTranspose2d(48, 4, stride=2, padding=1), (8, 96, 12, 12)
    ),
    "max-pool": twice(lambda: layer.MaxPool2d(3, 2, 1), (8, 48, 100, 100)),
    "average-pool": twice(
        lambda: layer.AvgPool2d(3, 1, 1, count_include_pad=False), (8, 48, 50, 50)
    ),
    "resize": twice(lambda: layer.Upsample(scale_factor=2, mode="bilinear"), (4, 32, 24, 24)),
    "batch-norm": twice(layer.BatchNorm2d, (16, 50, 41, 41)),
    "group-norm": twice(lambda: layer.GroupNorm(8), (8, 96, 40, 40)),
    "instance-norm": twice(layer.InstanceNorm, (4, 40, 70, 70)),
    "elu": twice(layer.ELU, (16, 50, 41, 41)),
    "linear-batch1": Workload(lambda: models.MLP(CLASSES, [1000, 1000]), (1, 1000)),
    "embedding": Workload(
        lambda: on_sequences(layer.Embedding(100_000, 96)), (64, 50), "SGD", 100_000
    ),
    "gru": Workload(lambda: recurrent(layer.GRU, 200, bidirectional=True), (20, 70, 90)),
    "lstm-long": Workload(lambda: recurrent(layer.LSTM, 100), (4, 400, 30)),
    "lstm-lengths": Workload(lambda: recurrent(layer.LSTM, 192), (16, 199, 80), lengths=LENGTHS),
    "encoder-lengths": Workload(
        lambda: encoder(2, 192, 4), (8, 199, 192), "AdamW", lengths=LENGTHS
    ),
    "attention-long": Workload(lambda: encoder(1, 256, 4), (2, 1500, 256), "AdamW"),
    "alexnet": Workload(lambda: models.AlexNet(CLASSES), (8, 3, 224, 224)),
    "vgg": Workload(lambda: models.VGG(CLASSES, small_images=True), (24, 3, 32, 32)),
    "mobilenet-v2": Workload(lambda: models.MobileNetV2(CLASSES), (8, 3, 160, 160)),
    "xception": Workload(lambda: models.Xception(CLASSES), (4, 3, 149, 149)),
    "unet": Workload(lambda: on_images(models.UNet(4, (16, 32, 64, 128))), (2, 3, 128, 128)),
    "vit": Workload(lambda: models.ViT(CLASSES, 16, 192, 6, 3), (8, 3, 224, 224), "AdamW"),
    "gpt2": Workload(lambda: models.GPT2(5003, 256, 4, 4, 128), (6, 100), "AdamW", 5003),
    "lstm-language": Workload(lambda: models.LSTMLanguageModel(5003), (20, 35), "AdamW", 5003),
}
