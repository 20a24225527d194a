"""The forms of the data, the way through it, and resuming in the middle of it."""

import collections
import dataclasses
import itertools

import numpy as np
import pytest

from singa_lite import autograd, callbacks, layer, model, opt
from singa_lite.data import DataLoader
from singa_lite.errors import ArgumentError
from tests.checks import assert_close
from tests.training.test_fit import EAGER, ENTROPY, MODES, Net, X, Y, batches, states


class Unsized:
    def __iter__(self):
        return iter(batches(5))


@pytest.mark.parametrize("data", [batches(5), DataLoader((X, Y), 5), Unsized()])
@pytest.mark.parametrize(("steps", "want"), [(2, [10, 10, 7]), (9, [22, 22, 22])])
def test_steps_per_epoch_carries_on_through_the_data(data, steps, want):
    seen = []

    def rows(prediction, target):
        seen.extend(target)
        return len(target)

    options = {"epochs": 3, "steps_per_epoch": steps, "metrics": [rows], **EAGER}
    assert Net().fit(data, loss=ENTROPY, optimizer=opt.SGD(), **options)["rows"] == want
    assert seen == np.resize(Y, sum(want)).tolist()


@pytest.mark.parametrize(
    ("data", "steps", "use_graph"),
    [
        (lambda: (X, Y), None, False),
        (lambda: (X, Y), 4, False),
        (lambda: (X, Y), 4, True),
        (lambda: (DataLoader((X, Y), 5, shuffle=True, seed=3),), 2, False),
        (lambda: (Unsized(),), 4, False),
        (lambda: (itertools.cycle(batches(5)),), 4, False),
    ],
)
def test_resuming_is_exact_with_all_options_together(data, steps, use_graph, tmp_path):
    def fit(path, *stops):
        for seed, epochs in enumerate(stops):
            net = Net(seed)
            history = net.fit(
                *data(), loss=ENTROPY, epochs=epochs, batch_size=4, steps_per_epoch=steps,
                optimizer=opt.AdamW(0.3, accumulate=3, clip_norm=0.1), validation_data=(X, Y),
                callbacks=[callbacks.ReduceLROnPlateau(patience=1), callbacks.EarlyStopping()],
                metrics=["auc"], checkpoint=tmp_path / path, resume=True, use_graph=use_graph,
            )  # fmt: skip
        return history, states(net)

    (want_history, want), (history, got) = fit("whole", 4), fit("parts", 1, 2, 4)
    assert history == want_history
    assert_close(got, want, 0)


def test_a_best_checkpoint_outlasts_a_worse_run(tmp_path):
    def stage(*losses, **options):
        note = lambda epoch, logs: logs.update(loss=losses[epoch])  # noqa: E731
        best = callbacks.ModelCheckpoint(tmp_path / "best", save_best_only=True)
        options |= {"epochs": len(losses), "callbacks": [note, best], **EAGER}
        Net().fit(X, Y, loss=ENTROPY, optimizer=opt.SGD(), **options)
        return Net().load_states(tmp_path / "best")["history"]["loss"][-1]

    assert [stage(3, 2, 4), stage(5, 2.5), stage(np.nan, 1)] == [2, 2, 1]
    with pytest.raises(ArgumentError, match="different paths"):
        stage(0, checkpoint=tmp_path / "best")


@pytest.mark.parametrize("name", ["psnr", "val_mAP", "neg_log_loss", "accuracy_drop", "loss_scale"])
def test_an_unknown_direction_is_asked_for_before_any_training(name):
    net = Net()
    with pytest.raises(ArgumentError, match="mode='max'"):
        net.fit(X, Y, loss=ENTROPY, optimizer=opt.SGD(), callbacks=[callbacks.EarlyStopping(name)])
    assert net.optimizer.step_counter == 0


@MODES
def test_a_last_batch_of_one_trains(use_graph):
    def trained(rows):
        net, options = Net(), {"batch_size": 7, "shuffle": False, "use_graph": use_graph}
        net.fit(X[:rows], Y[:rows], loss=ENTROPY, optimizer=opt.SGD(), **options)
        return net

    without, net = trained(21), trained(22)
    assert not np.allclose(net.hidden.W, without.hidden.W)
    assert_close(net.norm.running_var, without.norm.running_var)


@MODES
@pytest.mark.parametrize("rate", [4, np.array(4), np.float32(4)])
def test_a_scalar_input_goes_to_every_batch(rate, use_graph):
    class Scaled(model.Sequential):
        def forward(self, x, rate, mask):
            return super().forward(x / rate), rate

    net, options = Scaled(layer.Linear(3)), {"batch_size": 2, "use_graph": use_graph}
    inputs = {"rate": rate, "x": X, "mask": None}
    loss = lambda out, y: ENTROPY(out[0], y)  # noqa: E731
    net.fit(inputs, Y, loss=loss, optimizer=opt.SGD(), validation_split=0.2, **options)
    scores, same_rate = net.predict((X, rate, None), **options)
    assert_close(scores, net[0](X / 4))
    assert same_rate == 4


@dataclasses.dataclass(frozen=True)
class Record:
    a: np.ndarray
    b: np.ndarray


@MODES
@pytest.mark.parametrize("kind", [Record, collections.namedtuple("Named", "a b")])
def test_records_serve_as_inputs_targets_and_outputs(kind, use_graph):
    class Whole(model.Sequential):
        def forward(self, pair):
            return kind(super().forward(pair.a - pair.b), pair.a)

    def loss(out, target):
        return ENTROPY(out.a, target.a) + autograd.mse_loss(out.b, target.b)

    net, options = Whole(layer.Linear(3)), {"batch_size": 2, "use_graph": use_graph}
    net.fit(kind(X, 2 * X), kind(Y, X), loss=loss, optimizer=opt.SGD(), **options)
    examples = DataLoader([(kind(x, 2 * x), 0) for x in X], 2)
    for data in kind(X, 2 * X), examples:
        got = net.predict(data, **options)
        assert type(got) is kind
        assert_close([got.a, got.b], [net[0](-X), X])
