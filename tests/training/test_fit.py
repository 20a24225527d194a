"""`fit`, `evaluate` and `predict`, with their callbacks and metrics."""

import io
import itertools
import pickle
import sys

import numpy as np
import pytest

import onnx_io
import singa_lite
from singa_lite import Parameter, autograd, layer, model, opt
from singa_lite.data import DataLoader
from singa_lite.errors import (
    ArgumentError,
    BoundsError,
    NonFiniteError,
    ShapeError,
    StateError,
)
from singa_lite.training import callbacks, metrics
from tests.checks import assert_close

MODES = pytest.mark.parametrize("use_graph", [False, True], ids=["eager", "graph"])
X = np.random.default_rng(0).standard_normal((22, 4))
Y = X[:, :3].argmax(1)
ENTROPY = autograd.softmax_cross_entropy
EAGER = {"use_graph": False}


class Net(model.Model):
    def __init__(self, seed=0):
        singa_lite.seed(seed)
        self.hidden, self.norm = layer.Linear(6, bias=False), layer.BatchNorm()
        self.drop, self.out = layer.Dropout(0.25), layer.Linear(3)

    def forward(self, x):
        return self.out(self.drop(autograd.relu(self.norm(self.hidden(x)))))


class Stepping(Net):
    def train_one_batch(self, x, y):
        out = self.forward(x)
        loss = ENTROPY(out, y)
        self.optimizer.backward_and_update(loss)
        return out, loss


class Pair(model.Model):
    def __init__(self):
        self.w = Parameter(np.zeros(4, np.float32))

    def forward(self, a, b):
        return (a - b) @ self.w


def states(net):
    return [t.numpy() for t in net.get_states().values()]


def batches(size=8):
    return [(X[i : i + size], Y[i : i + size]) for i in range(0, len(X), size)]


@MODES
@pytest.mark.parametrize("make", [Net, Stepping])
def test_fit_equals_a_loop_written_by_hand(make, use_graph):
    by_hand, losses = Stepping(), []
    by_hand.set_optimizer(opt.Adam(0.05))
    for _ in range(2):
        losses.append(sum(by_hand(x, y)[1].item() * len(x) for x, y in batches()) / len(X))
    want = by_hand.eval()(X)

    net = make()
    history = net.fit(
        X, Y, loss=ENTROPY if make is Net else None, optimizer=opt.Adam(0.05), epochs=2,
        batch_size=8, shuffle=False, validation_data=(X, Y), metrics=["accuracy"],
        use_graph=use_graph,
    )  # fmt: skip
    assert_close(states(net), states(by_hand))
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert history["loss"] == pytest.approx(losses, 1e-5)
    figures = {"loss": ENTROPY(want, Y).item(), "accuracy": (want.numpy().argmax(1) == Y).mean()}
    assert {name: history[f"val_{name}"][-1] for name in figures} == pytest.approx(figures, 1e-5)
    assert net.evaluate(X, Y, batch_size=8, use_graph=use_graph) == pytest.approx(figures, 1e-5)
    assert_close(net.predict(X, batch_size=8, use_graph=use_graph), want)
    assert_close(states(net), states(by_hand))


class Examples:
    def __len__(self):
        return len(X)

    def __getitem__(self, i):
        return X[i], Y[i]


@pytest.mark.parametrize(
    "data",
    [
        lambda: (X.tolist(), Y.tolist()),
        lambda: (list(X), Y[:, None]),
        lambda: ([X], np.eye(3)[Y]),
        lambda: (singa_lite.Tensor(X), singa_lite.Tensor(Y)),
        lambda: ((X, Y),),
        lambda: ({"x": X}, Y),
        lambda: (Examples(),),
        lambda: (DataLoader(Examples(), 8),),
        lambda: (batches(),),
        lambda: (map(list, batches()),),
    ],
)
def test_every_form_of_data_trains_alike(data):
    def trained(*data):
        net = Net()
        net.fit(*data, loss=ENTROPY, optimizer=opt.SGD(), batch_size=8, shuffle=False, **EAGER)
        return states(net)

    assert_close(trained(*data()), trained(X, Y))


@MODES
def test_several_inputs(use_graph):
    a, b, y = X, X[::-1], (X - X[::-1]) @ np.arange(4)
    net, options = Pair(), {"use_graph": use_graph}
    net.fit([a, b], y, loss=autograd.mse_loss, optimizer=opt.SGD(0.2), epochs=40, **options)
    assert_close(net.w, np.arange(4), 1e-2)
    want = net(a, b)
    for inputs in (a, b), [a, b], {"b": b, "a": a}, [(a, b)], [(a, b, y)], [((a, b), y)]:
        assert_close(net.predict(inputs, **options), want)
    for data in ({"b": b, "a": a}, y), ([(a, b, y)],), ([({"b": b, "a": a}, y)],):
        assert net.evaluate(*data, **options)["loss"] < 1e-2


