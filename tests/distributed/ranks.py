"""What the ranks of test_distributed.py run: `python -m tests.distributed.ranks FOLDER JOB...`."""

import os
import pickle
import signal
import sys
from pathlib import Path

import numpy as np

import singa_lite
from singa_lite import Parameter, Tensor, autograd, layer, model, opt
from singa_lite.data import DataLoader
from singa_lite.ir import devices

X = np.random.default_rng(0).standard_normal((19, 4), np.float32)
Y = X[:, :3].argmax(1)


class Net(model.Model):
    def __init__(self, method="backward_and_update", **options):
        self.body = layer.Sequential(
            layer.Linear(18),
            lambda x: x.tanh().reshape(-1, 3, 2, 3),
            layer.Conv2d(4, 2),
            layer.Flatten(),
            layer.Linear(3),
        )
        self.method, self.options = method, options

    def forward(self, x):
        return self.body(x)

    def train_one_batch(self, x, y):
        out = self.forward(x)
        loss = autograd.softmax_cross_entropy(out, y)
        getattr(self.optimizer, self.method)(loss, **self.options)
        return out, loss


def weights(net):
    return [t.numpy() for t in net.get_states().values()]


def fresh(make, inner, use_graph=False):
    """Each rank seeds itself differently, yet must start from the first one's weights."""
    optimizer = opt.DistOpt(inner)
    singa_lite.seed(optimizer.global_rank)
    net = make()
    net.set_optimizer(optimizer)
    net.compile([X], use_graph=use_graph)
    return net


def by_hand(use_graph, method="backward_and_update", **options):
    inner = opt.SGD(0.2, momentum=0.9, weight_decay=0.01, clip_norm=1.0)
    net = fresh(lambda: Net(method, threshold=8, **options), inner, use_graph)
    for _ in range(3):
        for x, y in DataLoader((X, Y), 6, shuffle=True):  # The last batch has one row.
            net(x, y)
    return weights(net)


def fitted(use_graph, imported=False, ready_batches=False):
    def make():
        if not imported:
            return Net()
        import onnx_io

        return onnx_io.load(onnx_io.to_onnx(Net(), [X]))

    net = fresh(make, opt.Adam(0.05, accumulate=2))
    data = ([(X[:11], Y[:11]), (X[11:], Y[11:])],) if ready_batches else (X, Y)
    history = net.fit(
        *data, loss=autograd.softmax_cross_entropy, epochs=2, batch_size=4, metrics=["accuracy"],
        validation_data=(X[:5], Y[:5]), use_graph=use_graph,
    )  # fmt: skip
    return [*weights(net), *map(np.array, history.values())]


def padded(use_graph):
    """The ranks have different numbers of real labels, and sometimes none at all."""
    net = fresh(Net, opt.SGD(0.2, 0.9, accumulate=2))
    labels = np.where(np.isin(np.arange(19), [0, 1, 2, 4, 5, 6, 7, 10]), -100, Y)
    history = net.fit(
        X, labels, loss=layer.SoftMaxCrossEntropy(ignore_index=-100), epochs=2, batch_size=4,
        shuffle=False, metrics={"f1": "f1", "whole": lambda scores, y: np.median(scores)},
        use_graph=use_graph,
    )  # fmt: skip
    return [*weights(net), *map(np.array, history.values())]


def own_backward():
    net = fresh(Net, opt.SGD())
    optimizer = opt.DistOpt(opt.SGD(params=net))
    optimizer.lr = 0.5
    for x, y in DataLoader((X, Y), 7):
        autograd.softmax_cross_entropy(net.forward(x), y).backward()
        optimizer.step()
    return weights(net)


def as_in_one_process(folder):
    """Results that must not depend on the number of ranks."""
    results = {"own backward": own_backward()}
    for mode, use_graph in ("eager", False), ("graph", True):
        sparse = "backward_and_sparse_update"
        results |= {
            f"{mode} dense": by_hand(use_graph),
            f"{mode} half": by_hand(use_graph, "backward_and_update_half", clipping=True),
            f"{mode} all above 0": by_hand(use_graph, sparse, spars=0),
            f"{mode} top 100%": by_hand(use_graph, sparse, spars=1, topK=True),
            f"{mode} fit": fitted(use_graph),
            f"{mode} fit padded": padded(use_graph),
            f"{mode} fit on batches": fitted(use_graph, ready_batches=True),
            f"{mode} fit imported": fitted(use_graph, imported=True),
        }
    return results


class Sums(model.Model):
    """Each of three parameters gets the gradient that the step is given for it, or none."""

    def __init__(self, method, **options):
        self.parts = [Parameter(np.ones(4, np.float32)) for _ in range(3)]
        self.method, self.options = method, options

    def forward(self, x):
        return x

    def train_one_batch(self, *gradients):
        loss = sum((p * g).sum() for p, g in zip(self.parts, gradients) if g is not None)
        getattr(self.optimizer, self.method)(loss, threshold=1, **self.options)


