"""What `fit` calls as it goes."""

from singa_lite.training.callbacks import *
from singa_lite.training.callbacks import __all__ as __all__
