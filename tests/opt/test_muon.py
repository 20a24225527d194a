import numpy as np
import pytest

from singa_lite import Parameter, Tensor, jit, opt
from tests.checks import assert_close

torch = pytest.importorskip("torch")


def change_after_steps(optimizer, parameter, gradients, wrap=lambda f: f):
    before, step = parameter.numpy(), wrap(lambda g: optimizer((parameter * g).sum()))
    for gradient in gradients:
        step(Tensor(gradient))
    return parameter.numpy() - before


@pytest.mark.parametrize("wrap", [lambda f: f, jit])
@pytest.mark.parametrize(
    ("shape", "nesterov", "adjust"),
    [((9, 4), True, "original"), ((4, 9), False, "match_rms_adamw"), ((9, 2, 2), True, "original")],
)
def test_muon_is_pytorchs(shape, nesterov, adjust, wrap, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # It iterates in bfloat16.
    start, *gradients = np.random.default_rng(0).standard_normal((5, *shape), "f")

    def their_layout(x):
        return x.T if x.ndim == 2 else x.reshape(len(x), -1)

    theirs = torch.tensor(their_layout(start), requires_grad=True)
    muon = torch.optim.Muon([theirs], 0.1, nesterov=nesterov, adjust_lr_fn=adjust)
    for gradient in gradients:
        theirs.grad = torch.tensor(their_layout(gradient))
        muon.step()
    ours = opt.Muon(0.1, nesterov=nesterov, adjust_lr=adjust)
    change = change_after_steps(ours, Parameter(start), gradients, wrap)
    assert_close(their_layout(start + change), theirs.detach())


@pytest.mark.parametrize(("shape", "settings"), [((3,), {}), ((3, 4), {"orthogonalize": False})])
def test_the_rest_gets_adamw(shape, settings):
    start, *gradients = np.random.default_rng(0).standard_normal((4, *shape), "f")
    muon = opt.Muon(0.1, params=[{"params": (parameter := Parameter(start)), **settings}])
    want = change_after_steps(opt.AdamW(0.1, weight_decay=0.1), Parameter(start), gradients)
    assert_close(change_after_steps(muon, parameter, gradients), want)
