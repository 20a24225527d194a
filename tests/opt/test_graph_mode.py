"""An optimizer's steps settle on one plan, and a built-in one matches as one call."""

import inspect

import numpy as np
import pytest

from singa_lite import Parameter, Tensor, jit, layer, opt
from singa_lite.ir import devices
from tests.checks import assert_close

X = np.random.default_rng(0).standard_normal((8, 3), np.float32)


class Signum(opt.Optimizer):
    def updated(self, value, gradient, lr, slots):
        return value - lr * gradient.tanh()


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(
    "rule",
    [
        lambda w: opt.SGD(lambda step: 0.1 / (1 + step), 0.9, params=w, accumulate=2),
        lambda w: Signum(opt.CosineDecay(0.1, 9), params=w),
    ],
)
@pytest.mark.parametrize(
    "update",
    [
        lambda o, loss, i: o.backward_and_update_half(loss),
        lambda o, loss, i: o.backward_and_sparse_update(loss, spars=0.1 * i),
        lambda o, loss, i: o.backward_and_partial_update(loss),
        lambda o, loss, i: (o.all_reduce(loss.detach() + 0), loss.backward(), o.step()),
    ],
    ids=["half", "sparse", "partial", "step"],
)
def test_distributed_steps_make_no_new_plans(update, rule, hooked, monkeypatch):
    plans, make = [], devices.compile_graph
    monkeypatch.setattr(devices, "compile_graph", lambda *given: plans.append(1) or make(*given))

    def trained(compiled):
        w = Parameter(X[0])
        optimizer = opt.DistOpt(rule(w))
        if hooked:
            w.register_hook(lambda gradient: 2 * gradient)
        step = compiled(lambda i: update(optimizer, ((X @ w) ** 2).mean(), i))
        for i in range(8):
            settled = len(plans)
            step(i)
            assert i < 4 or len(plans) == settled
        return w

    assert_close(trained(jit), trained(lambda step: step), 1e-3)


def test_a_built_in_schedule_is_skipped_until_it_is_changed(monkeypatch):
    calls, call = [], opt.Warmup.call
    monkeypatch.setattr(opt.Warmup, "call", lambda *given: calls.append(1) or call(*given))
    p, schedule = Parameter(0.0), opt.Warmup(opt.StepDecay(1.0, [99]), 1)
    optimizer = opt.SGD(schedule, params=[{"params": p}])
    step = jit(lambda: optimizer(-p))
    step()
    recorded = len(calls)
    for _ in range(3):
        step()
    assert len(calls) == recorded and p.item() == 4
    schedule.schedule.init_value = 10.0
    step()
    schedule.schedule.decay_steps[0] = 0
    step()
    assert p.item() == 15


@pytest.mark.parametrize("compiled", [jit, lambda step: step])
def test_params_follows_a_layer_that_is_first_called_later(compiled):
    net = layer.Sequential(layer.Linear(2), layer.Linear(2))
    optimizer = opt.SGD(0.1, params=[{"params": net}])
    step = compiled(lambda x, chosen: optimizer(net[chosen](x).sum()))
    for chosen in 0, 0, 1, 1:
        step(Tensor(X), chosen)
    assert_close([net[0].b, net[1].b], [np.full(2, -1.6)] * 2)


def test_an_optimizer_shows_its_settings():
    optimizer = opt.DistOpt(opt.RMSProp(opt.Warmup(0.5, 2), rho=0.5, clip_norm=1.0))
    assert isinstance(optimizer, opt.Optimizer)
    assert repr(optimizer) == (
        "DistOpt(RMSProp(lr=Warmup(schedule=Constant(init_value=0.5), warmup_steps=2), rho=0.5, "
        "epsilon=1e-08, weight_decay=0.0, clip_norm=1.0, accumulate=1), world_size=1)"
    )
    grouped = opt.SGD(params=[{"params": Parameter(0.0), "lr": 0.25, "momentum": 0.5}])
    assert repr(grouped).endswith("params=[Group(1 tensors, lr=0.25, momentum=0.5)])")
    for rule in opt.SGD, opt.RMSProp, opt.AdaGrad, opt.Adam, opt.AdamW:
        assert [*inspect.signature(rule).parameters][-3:] == ["params", "clip_norm", "accumulate"]
