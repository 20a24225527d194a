import numpy as np
import pytest

from singa_lite import Parameter, autograd, jit, layer, model, opt
from singa_lite.errors import NonFiniteError, StateError
from tests.checks import assert_close

START = np.array([-1.2, 1.0, 0.5, 0.8])


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def closure_of(optimizer, x):
    def closure():
        optimizer.zero_grad()
        (loss := rosenbrock(x)).backward()
        return loss

    return closure


@pytest.mark.parametrize("wrap", [lambda f: f, jit])
@pytest.mark.parametrize("settings", [{}, {"lr": 0.5, "history_size": 3, "max_eval": 4}])
def test_its_steps_are_pytorchs(settings, wrap):
    torch = pytest.importorskip("torch")
    x, theirs = Parameter(START), torch.tensor(START, requires_grad=True)
    ours = opt.LBFGS(max_iter=6, params=[x], **settings)
    other = torch.optim.LBFGS([theirs], max_iter=6, **settings)
    closure = wrap(closure_of(ours, x))
    for _ in range(3):
        assert_close(ours.step(closure), other.step(closure_of(other, theirs)).detach(), 1e-7)
        assert_close(x, theirs.detach(), 1e-7)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_line_search_finds_the_minimum(dtype):
    x = Parameter(START[:2], dtype)
    lbfgs = opt.LBFGS(max_iter=100, line_search_fn="strong_wolfe", params=[x])
    lbfgs.step(lambda: rosenbrock(x))
    assert_close(x, np.ones(2), 1e-3)


def test_a_move_out_of_the_domain_is_shortened_or_else_undone():
    x = Parameter([3.0], "float64")
    with pytest.raises(NonFiniteError):
        opt.LBFGS(50, params=[x]).step(lambda: (x - x.log()).sum())
    assert x.item() == 3
    opt.LBFGS(50, line_search_fn="strong_wolfe", params=[x]).step(lambda: (x - x.log()).sum())
    assert x.item() == pytest.approx(1, abs=1e-3)


class Regression(model.Model):
    def __init__(self):
        self.linear = layer.Linear(3, 1)
        self.linear.set_params({"W": np.ones((3, 1))})
        self.optimizer = opt.LBFGS(max_iter=2, max_eval=10, params=self.linear)

    def forward(self, x):
        return self.linear(x)

    def train_one_batch(self, x, y):
        return self.optimizer.step(lambda: autograd.mse_loss(self.linear(x), y))


@pytest.mark.parametrize("use_graph", [False, True])
def test_fit_resumes_with_the_history(use_graph, tmp_path):
    x = np.random.default_rng(0).standard_normal((16, 3), "f") * np.float32([1, 3, 0.3])
    whole, resumed = Regression(), Regression()
    given = {"x": x, "y": x[:, :1] + 1, "shuffle": False, "use_graph": use_graph}
    history = whole.fit(**given, epochs=4)
    Regression().fit(**given, epochs=2, checkpoint=tmp_path / "c")
    resumed.fit(**given, epochs=4, checkpoint=tmp_path / "c", resume=True)
    assert history["loss"][-1] < history["loss"][0] / 100
    assert_close(resumed.linear.W, whole.linear.W)


def test_a_step_without_a_closure_says_what_to_do():
    x = Parameter(START)
    with pytest.raises(StateError, match="closure"):
        opt.LBFGS(params=[x])(rosenbrock(x))
