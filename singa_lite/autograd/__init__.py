"""Tensor, the operators on it, and their gradients."""

from singa_lite.autograd.activations import *
from singa_lite.autograd.arithmetic import *
from singa_lite.autograd.convolution import *
from singa_lite.autograd.engine import *
from singa_lite.autograd.gradient_flow import *
from singa_lite.autograd.indexing import *
from singa_lite.autograd.logic import *
from singa_lite.autograd.losses import *
from singa_lite.autograd.modes import *
from singa_lite.autograd.normalization import *
from singa_lite.autograd.operator import *
from singa_lite.autograd.padding import *
from singa_lite.autograd.pooling import *
from singa_lite.autograd.products import *
from singa_lite.autograd.randomness import *
from singa_lite.autograd.reductions import *
from singa_lite.autograd.shapes import *
from singa_lite.autograd.sizes import *
from singa_lite.autograd.subscripts import *
from singa_lite.autograd.tensor import *
from singa_lite.autograd.unary import *