def test_predict_drops_targets_and_keeps_the_form_of_the_outputs():
    class Two(model.Model):
        def forward(self, x):
            return x + 1, {"sum": x.sum(1)}

    class Cut(model.Model):
        def forward(self, x):
            return x[:3]

    for data in X, [x for x, _ in batches()], DataLoader((X, Y), 5):
        plus_one, named = Two().predict(data, batch_size=8, **EAGER)
        assert_close([plus_one, named["sum"]], [X + 1, X.sum(1)])
    assert Two().predict(X[:0], **EAGER)[0].shape == (0, 4)
    with pytest.raises(ShapeError, match=r"a batch of 4 must give \(4,\), but gave \(3,\)"):
        Cut().predict(list(X), **EAGER)


def test_predict_will_not_guess_whether_an_item_is_a_target():
    class Masked(model.Model):
        def forward(self, x, mask=None):
            return x

    with pytest.raises(ArgumentError, match="an input or a target"):
        Masked().predict(batches())


@MODES
def test_an_imported_model_fits(use_graph):
    net = onnx_io.load(onnx_io.to_onnx(Net(), [X.astype(np.float32)]))
    history = net.fit(X, Y, loss=ENTROPY, optimizer=opt.Adam(0.05), epochs=8, use_graph=use_graph)
    assert history["loss"][-1] < 0.7 * history["loss"][0] and not net.training
    assert_close(net.predict(DataLoader((X, Y), 8), use_graph=use_graph), net(X))


def test_each_layer_gets_its_mode_back():
    net = Net()
    net.drop.eval()
    net.fit(X, Y, loss=lambda out, y: ENTROPY(out, y), optimizer=opt.SGD(), **EAGER)
    net.evaluate(X, Y, **EAGER)
    with pytest.raises(ShapeError):
        net.predict(X[:, :2], **EAGER)
    assert (net.training, net.norm.training, net.drop.training) == (True, True, False)
    assert_close(states(pickle.loads(pickle.dumps(net))), states(net), 0)


def test_shuffling_follows_the_seed_and_validation_split_takes_the_last_rows():
    def history(seed):
        net = Net()
        net.compile([X])
        singa_lite.seed(seed)
        options = {"batch_size": 8, "validation_split": 0.25, "epochs": 2, **EAGER}
        result = net.fit(X, Y, loss=ENTROPY, optimizer=opt.SGD(), **options)
        assert result["val_loss"][-1] == net.evaluate(X[16:], Y[16:], **EAGER)["loss"]
        return result

    assert history(1) == history(1) != history(2)


@MODES
def test_a_value_that_a_callback_changes_takes_effect(use_graph):
    net, scale, seen = Pair(), {"loss": 1.0}, []

    class Recorder(callbacks.Callback):
        def on_epoch_begin(self, epoch):
            scale["loss"] = 10.0**epoch

        def on_batch_end(self, batch, logs):
            seen.append((batch, logs["loss"]))

    history = net.fit(
        itertools.repeat((X, X, Y)), loss=lambda out, y: (out.sum() + 1) * scale["loss"],
        optimizer=opt.SGD(), epochs=2, steps_per_epoch=4, use_graph=use_graph,
        callbacks=[Recorder(), lambda epoch, logs: logs.update(twice=2 * epoch)],
    )  # fmt: skip
    assert seen == [(batch, loss) for loss in (1, 10) for batch in range(4)]
    assert history == {"loss": [1, 10], "twice": [0, 2]}


def scripted(*figures):
    return lambda epoch, logs: logs.update(score=figures[epoch])


def test_early_stopping_and_best_checkpoint_keep_the_best_epoch(tmp_path):
    net, weights = Net(), []
    watchers = [
        scripted(3, 1, 2, 0.95, 0, 0),
        lambda epoch, logs: weights.append(states(net)),
        callbacks.EarlyStopping("score", patience=2, min_delta=0.1, mode="min"),
        callbacks.ModelCheckpoint(tmp_path / "{best}-{epoch:1d}", "score", True, mode="min"),
    ]
    options = {"loss": ENTROPY, "optimizer": opt.SGD(), "epochs": 6, **EAGER}
    assert net.fit(X, Y, callbacks=watchers, **options)["score"] == [3, 1, 2, 0.95]
    assert_close(states(net), weights[1], 0)
    assert sorted(p.name for p in tmp_path.iterdir()) == ["{best}-1", "{best}-2", "{best}-4"]

    resumed = Net()
    history = resumed.fit(
        X, Y, callbacks=watchers[2:3], checkpoint=tmp_path / "{best}-4", resume=True, **options
    )
    assert len(history["loss"]) == 4
    assert_close(states(resumed), weights[1], 0)


