"""Tensor, the operators on it, and their gradients."""

from singa_lite.core.backward import *
from singa_lite.core.backward import retain as retain
from singa_lite.core.composite import *
from singa_lite.core.context import *
from singa_lite.core.gradient_flow import *
from singa_lite.core.operator import *
from singa_lite.core.tensor import *
from singa_lite.core.tensor import sizes_of as sizes_of
from singa_lite.debug.anomaly import *
from singa_lite.debug.drawing import *
from singa_lite.debug.gradcheck import *
from singa_lite.debug.profiler import *
from singa_lite.ops import numpy_equivalents as numpy_equivalents
from singa_lite.ops.activations import *
from singa_lite.ops.adaptive_pooling import *
from singa_lite.ops.arithmetic import *
from singa_lite.ops.attention import *
from singa_lite.ops.checks import *
from singa_lite.ops.classification_losses import *
from singa_lite.ops.complex_numbers import *
from singa_lite.ops.contractions import *
from singa_lite.ops.convolution import *
from singa_lite.ops.ctc import *
from singa_lite.ops.draws import *
from singa_lite.ops.einsum import *
from singa_lite.ops.factorizations import *
from singa_lite.ops.floats import *
from singa_lite.ops.fourier import *
from singa_lite.ops.indexing import *
from singa_lite.ops.linalg import *
from singa_lite.ops.linear import *
from singa_lite.ops.logic import *
from singa_lite.ops.matmul import *
from singa_lite.ops.normalization import *
from singa_lite.ops.normalization_functions import *
from singa_lite.ops.norms import *
from singa_lite.ops.numpy_functions import *
from singa_lite.ops.padding import *
from singa_lite.ops.pooling import *
from singa_lite.ops.random import *
from singa_lite.ops.random import standard_normal as standard_normal
from singa_lite.ops.rearranging import *
from singa_lite.ops.recurrent import *
from singa_lite.ops.reductions import *
from singa_lite.ops.regions import *
from singa_lite.ops.regression_losses import *
from singa_lite.ops.resize import *
from singa_lite.ops.running import *
from singa_lite.ops.sampling import *
from singa_lite.ops.searching import *
from singa_lite.ops.selection import *
from singa_lite.ops.shapes import *
from singa_lite.ops.shapes import swapped_axes as swapped_axes
from singa_lite.ops.singa import *
from singa_lite.ops.sizes import *
from singa_lite.ops.softmax import *
from singa_lite.ops.spectrogram import *
from singa_lite.ops.subscripts import *
from singa_lite.ops.subscripts import is_basic as is_basic
from singa_lite.ops.tiling import *
from singa_lite.ops.unary import *
from singa_lite.ops.updates import *
from singa_lite.ops.window_functions import *
from singa_lite.transforms.checkpoint import *
from singa_lite.transforms.control_flow import *
from singa_lite.transforms.derivatives import *
