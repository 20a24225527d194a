"""SINGA's methods of tensors and devices."""

# The members of OfTensor are copied to Tensor, so `self` is declared as one.
# mypy: disable-error-code="misc"

from singa_lite import tensor
from singa_lite.autograd import Parameter, Tensor
from singa_lite.ops.random import seed


class OfTensor:
    @property
    def stores_grad(self: Tensor) -> bool:
        return isinstance(self, Parameter) and self.requires_grad

    @stores_grad.setter
    def stores_grad(self: Tensor, wanted: bool) -> None:
        if wanted and self.is_leaf:
            self.requires_grad, self.__class__ = True, Parameter
        elif wanted:
            self.retain_grad()
        elif isinstance(self, Parameter):
            self.requires_grad = False

    def copy_data(self: Tensor, t: Tensor) -> None:
        self.copy_from(t)

    def deepcopy(self: Tensor) -> Tensor:
        return Tensor(self)

    def to_host(self: Tensor) -> Tensor:
        return self

    def memsize(self: Tensor) -> int:
        return self.nbytes

    def bernoulli(self: Tensor, p: float) -> Tensor:
        return self.set_value(tensor.rand(self.shape) < p)

    def l1(self: Tensor) -> float:
        # SINGA divides both norms by the number of elements.
        return float(abs(self).mean())

    def l2(self: Tensor) -> float:
        return float((self * self).sum().sqrt()) / self.size


class OfDevice:
    def SetRandSeed(self, value: int) -> None:
        seed(value)

    def id(self) -> int:
        """SINGA's number for the CPU."""
        return -1

    def _nothing_to_do(self, *settings: int) -> None:
        """Calls finish before they return, and graph mode and profiling are not the device's."""

    Sync = EnableGraph = ResetGraph = _nothing_to_do
    SetVerbosity = SetSkipIteration = PrintTimeProfiling = _nothing_to_do
