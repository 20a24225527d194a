"""Small PyTorch modules that hold parameters, buffers and literals in many ways."""

import io
import math
import warnings

import torch
from torch import nn
from torch.nn import functional

ROWS, IMAGES, WAVES, TOKENS = (2, 5, 8), (2, 3, 8, 8), (2, 1, 64), (2, 5)


class Module(nn.Module):
    """`forward(self, x)` over the `members`. A plain tensor among them becomes a buffer."""

    def __init__(self, forward, **members):
        super().__init__()
        self.function = forward
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def parameter(*shape):
    return nn.Parameter(torch.randn(shape))


def filled(value, *shape):
    return nn.Parameter(torch.full(shape, float(value)))


def linear():
    return nn.Linear(8, 8)


def fourier_basis():
    angles = 2 * math.pi * torch.arange(17)[:, None] * torch.arange(32) / 32
    return (torch.cat([angles.cos(), -angles.sin()]) * torch.hann_window(32))[:, None]


def mel_filters():
    edges = 700 * (10 ** (torch.linspace(0, 2840, 10) / 2595) - 1)
    hertz = torch.linspace(0, 8000, 17)[:, None]
    rising = (hertz - edges[:-2]) / (edges[1:-1] - edges[:-2])
    falling = (edges[2:] - hertz) / (edges[2:] - edges[1:-1])
    return torch.minimum(rising, falling).clamp(min=0)


def cosine_transform():
    return torch.cos(math.pi / 8 * (torch.arange(8)[:, None] + 0.5) * torch.arange(8)) / 2


def sinusoids():
    angles = torch.arange(16)[:, None] / 10000 ** (torch.arange(4) / 4)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


def gaussian_blur():
    bell = torch.exp(-((torch.arange(5) - 2) ** 2) / 2.3)
    return (torch.outer(bell, bell) / bell.sum() ** 2).expand(3, 1, 5, 5).clone()


def spectrogram(m, x):
    real, imaginary = functional.conv1d(x, m.basis, stride=16).chunk(2, 1)
    power = (real**2 + imaginary**2).transpose(1, 2)
    return m.head((power @ m.mel + 1e-6).log() @ m.dct)


def bins():
    """YOLOv8 takes the mean of a distribution with a convolution that it has frozen."""
    mean = nn.Conv2d(16, 1, 1, bias=False).requires_grad_(False)
    mean.weight[:] = torch.arange(16.0).view(1, 16, 1, 1)
    return Module(lambda m, x: m.dfl(m.conv(x).softmax(1)), conv=nn.Conv2d(3, 16, 1), dfl=mean)


def priors():
    cells = (torch.arange(8) + 0.5) / 8.3
    centres = torch.cartesian_prod(cells, cells)[None]
    sizes = torch.tensor([[0.031, 0.042], [0.05, 0.067]]).repeat(32, 1)[None]
    return Module(
        lambda m, x: m.conv(x).flatten(2).transpose(1, 2) * 0.1 * m.c1 + m.c2,
        conv=nn.Conv2d(3, 2, 1), c1=sizes, c2=centres,
    )  # fmt: skip


def tied():
    net = Module(
        lambda m, x: m.head(m.body(m.table(x))),
        table=nn.Embedding(20, 8), body=linear(), head=nn.Linear(8, 20, bias=False),
    )  # fmt: skip
    net.head.weight = net.table.weight
    return net


def shared_matrix():
    net = Module(lambda m, x: m.second(m.first(x).tanh()), first=linear(), second=linear())
    net.second.weight = net.first.weight
    return net


def encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


def rotary(m, x):
    angles = torch.arange(x.shape[1])[:, None] * m.inv_freq
    a, b = m.fc(x).chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


def rms_norm(m, x):
    return m.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def causal(m, x):
    q, k, v = m.qkv(x).chunk(3, -1)
    scores = q @ k.transpose(1, 2) / math.sqrt(8)
    return (scores * m.bias - 1e4 * (1 - m.bias)).softmax(-1) @ v


def with_class_token(m, x):
    patches = m.patch(x).flatten(2).transpose(1, 2)
    return m.norm(torch.cat([m.cls_token.expand(len(x), -1, -1), patches], 1) + m.pos_embed)


def first(recurrent):
    return Module(lambda m, x: m.rnn(x)[0], rnn=recurrent)


def convolved(*layers):
    return nn.Sequential(nn.Conv2d(3, 4, 3), *layers)


