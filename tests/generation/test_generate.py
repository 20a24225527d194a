"""`generate` on native models."""

import copy
import gc
import itertools
import pickle
import weakref

import numpy as np
import pytest

import singa_lite
from singa_lite import Tensor, generation, layer, model, models, opt
from singa_lite.errors import ArgumentError, DTypeError, ShapeError
from singa_lite.generation import slots
from tests.checks import assert_close
from tests.generation.decoders import PROMPTS, VOCABULARY, TinyDecoder, greedy, new_tokens


@pytest.fixture
def net():
    return TinyDecoder()


def test_compiled_passes_follow_weights_adapters_and_hooks(net):
    def check():
        tokens = new_tokens(net, PROMPTS, 8)
        assert tokens == [greedy(net, prompt, 8) for prompt in PROMPTS]
        return tokens

    first = check()
    passes = net._passes._compiled
    assert check() == first and net._passes._compiled is passes  # Nothing was compiled again.
    net.head.W.set_value(-net.head.W.numpy())
    assert check() != first
    rows = []
    with net.head.register_forward_hook(lambda _, args, y: rows.append(len(y))):
        new_tokens(net, PROMPTS, 3)
    assert rows == [4, 4, 4]
    before = check()
    net.head = layer.Linear(8, VOCABULARY)
    assert check() != before
    for twin in copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
        assert new_tokens(twin, PROMPTS, 8, use_graph=False) == check()


def test_a_stream_keeps_its_weights_while_the_model_trains(net):
    want, optimizer = new_tokens(net, PROMPTS[:1], 12)[0], opt.SGD(5.0)
    step = singa_lite.jit(lambda ids: optimizer((net.forward(ids) ** 2).mean()))
    stream = net.stream(PROMPTS[:1], 12, 0)
    tokens = [next(stream).item() for _ in range(4)]
    step(np.array(PROMPTS[:1]))
    assert tokens + [x.item() for x in stream] == want
    assert new_tokens(net, PROMPTS[:1], 12)[0] == greedy(net, PROMPTS[0], 12) != want


@pytest.mark.parametrize("change", [layer.quantize, layer.merge_lora])
def test_passes_do_not_keep_a_replaced_weight(net, change):
    layer.add_lora(net, "head", rank=1)
    new_tokens(net, PROMPTS, 1)
    old = weakref.ref(net.head.W.held)
    change(net.head)
    gc.collect()
    assert old() is None


def test_each_token_is_read_once_and_the_cache_grows(net, monkeypatch):
    monkeypatch.setattr(slots, "_USUAL_CAPACITY", 1)
    want, rows = greedy(net, PROMPTS[0], 30), []
    net.blocks[0].register_forward_hook(lambda _, args, y: rows.append(y.shape[1]))
    assert new_tokens(net, PROMPTS[:1], 30, use_graph=False) == [want]
    assert rows == [5] + [1] * 29


@pytest.mark.parametrize("make", [TinyDecoder, lambda: models.LSTMLanguageModel(VOCABULARY, 4, 4)])
@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 3.0}, {"beams": 3}], ids=str)
def test_a_prompt_gets_the_same_text_in_a_batch_as_alone(make, options):
    net, options = make(), {**options, "use_graph": False}
    alone = [new_tokens(net, [prompt], 4, **options)[0] for prompt in PROMPTS]
    assert new_tokens(net, PROMPTS, 4, **options) == alone
    on_the_right = np.array([prompt + [-1] * (6 - len(prompt)) for prompt in PROMPTS])
    assert new_tokens(net, on_the_right, 4, mask=on_the_right >= 0, **options) == alone


def test_an_lstm_carries_its_state():
    net, rows = models.LSTMLanguageModel(VOCABULARY, 4, 4), []
    want = greedy(net, PROMPTS[0], 6)
    net.embedding.register_forward_hook(lambda _, args, y: rows.append(y.shape[1]))
    assert new_tokens(net, PROMPTS[:1], 6, use_graph=False) == [want]
    assert rows == [5] + [1] * 5


def test_texts_end_at_their_stop_tokens(net):
    free = new_tokens(net, PROMPTS, 12, use_graph=False)
    stops = [row[2] for row in free]
    net.generation_config = {"eos_token_id": stops, "pad_token_id": 99}
    ends = [1 + next(i for i, token in enumerate(row) if token in stops) for row in free]
    want = [row[:end] + [99] * (max(ends) - end) for row, end in zip(free, ends)]
    result = net.generate(PROMPTS, 12, 0, use_graph=False).numpy()
    assert result[1, :5].tolist() == [99, 99, 99, 9, 2] and result[:, 5:].tolist() == want
    assert new_tokens(net, PROMPTS, 12, stop_tokens=(), use_graph=False) == free


def test_streams_are_lazy_and_apart(net):
    streams = [net.stream([prompt], 5, 0, use_graph=False) for prompt in PROMPTS[:2]]
    steps = [[x.item() for x in step] for step in zip(*streams)]
    assert np.transpose(steps).tolist() == [greedy(net, prompt, 5) for prompt in PROMPTS[:2]]
    next(net.stream(PROMPTS, 5, use_graph=False))
    assert net.training and singa_lite.autograd.is_grad_enabled()


