import struct
from collections import defaultdict

import numpy as np
import pytest

from singa_lite import autograd, callbacks, layer, model, opt

event_pb2 = pytest.importorskip("tensorboardX.proto.event_pb2")
X = np.random.default_rng(0).standard_normal((8, 3), "f")


def curves(folder):
    """A record is its length, a checksum of that, an event, and a checksum of the event."""
    found = defaultdict(dict)
    for path in sorted(folder.glob("*tfevents*")):
        rest = path.read_bytes()
        while rest:
            (length,) = struct.unpack("<Q", rest[:8])
            event, rest = event_pb2.Event.FromString(rest[12 : 12 + length]), rest[16 + length :]
            for value in event.summary.value:
                found[value.tag][event.step] = value.simple_value
    return found


def fit(*listeners, **options):
    net, given = model.Sequential(layer.Linear(3)), {"batch_size": 4, "validation_data": (X, X)}
    loss, sgd = autograd.mse_loss, opt.SGD(0.25)
    return net.fit(X, X, loss=loss, optimizer=sgd, callbacks=listeners, **given, **options)


def test_a_resumed_run_carries_on_the_curves(tmp_path):
    for epochs in 2, 3:
        board = callbacks.TensorBoard(tmp_path / "runs/a", per_batch=True)
        history = fit(board, epochs=epochs, checkpoint=tmp_path / "c", resume=True)
    written = curves(tmp_path / "runs/a")
    for name in "loss", "val_loss":
        assert written[name] == pytest.approx(dict(enumerate(history[name], 1)))
    assert written["optimizer/lr"] == {1: 0.25, 2: 0.25, 3: 0.25}
    assert list(written["batch/loss"]) == [1, 2, 3, 4, 5, 6]


def test_what_came_before_an_error_is_on_disk(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(callbacks.TensorBoard(tmp_path), lambda epoch, logs: 1 / (1 - epoch), epochs=5)
    assert list(curves(tmp_path)["loss"]) == [1, 2] and "batch/loss" not in curves(tmp_path)
