"""Graph mode follows the Python objects that a function reads and writes."""

import collections
import dataclasses
import functools
import types

import numpy as np
import pytest

from singa_lite import Parameter, Tensor, autograd, jit, layer, model, opt, tensor
from singa_lite.training import callbacks
from tests.checks import assert_close


@dataclasses.dataclass(slots=True)
class Slotted:
    factor: float = 1.0


def settings_class(*bases):
    return type("Settings", bases, {"factor": 1.0})


def settings_module():
    module = types.ModuleType("settings")
    module.factor = 1.0
    return module


def by_attribute(holder, x):
    return x * holder.factor


def triple(holder):
    holder.factor = 3.0


def nested(thing, *names, make=types.SimpleNamespace):
    for name in names:
        setattr(holder := make(), name, thing)
        thing = holder
    return thing


def closing_over_a_setting():
    box = [1.0]

    class Settings:
        factor = property(lambda self: box[0], lambda self, value: box.__setitem__(0, value))

    return Settings()


HOLDERS = {
    "slots": (Slotted, by_attribute, triple),
    "class": (settings_class, by_attribute, triple),
    "module": (settings_module, by_attribute, triple),
    "class of an object": (lambda: settings_class()(), by_attribute, lambda h: triple(type(h))),
    "class of a layer": (
        lambda: settings_class(layer.Layer)(),
        by_attribute,
        lambda h: triple(type(h)),
    ),
    "deque": (lambda: collections.deque([1.0]), lambda h, x: x * h[0], lambda h: h.appendleft(3.0)),
    "key": (lambda: {"a": 1.0}, lambda h, x: x * h.get("a", 3), lambda h: h.update(b=h.pop("a"))),
    "partial": (
        lambda: functools.partial(by_attribute, Slotted()),
        lambda h, x: h(x),
        lambda h: triple(h.args[0]),
    ),
    "large array": (lambda: np.ones(20_000, "f"), lambda h, x: (x * h).max(), lambda h: h.fill(3)),
    "huge array": (lambda: np.ones(2**21, "f"), lambda h, x: (x * h).max(), lambda h: h.fill(3)),
    "slice": (lambda: np.ones(2**19, "f"), lambda h, x: x * h[5:6], lambda h: h.fill(3)),
    "read-only view": (
        lambda: np.broadcast_to(np.ones(2**15, "f"), (2, 2**15)),
        lambda h, x: x * h.mean(),
        lambda h: h.base.fill(3),
    ),
    "outside a slice": (
        lambda: np.ones(2**19, "f"),
        lambda h, x: x * h[5:6] * h.max(),
        lambda h: h[9:].fill(3),
    ),
    "NumPy's mean": (lambda: np.ones(20_000, "f"), lambda h, x: x * h.mean(), lambda h: h.fill(3)),
    "long list": (lambda: [1.0] * 5000, lambda h, x: x * h[-1], lambda h: h.__setitem__(-1, 3.0)),
    "its length": (lambda: [1] * 5000, lambda h, x: x * len(h) / 5000, lambda h: h.__imul__(3)),
    "deep object": (
        lambda: nested(settings_class()(), "a", "b", "c", "d"),
        lambda h, x: x * h.d.c.b.a.factor,
        lambda h: triple(h.d.c.b.a),
    ),
    "object in a module": (
        lambda: nested(Slotted(), "_config", make=settings_module),
        lambda h, x: x * h._config.factor,
        lambda h: triple(h._config),
    ),
    "variable of a method": (closing_over_a_setting, lambda h, x: x * h.factor, triple),
}


@pytest.mark.parametrize(("make", "use", "change"), HOLDERS.values(), ids=HOLDERS)
def test_a_changed_setting_takes_effect_wherever_it_is_held(make, use, change):
    holder, x = make(), Tensor(2.0)
    function = jit(lambda x: use(holder, x))
    assert [function(x).item() for _ in range(3)] == [2, 2, 2]
    change(holder)
    assert function(x).item() == 6