def test_the_context_is_a_limit_unless_the_model_slides(net):
    with pytest.raises(ShapeError, match="at most 40 tokens, and the prompt has 41"):
        net.generate([[1] * 41], 1)
    with pytest.raises(ShapeError, match="count may be at most 3, not 4"):
        net.stream([[1] * 38], 4)
    assert net.generate([[1] * 38], 3, use_graph=False).shape == (1, 41)
    net.max_length, net.slides = 6, True
    want = [greedy(net, prompt, 8, window=6) for prompt in PROMPTS]
    assert new_tokens(net, PROMPTS, 8, use_graph=False) == want


def test_a_subclass_that_makes_its_own_logits_is_obeyed():
    class Contrary(TinyDecoder):
        def next_logits(self, ids):
            return Tensor(np.eye(VOCABULARY)[[5] * len(ids)])

    class Shifted(models.LSTMLanguageModel):
        def forward(self, ids):
            return super().forward(ids) + 100 * Tensor(np.eye(VOCABULARY, dtype="f")[5])

    for net in Contrary(), Shifted(VOCABULARY, 4, 4):
        assert new_tokens(net, PROMPTS[:2], 2) == [[5, 5], [5, 5]]


def test_a_beam_search_that_is_wide_enough_finds_the_likeliest_text(net):
    texts = np.array([[7, *pair] for pair in itertools.product(range(VOCABULARY), repeat=2)])
    log_probs = np.log(net.forward(Tensor(texts[:, :2])).softmax(-1).numpy())
    totals = np.take_along_axis(log_probs, texts[:, 1:, None], 2).sum((1, 2))
    found = net.generate([[7]], 2, beams=VOCABULARY + 2, use_graph=False)
    assert found.tolist() == [texts[totals.argmax()].tolist()]


class Fixed(model.Model, generation.Generative):
    """Four tokens, far apart in a vocabulary that has several blocks."""

    TOKENS = np.array([3, 255, 256, 700])

    def next_logits(self, ids):
        logits = np.full((len(ids), 701), -np.inf, np.float32)
        logits[:, self.TOKENS] = np.log([0.1, 0.4, 0.3, 0.2])
        return Tensor(logits)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 4, 3, 2]),
        ({"temperature": 0.5}, [1, 16, 9, 4]),
        ({"temperature": 1e-60}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0, 4, 3, 2]),
        ({"top_p": 0.75}, [0, 4, 3, 2]),
        ({"top_p": 0.75, "top_k": 3}, [0, 4, 3, 0]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"repetition_penalty": 2.0}, [1, 1.6, 3, 2]),
    ],
    ids=str,
)
def test_draws_follow_the_distribution(options, weights):
    drawn = Fixed().generate(np.full((1500, 1), 255), 1, **options).numpy()[:, 1]
    counts = np.bincount(drawn, minlength=701)[Fixed.TOKENS]
    assert counts.sum() == 1500 and [*(counts > 0)] == [weight > 0 for weight in weights]
    assert np.abs(counts / 1500 - np.divide(weights, sum(weights))).max() < 0.04


def test_a_seed_repeats_the_draws():
    def drawn(seed):
        singa_lite.seed(seed)
        return Fixed().generate([[0]], 20).tolist()

    assert drawn(1) == drawn(1) != drawn(2)


def test_no_tokens_are_asked_for(net):
    for beams in 1, 2:
        assert_close(net.generate([[1, 2]], 0, beams=beams), np.array([[1, 2]]))


@pytest.mark.parametrize(
    ("ids", "options", "error", "message"),
    [
        ([1, 2], {}, ShapeError, r"\(batch, 1 or more\)"),
        ([[]], {}, ShapeError, r"\(batch, 1 or more\)"),
        ([[1], []], {}, ShapeError, "Prompt 1 is empty"),
        ([[1.5]], {}, DTypeError, "whole numbers"),
        ("a text", {}, DTypeError, "token ids"),
        ([[VOCABULARY]], {"use_graph": False}, IndexError, str(VOCABULARY)),
        ([[1]], {"mask": [1]}, ShapeError, "mask"),
        ([[1]], {"count": -1}, ArgumentError, "count"),
        ([[1]], {"temperature": -1}, ArgumentError, "temperature"),
        ([[1]], {"top_p": 0}, ArgumentError, "top_p"),
        ([[1]], {"repetition_penalty": 0}, ArgumentError, "repetition_penalty"),
        ([[1]], {"beams": 0}, ArgumentError, "beams"),
        ([[1]], {"beams": 2, "top_k": 5}, ArgumentError, "draws nothing"),
        ([[1]], {"language": "en"}, ArgumentError, "encoder-decoder"),
    ],
)
def test_bad_arguments(net, ids, options, error, message):
    with pytest.raises(error, match=message):
        net.generate(ids, **{"count": 2, **options})
