"""What `fit` calls as it goes."""

from singa_lite.training.callbacks import (
    Callback,
    EarlyStopping,
    ModelCheckpoint,
    ReduceLROnPlateau,
)
from singa_lite.training.tensorboard import TensorBoard

__all__ = ["Callback", "EarlyStopping", "ModelCheckpoint", "ReduceLROnPlateau", "TensorBoard"]