def test_a_plateau_lowers_the_rate():
    optimizer, rates = opt.SGD(0.5), []
    watchers = [
        scripted(1, 2, 2, 2, 3, 3),
        callbacks.ReduceLROnPlateau("score", 0.5, patience=2, mode="max"),
        lambda epoch, logs: rates.append(optimizer.lr),
    ]
    Net().fit(X, Y, loss=ENTROPY, optimizer=optimizer, epochs=6, callbacks=watchers, **EAGER)
    assert rates == [0.5, 0.5, 0.5, 0.25, 0.25, 0.25]


@MODES
@pytest.mark.parametrize("make", [Net, Stepping])
@pytest.mark.parametrize("good_batches", [0, 1, 4])
def test_a_loss_that_is_not_finite_keeps_the_last_good_weights(make, good_batches, use_graph):
    def fit(net, data):
        loss = ENTROPY if make is Net else None
        net.fit(data, loss=loss, optimizer=opt.Adam(0.1), use_graph=use_graph)

    good, want = [(X, Y)] * good_batches, make()
    fit(want, good) if good else want.compile([X])
    net = make()
    net.compile([X])
    with pytest.raises(NonFiniteError, match=f"loss became NaN .* batch {good_batches + 1} of"):
        fit(net, [*good, (X * np.nan, Y), (X, Y)])
    assert_close(states(net), states(want), 0)
    assert net.optimizer.step_counter == good_batches
    assert np.isfinite(net.fit(X, Y, use_graph=use_graph)["loss"]).all()


@MODES
def test_a_first_batch_that_is_not_finite_spoils_no_statistic(use_graph):
    net = Net()
    with pytest.raises(NonFiniteError):
        net.fit(X * np.inf, Y, loss=ENTROPY, optimizer=opt.SGD(), use_graph=use_graph)
    assert np.isfinite(net.predict(X, **EAGER)).all()


@MODES
def test_a_finite_loss_with_an_infinite_gradient_stops_too(use_graph):
    net, options = Pair(), {"optimizer": opt.SGD(), "use_graph": use_graph}
    with pytest.raises(NonFiniteError, match="A gradient became"):
        net.fit((X, 2 * X), Y, loss=lambda out, y: (out * out).sum().sqrt(), **options)
    assert not net.w.numpy().any() and net.w.grad is None


def test_checking_each_step_copies_no_weights():
    def copies(train):
        net = Stepping()
        net.set_optimizer(opt.Adam())
        net.compile([X], use_graph=True)
        with autograd.profile() as profile:
            train(net)
        assert profile.rows["[matmul]"].calls
        return profile.rows["[copy]"].calls

    assert copies(lambda net: net.fit(X, Y)) <= copies(lambda net: net(X, Y))


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_progress_shows_on_a_terminal_only(capsys, monkeypatch):
    net, options = Net(), {"loss": ENTROPY, "optimizer": opt.SGD(), **EAGER}
    net.fit(X, Y, **options)
    assert capsys.readouterr() == ("", "")
    net.fit(X, Y, verbose=True, **options)
    out, err = capsys.readouterr()
    assert out.startswith("Epoch 1/1  loss ") and out.count("\n") == 1 and not err
    monkeypatch.setattr(sys, "stderr", Terminal())
    net.fit(X, Y, verbose=False, **options)
    assert not sys.stderr.getvalue()
    net.fit(X, Y, **options)
    assert "0/1" in sys.stderr.getvalue() and "loss" in capsys.readouterr().out


def test_history_plots_a_panel_per_metric(tmp_path):
    pytest.importorskip("matplotlib")
    history = Net().fit(
        X, Y, loss=ENTROPY, optimizer=opt.SGD(), epochs=2, validation_data=batches(),
        metrics={"$hits^$": "accuracy"}, **EAGER,
    )  # fmt: skip
    loss, hits = history.plot(tmp_path / "history.png").axes
    assert [list(line.get_ydata()) for line in loss.lines] == [history["loss"], history["val_loss"]]
    assert hits.get_title() == "$hits^$"
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")