def variants(folder):
    rank, results = opt.DistOpt().global_rank, {}
    g = np.float32([[8, 3, 0, 0], [0, 0, 5, -12]][rank])

    def run(use_graph, gradients, method, weight_decay=0, **options):
        net = fresh(lambda: Sums(method, **options), opt.SGD(1, 0, 0, weight_decay), use_graph)
        for _ in range(4):
            net(*gradients)
        return [(1 - w).tolist() for w in weights(net)]

    for mode, graph in ("eager", False), ("graph", True):
        sparse, everywhere = "backward_and_sparse_update", [g, g, g]
        results[mode] = {
            "unused": run(graph, [g, g if rank else None, None], "backward_and_update", 1),
            "threshold": run(graph, everywhere, sparse, spars=8)[0],
            "forgetful": run(graph, everywhere, sparse, spars=8, corr=False)[0],
            "top": run(graph, everywhere, sparse, spars=0.25, topK=True)[0],
            "clipped": run(graph, everywhere, "backward_and_update_half", clipping=True,
                           clip_Value=4)[0],
            "partial": run(graph, everywhere, "backward_and_partial_update"),
        }  # fmt: skip
    return results


def facts(folder):
    optimizer = opt.DistOpt()
    singa_lite.seed(0)
    total, events = Tensor([optimizer.global_rank + 1]), []
    optimizer.all_reduce(total.data)
    optimizer.wait()
    mask = autograd.dropout(np.ones(64)).numpy() > 0

    net = fresh(lambda: Net(threshold=1), opt.SGD())
    net.body[0].W.register_hook(lambda g: events.append(optimizer.world._begun))
    before = optimizer.world._begun
    net(X, Y)
    return {
        "ranks": (optimizer.world_size, optimizer.global_rank, optimizer.local_rank),
        "threads": singa_lite.get_num_threads(),
        "total": total.item(),
        "mask": mask,
        "exchanges before the last gradient": events[0] - before,
    }


class Plain(opt.Optimizer):
    def updated(self, value, gradient, lr, slots):
        return value - lr * gradient


def late_plans(folder):
    """How many plans are still made once the steps have settled, with all the user's Python."""
    w, plans, make = Parameter(X[0]), [], devices.compile_graph
    optimizer = opt.DistOpt(Plain(lambda step: 0.1 / (1 + step), params=w))
    w.register_hook(lambda gradient: 2 * gradient)

    @singa_lite.jit
    def step(x):
        optimizer((x @ w).mean())
        (loss := (x @ w).mean()).backward()
        optimizer.step()
        optimizer.all_reduce(loss := loss.detach())
        return loss

    for _ in range(3):
        step(X)
    devices.compile_graph = lambda *given: plans.append(1) or make(*given)
    for _ in range(5):
        step(X)
    devices.compile_graph = make
    return len(plans), optimizer.step_counter.item()


def size(folder):
    return opt.DistOpt().world_size


def resumed(folder, *method):
    def fit(epochs, **options):
        def make():
            net = Net(*method)
            net.body.layers[1:1] = layer.BatchNorm(), layer.Dropout(0.5)
            return net

        net = fresh(make, opt.Adam(0.05))
        history = net.fit(X, Y, epochs=epochs, batch_size=12, **options)
        return [*weights(net), np.array(history["loss"])]

    whole = fit(3)
    fit(2, checkpoint=folder / "run")
    return whole, fit(3, checkpoint=folder / "run", resume=True, verbose=not method)


def resumed_sparse(folder):
    return resumed(folder, "backward_and_sparse_update")


def failing(folder, fail):
    net = fresh(Net, opt.SGD())

    def in_second_epoch(epoch, logs):
        if epoch == 1 and net.optimizer.global_rank == 1:
            fail()

    net.fit(X, Y, epochs=10**6, checkpoint=folder / "run", callbacks=[in_second_epoch])


def raises(folder):
    failing(folder, lambda: {}["no such key"])


def exits(folder):
    failing(folder, sys.exit)


def is_killed(folder):
    failing(folder, lambda: os.kill(os.getpid(), signal.SIGKILL))


IS_SECOND = "1" in map(os.environ.get, ("PMI_RANK", "PMI_ID", "OMPI_COMM_WORLD_RANK"))


def raises_before_mpi_starts(folder):
    if IS_SECOND:
        raise FileNotFoundError("no data here")


def exits_before_mpi_starts(folder):
    if IS_SECOND:
        os._exit(0)


def hangs_before_mpi_starts(folder):
    os.environ["SINGA_LITE_START_TIMEOUT"] = "0.5"
    if IS_SECOND:
        signal.pause()


def has_more_batches(folder):
    net = fresh(Net, opt.SGD())
    net.fit([(X, Y)] * (1 + net.optimizer.global_rank), use_graph=False)


def trains_other_parameters(folder):
    optimizer, a, b = opt.DistOpt(), Parameter([1.0]), Parameter([1.0, 2.0])
    optimizer(a.sum() + b.sum())
    optimizer((a if optimizer.global_rank else b).sum())


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = {job: globals()[job](folder) for job in sys.argv[2:]}
    (folder / f"{opt.DistOpt().global_rank}.pickle").write_bytes(pickle.dumps(results))
