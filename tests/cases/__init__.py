"""The table of operator samples. Each module here adds its family's rows as `CASES`."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from singa_lite import Tensor


@dataclass(frozen=True)
class Between:
    """Random floats of `shape`, for an operator with a limited domain."""

    low: float
    high: float
    shape: tuple = (3, 19)


@dataclass(frozen=True)
class Case:
    """`inputs` holds shapes of random floats, `Between`s, or arrays that need no gradient."""

    op: Callable
    inputs: list
    reference: Callable
    name: str = ""
    exports: bool = True
    """False where ONNX cannot say it."""

    def arrays(self, dtype=np.float32):
        rng = np.random.default_rng(0)

        def make(spec):
            if isinstance(spec, np.ndarray):
                return spec.astype(dtype) if spec.dtype.kind == "f" else spec
            if isinstance(spec, Between):
                return rng.uniform(spec.low, spec.high, spec.shape).astype(dtype)
            return np.asarray(rng.standard_normal(spec), dtype)

        return [make(spec) for spec in self.inputs]

    def tensors(self, dtype=np.float32):
        return [
            Tensor(array, requires_grad=not isinstance(spec, np.ndarray))
            for array, spec in zip(self.arrays(dtype), self.inputs)
        ]

    def expected(self):
        return self.reference(*self.arrays(np.float64))

    def __repr__(self):
        shapes = [getattr(spec, "shape", spec) for spec in self.inputs]
        return f"{self.name or getattr(self.op, '__name__', self.op)} {shapes}"


def same(name, function, *inputs):
    """A case whose function reads alike on Tensors and on NumPy arrays."""
    return Case(function, list(inputs), function, name)


def all_cases():
    modules = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    return [case for name in modules for case in importlib.import_module(name).CASES]