def stack(make, count=2):
    return nn.Sequential(*[make() for _ in range(count)])


def transformer(kind, configuration, **sizes):
    import transformers

    settings = getattr(transformers, configuration)(vocab_size=20, use_cache=False, **sizes)
    return Module(
        lambda m, x: m.net(x, attention_mask=torch.ones_like(x))[0],
        net=getattr(transformers, kind)(settings),
    )


_SIZES = {
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 12,
}
_COLOURS = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 1, 3, 1, 1)
_SOBEL = torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]]).expand(3, 1, 3, 3)

MODULES = {
    "mlp": (lambda: nn.Sequential(linear(), nn.GELU(), nn.Linear(8, 1)), ROWS),
    "no bias": (lambda: stack(lambda: nn.Linear(8, 8, bias=False)), ROWS),
    "layer norms": (lambda: stack(lambda: nn.Sequential(linear(), nn.LayerNorm(8))), ROWS),
    "norm without scale": (
        lambda: nn.Sequential(linear(), nn.LayerNorm(8, elementwise_affine=False)), ROWS),
    "rms norms": (lambda: stack(lambda: Module(rms_norm, weight=filled(1, 8))), ROWS),
    "group norm": (lambda: convolved(nn.GroupNorm(2, 4)), IMAGES),
    "instance norms": (
        lambda: convolved(nn.InstanceNorm2d(4), nn.ReLU(), nn.InstanceNorm2d(4, affine=True)),
        IMAGES),
    "batch norm": (lambda: convolved(nn.ReLU(), nn.BatchNorm2d(4)), IMAGES),
    "prelu": (lambda: convolved(nn.PReLU(), nn.Conv2d(4, 4, 1), nn.PReLU(4)), IMAGES),
    "upsampling": (
        lambda: convolved(nn.Upsample(scale_factor=2), nn.ConvTranspose2d(4, 2, 2), nn.ReLU6()),
        IMAGES),
    "lstm": (lambda: first(nn.LSTM(8, 6, 2, bidirectional=True, batch_first=True)), ROWS),
    "gru": (lambda: first(nn.GRU(8, 6, batch_first=True)), ROWS),
    "learned state": (
        lambda: Module(
            lambda m, x: m.rnn(x, m.start.expand(1, len(x), 6).contiguous())[0],
            rnn=nn.GRU(8, 6, batch_first=True), start=parameter(1, 1, 6)),
        ROWS),
    "encoder layer": (lambda: Module(lambda m, x: m.net(x), net=encoder_layer()), ROWS),
    "cloned layers": (
        lambda: Module(lambda m, x: m.net(x), net=nn.TransformerEncoder(encoder_layer(), 2)), ROWS),
    "shared matrix": (shared_matrix, ROWS),
    "state space": (
        lambda: Module(
            lambda m, x: m.fc(x) * torch.exp(-m.A_log.exp() * x.sigmoid()),
            fc=linear(), A_log=nn.Parameter(torch.arange(1.0, 9).log())),
        ROWS),
    "causal mask": (
        lambda: Module(causal, qkv=nn.Linear(8, 24), bias=torch.ones(5, 5).tril()), ROWS),
    "rotary": (lambda: Module(rotary, fc=linear(), inv_freq=100 ** -(torch.arange(4) / 4)), ROWS),
    "sinusoids": (
        lambda: Module(lambda m, x: m.fc(x + m.pe[: x.shape[1]]), fc=linear(), pe=sinusoids()),
        ROWS),
    "frozen positions": (
        lambda: Module(
            lambda m, x: m.fc(x + m.positions(torch.arange(x.shape[1]))),
            fc=linear(), positions=nn.Embedding.from_pretrained(sinusoids())),
        ROWS),
    "class token": (
        lambda: Module(
            with_class_token, patch=nn.Conv2d(3, 8, 4, 4), cls_token=parameter(1, 1, 8),
            pos_embed=parameter(1, 5, 8), norm=nn.LayerNorm(8)),
        IMAGES),
    "tied": (tied, TOKENS),
    "called twice": (
        lambda: Module(
            lambda m, x: m.norm(m.fc(m.norm(m.fc(x)))), fc=linear(), norm=nn.LayerNorm(8)),
        ROWS),
    "gate": (
        lambda: Module(lambda m, x: x + m.gamma * m.fc(x), fc=linear(), gamma=parameter(1)), ROWS),
    "zero gate": (
        lambda: Module(lambda m, x: x + m.alpha * m.fc(x), fc=linear(), alpha=filled(0, 1)), ROWS),
    "temperature": (
        lambda: Module(
            lambda m, x: m.fc(x) * m.logit_scale.exp(), fc=linear(), logit_scale=parameter()),
        ROWS),
    "layer scale": (
        lambda: stack(
            lambda: Module(lambda m, x: x + m.ls * m.fc(x), fc=linear(), ls=filled(1e-5, 8))),
        ROWS),
    "learned affine": (
        lambda: Module(
            lambda m, x: m.scale * m.conv(x) + m.shift,
            conv=nn.Conv2d(3, 4, 1), scale=parameter(1), shift=parameter(1)),
        IMAGES),
    "learned exponent": (
        lambda: Module(
            lambda m, x: m.conv(x).clamp(min=1e-6).pow(m.p).mean((2, 3)),
            conv=nn.Conv2d(3, 4, 1), p=nn.Parameter(torch.tensor([2.9173]))),
        IMAGES),
    "snake": (
        lambda: Module(
            lambda m, x: torch.sin(m.alpha * m.conv(x)) ** 2,
            conv=nn.Conv1d(1, 4, 3), alpha=parameter(1, 4, 1)),
        WAVES),
    "literals": (
        lambda: Module(
            lambda m, x: (m.fc(x) * 0.7978845608 + 0.044715) / math.sqrt(24) * 1.702 - math.log(7),
            fc=linear()),
        ROWS),
    "einsum": (
        lambda: Module(lambda m, x: torch.einsum("btd,hde->bhte", x, m.w), w=parameter(2, 8, 3)),
        ROWS),
    "spectrogram": (
        lambda: Module(
            spectrogram, basis=fourier_basis(), mel=mel_filters(), dct=cosine_transform(),
            head=linear()),
        WAVES),
    "window": (
        lambda: Module(
            lambda m, x: m.conv(x * m.w), conv=nn.Conv1d(1, 2, 3), w=torch.hamming_window(64)),
        WAVES),
    "blur and edges": (
        lambda: Module(
            lambda m, x: m.conv(
                functional.conv2d(functional.conv2d(x, m.k1, groups=3), m.k2, groups=3)),
            conv=nn.Conv2d(3, 2, 1), k1=gaussian_blur(), k2=_SOBEL.clone()),
        IMAGES),
    "input mean": (
        lambda: Module(
            lambda m, x: m.conv((x - m.a) / m.b),
            conv=nn.Conv2d(3, 2, 1), a=_COLOURS[0].clone(), b=_COLOURS[1].clone()),
        IMAGES),
    "measured mean": (
        lambda: Module(
            lambda m, x: m.fc((x - m.a) * m.b), fc=linear(), a=torch.randn(8), b=torch.rand(8)),
        ROWS),
    "bins": (bins, IMAGES),
    "priors": (priors, IMAGES),
    "bert": (
        lambda: transformer("BertForMaskedLM", "BertConfig", max_position_embeddings=9, **_SIZES),
        TOKENS),
    "gpt-2": (
        lambda: transformer(
            "GPT2LMHeadModel", "GPT2Config", n_embd=8, n_layer=2, n_head=2, n_positions=9),
        TOKENS),
    "llama": (lambda: transformer("LlamaForCausalLM", "LlamaConfig", **_SIZES), TOKENS),
}  # fmt: skip


def example(shape, batch):
    """Without token 0, which BERT gives no gradient, as no ONNX file can say."""
    shape = (batch, *shape[1:])
    return torch.randint(1, 20, shape) if len(shape) == 2 else torch.randn(shape)


def built(name, trained=False):
    """The module as it starts, or with every parameter moved a little, as training leaves it."""
    torch.manual_seed(0)
    module = MODULES[name][0]().eval()
    for weight in module.parameters():
        if trained and weight.requires_grad:
            weight.data += torch.randn_like(weight) * 0.02
    return module


def exported(module, *examples, dynamo=False):
    """The bytes of its ONNX file, at the fixed sizes of the examples."""
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            program = torch.onnx.export(module, examples, dynamo=True, verbose=False)
            return program.model_proto.SerializeToString()
        torch.onnx.export(module, examples, file := io.BytesIO(), dynamo=False, opset_version=17)
    return file.getvalue()
