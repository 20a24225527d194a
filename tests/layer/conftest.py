import numpy as np
import pytest

import singa_lite
from singa_lite import models, opt


@pytest.fixture
def net():
    singa_lite.seed(0)
    made = models.MLP(3, (7, 6))
    made.set_optimizer(opt.Adam(0.05))
    made.compile([np.zeros((8, 5), np.float32)])
    return made
