"""Update rules, groups, clipping, accumulation and schedules."""

import copy
import pickle

import numpy as np
import pytest

from singa_lite import Parameter, Tensor, autograd, jit, layer, opt
from singa_lite.errors import ArgumentError, GradientError, StateError
from singa_lite.ir import devices
from tests.checks import assert_close

START = [np.random.default_rng(i).standard_normal(s, "f") for i, s in enumerate([(3, 5), (5,)])]
X = np.random.default_rng(2).standard_normal((8, 3), np.float32)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["eager", "graph"])
def compiled(request):
    return jit if request.param == "graph" else lambda step: step


def parameters():
    return [Parameter(array) for array in START]


def loss_of(w, b, x=X):
    return ((x @ w + b) ** 2).mean()


def train(optimizer, params, compiled=lambda step: step, steps=7):
    step = compiled(lambda: optimizer(loss_of(*params)))
    for _ in range(steps):
        step()
    return params


def train_in_torch(torch, make, clip_norm=None, steps=7):
    params = [torch.tensor(array, requires_grad=True) for array in START]
    optimizer = make(params)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(*params, torch.tensor(X)).backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(params, clip_norm)
        optimizer.step()
    return [p.detach().numpy() for p in params]


@pytest.mark.parametrize(
    ("ours", "name", "settings"),
    [
        (
            lambda: opt.RMSProp(0.01, rho=0.8, epsilon=0, weight_decay=0.1),
            "RMSprop",
            {"lr": 0.01, "alpha": 0.8, "eps": 0, "weight_decay": 0.1},
        ),
        (
            lambda: opt.AdaGrad(0.1, epsilon=0.5, weight_decay=0.1),
            "Adagrad",
            {"lr": 0.1, "eps": 0, "initial_accumulator_value": 0.5, "weight_decay": 0.1},
        ),
        (
            lambda: opt.Adam(0.1, opt.Constant(0.5), 0.7, 0.1, opt.Constant(0.2)),
            "Adam",
            {"lr": 0.1, "betas": (0.5, 0.7), "eps": 0.1, "weight_decay": 0.2},
        ),
        (lambda: opt.SGD(0.1, opt.Constant(0.9)), "SGD", {"lr": 0.1, "momentum": 0.9}),
    ],
    ids=["RMSProp", "AdaGrad", "Adam", "SGD"],
)
def test_rule_matches_pytorch(torch, compiled, ours, name, settings):
    want = train_in_torch(torch, lambda params: getattr(torch.optim, name)(params, **settings))
    assert_close(train(ours(), parameters(), compiled), want)


def test_rmsprop_puts_epsilon_inside_the_root():
    p = Parameter([1.0])
    opt.RMSProp(0.1, rho=0.75, epsilon=3.0)((2 * p).sum())
    assert_close(p, np.array([1 - 0.1 * 2 / np.sqrt(0.25 * 4 + 3)]))


def test_groups_and_clipping_match_pytorch(torch, compiled):
    def groups(params):
        return [{"params": params[:1], "weight_decay": 0.0}, {"params": params[1:], "lr": 0.3}]

    params = parameters()
    optimizer = opt.SGD(0.05, 0.9, weight_decay=0.1, params=groups(params), clip_norm=0.5)
    want = train_in_torch(
        torch, lambda p: torch.optim.SGD(groups(p), 0.05, 0.9, weight_decay=0.1), clip_norm=0.5
    )
    assert_close(train(optimizer, params, compiled), want)


def test_a_group_follows_its_optimizer_until_it_is_given_its_own_setting(compiled):
    a, b = Parameter([0.0]), Parameter([0.0])
    optimizer = opt.SGD(1.0, params=[{"params": a}, {"params": b, "lr": 10.0}])
    step = compiled(lambda: optimizer(-(a + b).sum()))
    for _ in range(3):
        step()
    optimizer.lr = 2.0
    step()
    assert (a.item(), b.item(), optimizer.groups[0].lr) == (5, 40, 2)
    optimizer.groups[0].lr, optimizer.groups[1].weight_decay = 100.0, 0.125
    step()
    assert (a.item(), b.item()) == (105, 0)