def test_a_counter_that_matters_only_after_some_calls():
    calls = 0

    @jit
    def warming_up(x):
        nonlocal calls
        calls += 1
        return x * (2 if calls > 4 else 1)

    assert [warming_up(Tensor(1.0)).item() for _ in range(6)] == [1, 1, 1, 1, 2, 2]


LATE = [1] * 4 + [2] * 2
CONSUMERS = {
    "pop": (lambda: LATE[::-1], list.pop),
    "generator": (lambda: (n for n in LATE), next),
    "attribute": (lambda: nested(iter(LATE), "it"), lambda h: next(h.it)),
}


@pytest.mark.parametrize(("make", "take"), CONSUMERS.values(), ids=CONSUMERS)
def test_a_source_that_each_call_takes_from(make, take):
    source = make()
    function = jit(lambda x: x * take(source))
    assert [function(Tensor(1.0)).item() for _ in LATE] == LATE


@pytest.mark.parametrize("is_read", [False, True])
def test_a_hook_may_keep_notes_that_the_step_reads(is_read):
    weight, notes, other = Parameter(1.0), {"calls": 0}, {"calls": 0}
    consulted = (lambda: notes["calls"]) if is_read else (lambda: other["calls"])

    def count(gradient):
        notes["calls"] += 1

    @jit
    def step():
        y = weight * (2 if consulted() > 3 else 1)
        y.register_hook(count)
        return autograd.grad(y, weight)[0]

    assert [step().item() for _ in range(6)] == (LATE if is_read else [1] * 6)
    assert notes["calls"] == 6


def test_fit_follows_a_setting_of_the_loss_from_batch_to_batch():
    settings, losses = {"weight": 1.0}, []

    class Anneal(callbacks.Callback):
        def on_batch_end(self, batch, logs):
            losses.append(logs["loss"])
            settings["weight"] = 1.0 if batch < 3 else 2.0

    def loss(prediction, target):
        return prediction.sum() * 0 + settings["weight"]

    net, x = model.Sequential(layer.Linear(1)), np.ones((6, 1))
    net.fit(x, x, loss=loss, optimizer=opt.SGD(), batch_size=1, callbacks=[Anneal()])
    assert losses == LATE


def test_changes_to_a_list_or_a_dict_among_the_arguments_reach_the_caller():
    @jit
    def remember(x, cache):
        cache["total"] = cache["total"] + x
        cache["seen"].append(x * 2)

    fixed, seen = np.ones(2), []
    cache = {"total": Tensor(0.0), "seen": seen, "fixed": fixed}
    for i in range(4):
        remember(Tensor(float(i)), cache)
    assert cache["total"].item() == 6 and [x.item() for x in seen] == [0, 2, 4, 6]
    assert cache["seen"] is seen and cache["fixed"] is fixed


def test_an_argument_that_an_optimizer_trains():
    x = Tensor([8.0], requires_grad=True)
    optimizer = opt.SGD(0.25, params=[x])
    step = jit(lambda x: optimizer((x * x).sum()))
    for _ in range(3):
        step(x)
    assert x.item() == 1


def test_what_forward_stores_during_compile_is_real():
    class Lazy(model.Model):
        scale = None

        def forward(self, x):
            if self.scale is None:
                self.scale = Parameter(tensor.ones(2) * x.max())
            return x * self.scale

    net, x = Lazy(), np.float32([1, 3])
    net.compile(x, use_graph=True)
    assert [net(x).tolist() for _ in range(3)] == [[3, 9]] * 3


def test_the_input_gradient_of_a_one_dimensional_convolution_with_few_channels():
    conv, x = layer.Conv1d(4, 3, stride=2), tensor.randn(2, 6, 21)
    x.requires_grad = True

    def gradient(x):
        return autograd.grad(conv(x).sin().sum(), x)[0]

    assert_close(jit(gradient)(x), gradient(x))
