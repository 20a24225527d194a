"""The scores that `fit` and `evaluate` report."""

from singa_lite.training.metrics import *
from singa_lite.training.metrics import __all__ as __all__
