import numpy as np
import pytest

from singa_lite import autograd as ag
from singa_lite.errors import ArgumentError


@pytest.mark.parametrize("flag", [True, False, np.True_])
@pytest.mark.parametrize("training", [None, True, False])
def test_dropout_refuses_a_flag_as_its_seed(flag, training):
    with pytest.raises(ArgumentError, match="training="):
        ag.dropout(np.ones(3), 0.5, flag, training)