def test_clip_grad_norm_scales_only_what_is_too_long():
    a, b = Parameter([0.0]), Parameter([0.0])
    (3 * a + 4 * b).sum().backward()
    assert opt.clip_grad_norm([a, b], 10).item() == 5
    assert (a.grad.item(), b.grad.item()) == (3, 4)
    opt.clip_grad_norm([a, b], 1)
    assert_close([a.grad, b.grad], [np.array([0.6]), np.array([0.8])])


def test_accumulated_quarters_equal_the_whole_batch(compiled):
    def make(**options):
        return opt.AdamW(opt.CosineDecay(0.1, 5), clip_norm=0.5, **options)

    want = train(make(), parameters(), steps=3)
    params, optimizer = parameters(), make(accumulate=4)
    step = compiled(lambda x: optimizer(loss_of(*params, x)))
    for x in [*np.split(X, 4) * 3, X[:2]]:
        step(Tensor(x))
    assert_close(params, want)
    assert optimizer.step_counter.item() == 3


def test_accumulation_applies_an_earlier_gradient_and_skips_a_parameter_that_had_none():
    a, b = Parameter([1.0]), Parameter([1.0])
    optimizer = opt.SGD(1.0, weight_decay=0.25, accumulate=2)
    for used in a, b:
        optimizer(used.sum())
    assert (a.item(), b.item()) == (0.25, 0.25)
    for used in b, b:
        optimizer(used.sum())
    assert a.item() == 0.25