def test_metrics():
    scores = np.array([[3.0, 2, 1], [1, 2, 3], [1, 3, 2], [3, 1, 2]])
    labels = np.array([0, 1, 1, 1])
    for target in labels, labels[:, None], np.eye(3)[labels]:
        assert metrics.accuracy(scores, target) == 0.5
        assert metrics.top_k_accuracy(scores, target, k=2) == 0.75
    assert metrics.binary_accuracy(scores[:, :1] - 2, labels) == 0.25
    assert (metrics.mae(scores[:, :1], labels), metrics.mse(scores[:, 0], labels)) == (1.25, 3.25)
    with pytest.raises(ShapeError, match="binary_accuracy"):
        metrics.accuracy(scores[:, :1], labels)
    assert metrics.accuracy(scores.reshape(2, 2, 3).tolist(), [[0, -100], [1, -100]]) == 1


@pytest.mark.parametrize(("name", "epochs"), [("val_AUC", 4), ("mIoU", 4), ("dice_loss", 2)])
def test_a_figures_name_says_which_way_is_better(name, epochs):
    watchers = [lambda epoch, logs: logs.update({name: epoch}), callbacks.EarlyStopping(name, 1)]
    history = Net().fit(X, Y, loss=ENTROPY, optimizer=opt.SGD(), epochs=4, callbacks=watchers)
    assert len(history[name]) == epochs


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        ((X, Y), {"loss": None}, ArgumentError, "needs a loss"),
        ((X, Y), {"loss": "mse"}, ArgumentError, "must be a function"),
        ((X, Y), {"loss": lambda out, y: out}, ShapeError, "one element"),
        ((X, Y), {"optimizer": None}, StateError, "no optimizer"),
        ((X, Y), {"metrics": ["acc"]}, ArgumentError, "none of"),
        ((X, Y), {"metrics": [lambda a, b: 0, lambda a, b: 1]}, ArgumentError, "as a dict"),
        ((X, Y), {"callbacks": [callbacks.EarlyStopping("val_mae")]}, ArgumentError, "monitors"),
        ((X, Y), {"callbacks": [callbacks.EarlyStopping]}, ArgumentError, "A callback is"),
        ((X, Y), {"validation_split": 0.001}, ArgumentError, "leaves one part"),
        ((X, Y), {"resume": True}, ArgumentError, "needs the `checkpoint`"),
        ((X, Y), {"checkpoint": "no/such/folder"}, FileNotFoundError, "does not exist"),
        ((X, Y + 1), {}, BoundsError, "labels"),
        ((X, Y[:5]), {}, ShapeError, r"\[22, 5\] rows"),
        ((X,), {}, ArgumentError, "needs targets"),
        ((X[:0], Y[:0]), {}, ArgumentError, "no examples"),
        ((DataLoader(X), Y), {}, ArgumentError, "leave out `y`"),
        ((iter(batches()),), {"epochs": 2}, ArgumentError, "spent after one epoch"),
    ],
)
def test_mistakes_are_named(data, options, error, message):
    with pytest.raises(error, match=message):
        Net().fit(*data, **{"loss": ENTROPY, "optimizer": opt.SGD(), **EAGER, **options})


def test_a_step_may_bring_its_own_optimizers():
    class Own(Pair):
        def train_one_batch(self, a, b):
            loss = ((self.forward(a, b) - 1) ** 2).mean()
            self.own(loss)
            return loss

    net = Own()
    net.own = opt.SGD()
    first, second = net.fit((X, X[::-1] - 1), epochs=2, **EAGER)["loss"]
    assert first == 1 and second < 1


def test_summary_lists_layers_shapes_and_counts_and_changes_nothing(capsys):
    net = Net()
    with pytest.raises(StateError, match="first call"):
        net.summary()
    net.summary([X])
    before = capsys.readouterr().out
    assert [line.split() for line in before.splitlines()[:4]] == [
        ["Name", "Type", "Shape", "Parameters"],
        ["(model)", "Net", "(22,", "3)", "57"],
        ["hidden", "Linear", "(22,", "6)", "24"],
        ["hidden.W", "float32", "(4,", "6)", "24"],
    ]
    assert before.endswith("57 parameters (0.0 MB), 57 of them trainable\n")
    net.summary()
    assert capsys.readouterr().out == before
    assert net.training and not net.norm.running_mean.numpy().any()

    net.hidden.W.requires_grad = False
    net.extra = {"\x1b[2J": Parameter([1.0])}
    net.summary()
    after = capsys.readouterr().out
    assert "frozen" in after and "34 of them" in after and "\x1b" not in after


def test_summary_of_an_imported_model(capsys):
    onnx_io.load(onnx_io.to_onnx(Pair(), [X, X])).summary()
    assert "4 parameters" in capsys.readouterr().out
