"""The benchmark's tasks in PyTorch."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.from_transformers import MINILM, decoder_file
from benchmarks.program import ADAMW, SGD, Program, Step, Twin, in_rounds, labels_for


def _window(x: Any, pads: Any) -> Any:
    return 0 if pads is None else pads[: x.ndim - 2]


def _conv(
    x: Any, w: Any, b: Any = None, *, strides: Any, pads: Any, dilations: Any, group: int, **_: Any
) -> Any:
    return getattr(F, f"conv{x.ndim - 2}d")(x, w, b, strides, _window(x, pads), dilations, group)


def _conv_transpose(x: Any, w: Any, b: Any = None, *, strides: Any, pads: Any, **rest: Any) -> Any:
    return F.conv_transpose2d(x, w, b, strides, _window(x, pads), rest["output_padding"] or 0)


def _recurrent(function: Any, states: int) -> Callable[..., Any]:
    def run(x: Any, *weights: Any, **_: Any) -> Any:
        directions = len(weights) // 4
        zeros = x.new_zeros(directions, x.shape[1], weights[1].shape[1])
        initial = (zeros, zeros) if states == 2 else zeros
        y, *finals = function(x, initial, weights, True, 1, 0.0, True, directions == 2, False)
        return y.unflatten(2, (directions, -1)).transpose(1, 2), *finals

    return run


def _slice(x: Any, starts: Any, ends: Any, axes: Any, steps: Any) -> Any:
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, starts, ends, steps):
        index[axis] = slice(*bounds)
    return x[tuple(index)]


def _unsqueeze(x: Any, axes: Any) -> Any:
    for axis in axes:
        x = x.unsqueeze(axis)
    return x


OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "MatMul": operator.matmul,
    "Gemm": lambda x, w, b=None, **_: F.linear(x, w.T, b),
    "ReLU": F.relu,
    "CheckBounds": lambda ids, **_: ids,
    "Elu": F.elu,
    "Gelu": F.gelu,
    "ReLU6": F.relu6,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": lambda x, kernel_shape, strides, pads, **_: F.max_pool2d(
        x, kernel_shape, strides, _window(x, pads)
    ),
    "AveragePool": lambda x, kernel_shape, strides, pads, **_: F.avg_pool2d(
        x, kernel_shape, strides, _window(x, pads), count_include_pad=False
    ),
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    "Resize": lambda x, **_: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "BatchNorm": lambda x, scale, bias, mean, variance, epsilon, **_: F.batch_norm(
        x, mean, variance, scale, bias, True, 0.1, epsilon
    ),
    "LayerNorm": lambda x, scale, bias, epsilon, **_: F.layer_norm(
        x, scale.shape, scale, bias, epsilon
    ),
    "GroupNorm": lambda x, scale, bias, num_groups, **_: F.group_norm(x, num_groups, scale, bias),
    "InstanceNorm": lambda x, scale, bias, **_: F.instance_norm(x, None, None, scale, bias),
    "Attention": lambda q, k, v, mask, is_causal, **_: F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal
    ),
    "LSTM": _recurrent(torch.lstm, 2),
    "GRU": _recurrent(torch.gru, 1),
    "Gather": lambda table, ids, axis: F.embedding(ids, table),
    "Arange": lambda start, limit, delta: torch.arange(start, limit, delta),
    "ReduceMean": lambda x, axes, keepdims: x.mean(axes, keepdim=keepdims),
    "Flatten": lambda x, axis: x.reshape(x.shape[:axis].numel(), -1),
    "Reshape": lambda x, shape, **_: x.reshape([n or x.shape[i] for i, n in enumerate(shape)]),
    "Transpose": lambda x, perm: x.permute(perm or (1, 0)),
    "BroadcastTo": lambda x, shape: x.expand(shape),
    "Squeeze": lambda x, axes: x.squeeze(axes),
    "Unsqueeze": _unsqueeze,
    "Slice": _slice,
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "Pad": lambda x, pads, **_: F.pad(
        x, [pads[i + j] for i in range(x.ndim)[::-1] for j in (0, x.ndim)]
    ),
    "SoftmaxCrossEntropy": lambda x, labels, *_, **__: F.cross_entropy(x, labels),
}


Function = Callable[..., torch.Tensor]


def _tensor(array: np.ndarray, channels_last: bool = False) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    images = channels_last and tensor.ndim == 4
    return tensor.contiguous(memory_format=torch.channels_last) if images else tensor


def _program_loss(program: Program, channels_last: bool) -> tuple[Function, list[torch.Tensor]]:
    weights = {i: _tensor(w, channels_last).requires_grad_() for i, w in program.parameters.items()}
    values = weights | {i: _tensor(x, channels_last) for i, x in program.constants.items()}
    program.parameters.clear()  # Where a weight was copied, the original would count as memory.
    return lambda x: program.run(OPERATORS, values | {0: x}), [*weights.values()]


def _twin_network(twin: Twin) -> tuple[Function, list[torch.Tensor]]:
    """It stays in eval mode, which only turns dropout off."""
    from transformers import BertModel, LlamaForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    if twin.name == "decoder":
        decoder = LlamaForCausalLM.from_pretrained(decoder_file().parent)
        return lambda ids: decoder(ids).logits, [*decoder.parameters()]
    bert = BertModel.from_pretrained(MINILM, add_pooling_layer=False)
    W, b = (_tensor(array).requires_grad_() for array in twin.head)

    def classify(ids: torch.Tensor) -> torch.Tensor:
        vectors = bert(ids, attention_mask=ids != 0).last_hidden_state
        return F.linear(vectors.mean(1), W.T, b)

    return classify, [*bert.parameters(), W, b]


def _twin_loss(twin: Twin) -> tuple[Function, list[torch.Tensor]]:
    (net, parameters), labels = _twin_network(twin), _tensor(twin.labels)
    return lambda x: F.cross_entropy(net(x).flatten(0, -2), labels_for(x, labels)), parameters


def _configured(function: Function, compiled: bool, bfloat16: bool) -> Function:
    function = torch.compile(function) if compiled else function
    return torch.autocast("cpu", torch.bfloat16)(function) if bfloat16 else function


def training(
    given: Program | Twin,
    channels_last: bool = False,
    compiled: bool = False,
    bfloat16: bool = False,
) -> Step:
    if isinstance(given, Twin):
        loss_of, parameters = _twin_loss(given)
    else:
        loss_of, parameters = _program_loss(given, channels_last)
    forward = _configured(loss_of, compiled, bfloat16)
    settings = SGD if given.optimizer == "SGD" else ADAMW
    optimizer = getattr(torch.optim, given.optimizer)(parameters, **settings, fused=True)

    def step(x: torch.Tensor) -> float:
        loss = forward(x)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return in_rounds(step, [_tensor(x, channels_last) for x in given.batches])


def call(twin: Twin, compiled: bool = False, bfloat16: bool = False, **_: bool) -> Step:
    forward, x = _configured(_twin_network(twin)[0], compiled, bfloat16), _tensor(twin.batches[0])
    return torch.inference_mode()(lambda: forward(x).float().abs().mean().item())


def per_sample(program: Program, **_: bool) -> Step:
    """Only the biases' gradients are compared, since reading the rest would be most of the time."""
    weights = {i: _tensor(w) for i, w in program.parameters.items()}

    def loss(weights: dict[int, torch.Tensor], x: torch.Tensor, y: torch.Tensor) -> Any:
        return program.run(OPERATORS, weights | {0: x[None], 1: y[None]})

    run = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))
    x, y = _tensor(program.batches[0]), _tensor(program.constants[1])
    return lambda: sum(g.abs().mean().item() for g in run(weights, x, y).values() if g.ndim == 2)


def jacobian(program: Program, **_: bool) -> Step:
    weights, x = {i: _tensor(w) for i, w in program.parameters.items()}, _tensor(program.batches[0])
    del program.calls[-1]  # The loss.
    run = torch.func.jacrev(lambda x: program.run(OPERATORS, weights | {0: x}))
    return lambda: run(x).abs().mean().item()


def attention(qkv: np.ndarray, compiled: bool = False, bfloat16: bool = False, **_: bool) -> Step:
    def attend(*inputs: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(*inputs, is_causal=True).sum()

    def step(inputs: list[torch.Tensor]) -> float:
        return sum(g.abs().mean().item() for g in torch.autograd.grad(forward(*inputs), inputs))

    forward = _configured(attend, compiled, bfloat16)
    # What the library loads on first use is not attention's memory, so a short call comes first.
    step([_tensor(x[:, :, :64].copy()).requires_grad_() for x in qkv])
    whole = [_tensor(x).requires_grad_() for x in qkv]
    return lambda: step(whole)
