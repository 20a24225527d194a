"""The spellings that exist only so that SINGA's scripts run. The API page leaves them out."""

from types import ModuleType

from singa_lite import autograd, device, layer, tensor
from singa_lite.core.context import is_training
from singa_lite.habits.singa import functions, methods, recurrent
from singa_lite.layer.modes import switch_all_off
from singa_lite.layer.recurrent import Recurrent


class _WithTrainingFlag(ModuleType):
    """The class of the `autograd` module, since only a class can notice an assignment."""

    @property
    def training(self) -> bool:
        return is_training()

    @training.setter
    def training(self, training: bool) -> None:
        switch_all_off(not training)


def _attach(members: type, target: type) -> None:
    for name, member in vars(members).items():
        if callable(member) or isinstance(member, property):
            setattr(target, name, member)


def install() -> None:
    _attach(methods.OfTensor, tensor.Tensor)
    _attach(methods.OfDevice, device.Device)
    _attach(recurrent.OnLists, Recurrent)
    vars(tensor).update({name: getattr(functions, name) for name in functions.__all__})
    vars(layer)["CudnnRNN"] = recurrent.CudnnRNN
    autograd.__class__ = _WithTrainingFlag
