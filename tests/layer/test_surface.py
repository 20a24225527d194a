"""What `help` and `print` show."""

import inspect
import tomllib
from pathlib import Path

import pytest

import singa_lite
from singa_lite import Tensor, autograd, layer, models, tensor

PUBLIC = {
    f"{prefix}.{name}": thing
    for prefix, owner in [("layer", layer), ("models", models), ("tensor", tensor), ("x", Tensor)]
    for name, thing in inspect.getmembers(owner, callable)
    if name[0] != "_" and thing not in (Tensor, singa_lite.Parameter)
    if thing.__module__.startswith("singa_lite")
    if name in getattr(owner, "__all__", [name])
    if name != "call_with"  # It passes its arguments on to a layer.
}
ANY_NUMBER_OF = {"layers", "patterns", "shape", "axes"}


def parameters_of(thing):
    if inspect.isclass(thing):
        thing = (lambda self: None) if thing.__init__ is object.__init__ else thing.__init__
    return [p for p in inspect.signature(thing).parameters.values() if p.name != "self"]


def test_every_parameter_is_named_and_typed():
    hidden = [
        f"{name}({parameter})"
        for name, thing in PUBLIC.items()
        for parameter in parameters_of(thing)
        if parameter.kind is parameter.VAR_KEYWORD
        or (parameter.kind is parameter.VAR_POSITIONAL and parameter.name not in ANY_NUMBER_OF)
        or parameter.annotation is parameter.empty
    ]
    assert len(PUBLIC) > 150
    assert hidden == ["layer.Linear(*more: int)"]  # Its two forms are declared as overloads.


@pytest.mark.parametrize("loss", layer.losses.Loss.__subclasses__())
def test_a_loss_layer_takes_the_options_of_its_function(loss):
    function = autograd.nll_loss if loss is layer.CrossEntropy else loss.function
    wanted = {p.name: p.default for p in parameters_of(function)[2:]}
    assert [(p.name, p.default) for p in parameters_of(loss)] == list(wanted.items())
    assert loss().options == wanted


def test_printing_shows_the_tree_with_its_settings():
    block = layer.Sequential(layer.Conv2d(8, 3, stride=2), layer.LeakyReLU(0.2))
    net = layer.Sequential(block, autograd.flatten, layer.Linear(4, 3, bias=False), block)
    assert str(net).splitlines() == [
        "Sequential()",
        "  0: Sequential()",
        "    0: Conv2d(nb_kernels=8, kernel_size=(3, 3), stride=2)",
        "    1: LeakyReLU(a=0.2)",
        "  1: flatten",
        "  2: Linear(out_features=3, in_features=4, bias=False)",
        "  3: the same as 0",
    ]
    assert repr(layer.HuberLoss(delta=2.0)) == "HuberLoss(delta=2.0)"


def test_the_version_is_the_package_s():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert singa_lite.__version__ == project["version"]