@pytest.mark.parametrize(
    ("schedule", "theirs"),
    [
        (opt.Constant(2.0), lambda s, o: s.ConstantLR(o, 1.0)),
        (opt.ExponentialDecay(2.0, 2, 0.25), lambda s, o: s.ExponentialLR(o, 0.5)),
        (opt.ExponentialDecay(2.0, 3, 0.5, staircase=True), lambda s, o: s.StepLR(o, 3, 0.5)),
        (opt.StepDecay(2.0, 3), lambda s, o: s.StepLR(o, 3)),
        (opt.StepDecay(2.0, [2, 7], 0.5), lambda s, o: s.MultiStepLR(o, [2, 7], 0.5)),
        (opt.LinearDecay(2.0, 4, 0.5), lambda s, o: s.LinearLR(o, 1.0, 0.25, 4)),
        (opt.CosineDecay(2.0, 9, 0.1), lambda s, o: s.CosineAnnealingLR(o, 9, 0.1)),
        (opt.Warmup(2.0, 4), lambda s, o: s.LinearLR(o, 0.25, 1.0, 3)),
        (
            opt.Warmup(opt.CosineDecay(2.0, 6), 4),
            lambda s, o: s.SequentialLR(
                o, [s.LinearLR(o, 0.25, 1.0, 3), s.CosineAnnealingLR(o, 6)], [4]
            ),
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_schedule_matches_pytorch(torch, compiled, schedule, theirs):
    reference = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 2.0)
    scheduler = theirs(torch.optim.lr_scheduler, reference)
    p, optimizer, total = Parameter(0.0, np.float64), opt.SGD(schedule), 0.0
    step = compiled(lambda: optimizer(-p))
    for _ in range(10):
        total += scheduler.get_last_lr()[0]
        assert optimizer.lr == pytest.approx(scheduler.get_last_lr()[0])
        for advance in step, reference.step, scheduler.step:
            advance()
    assert p.item() == pytest.approx(total)


def test_no_step_is_traced_again_as_rates_and_counters_move(monkeypatch):
    plans, make = [], devices.compile_graph
    monkeypatch.setattr(devices, "compile_graph", lambda *given: plans.append(1) or make(*given))
    w, b = parameters()
    groups = [{"params": w}, {"params": b, "lr": 0.1, "beta_1": opt.LinearDecay(0.9, 9)}]
    optimizer = opt.AdamW(opt.Warmup(0.1, 3), params=groups, clip_norm=1.0, accumulate=3)
    step = jit(lambda: optimizer(loss_of(w, b)))
    for i in range(20):
        optimizer.groups[1].lr = 0.01 * i
        step()
    assert len(plans) <= 3 and optimizer.step_counter == 6


def test_cosine_stays_at_its_final_value():
    assert opt.CosineDecay(1.0, 10, 0.25)(25).item() == pytest.approx(0.25)


def test_every_way_to_take_a_step_agrees():
    def by_backward(optimizer, loss):
        loss.backward()
        optimizer.step()

    def by_hand(optimizer, loss):
        for parameter, gradient in autograd.backward(loss):
            optimizer.update(parameter, gradient)
        optimizer.step()

    want = train(opt.Adam(opt.StepDecay(0.1, 2)), parameters())
    for step in by_backward, by_hand, opt.Adam.backward_and_update:
        params = parameters()
        optimizer = opt.Adam(opt.StepDecay(0.1, 2), params=params)
        for _ in range(7):
            step(optimizer, loss_of(*params))
        assert_close(params, want, 0)
        assert all(p.grad is None for p in params)


def test_half_precision_adds_up_steps_that_it_cannot_represent(compiled):
    p, optimizer = Parameter([1.0], np.float16), opt.SGD(1e-4)
    step = compiled(lambda: optimizer(p.sum()))
    for _ in range(50):
        step()
    assert p.dtype == np.float16 and p.item() == np.float16(0.995)


def test_states_move_to_another_optimizer():
    want = train(opt.Adam(0.1), parameters(), steps=6)
    params = parameters()
    first, second = (opt.Adam(0.1, params=dict(zip("wb", params))) for _ in range(2))
    train(first, params, steps=3)
    states = first.get_states()
    assert states["step_counter"] == 3 and list(states["m"]) == list(states["v"]) == ["w", "b"]
    with pytest.raises(StateError, match=r"'m' of 'w' has shape \(5,\), not \(3, 5\)"):
        second.set_states(states | {"m": {"w": states["m"]["b"]}})
    assert second.step_counter == 0
    second.set_states(states)
    assert_close(train(second, params, steps=3), want, 0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_on_alone(clone):
    params = parameters()
    optimizer = opt.Adam(0.1, params=[{"params": params[0]}, {"params": params[1], "lr": 0.2}])
    train(optimizer, params)
    assert_close(train(*clone((optimizer, params))), train(optimizer, params), 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: opt.SGD(-1), "cannot be negative"),
        (lambda p: opt.SGD(momentum=-1), "momentum must lie in"),
        (lambda p: opt.Adam(beta_1=(0.9, 0.99)), "beta_1 must lie in"),
        (lambda p: opt.SGD(nesterov=True), "needs a momentum"),
        (lambda p: opt.SGD(clip_norm=0), "clip_norm must be positive"),
        (lambda p: opt.SGD(accumulate=0), "accumulate must be"),
        (lambda p: opt.SGD(params=[]), "no parameters"),
        (lambda p: opt.SGD(params=layer.ReLU()), "no parameters"),
        (lambda p: opt.SGD(params=["W"]), "holds a str"),
        (lambda p: opt.SGD(params=[{"params": p, "rate": 1}]), r"any of \['lr', 'momentum'"),
        (lambda p: opt.SGD(params=[{"params": p}, {"params": p}]), "two groups"),
        (lambda p: opt.SGD({"W": p}), "params="),
        (lambda p: opt.CosineDecay(0.1, 0), "positive number of steps"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ArgumentError, match=message):
        make(Parameter([1.0]))


def test_a_step_that_would_train_nothing_raises():
    p, other = Parameter([1.0]), Parameter([1.0])
    with pytest.raises(GradientError, match="reaches none"):
        opt.SGD(params=[other])(p.sum())
    with pytest.raises(GradientError, match="No parameter has a gradient"):
        opt.SGD(params=[other]).step()
    with pytest.raises(StateError, match="needs to know the parameters"):
        opt.SGD().step()
    with pytest.raises(StateError, match="need a whole step"):
        opt.SGD(clip_norm=1).update(p, p)
