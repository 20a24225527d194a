"""The namespace of the Python array API standard, which `x.__array_namespace__()` returns.

It only gives our operators the standard's names and signatures, so its functions carry gradients,
compile and export as those do. The standard documents them: https://data-apis.org/array-api/.
"""

from math import e as e
from math import inf as inf
from math import nan as nan
from math import pi as pi

from singa_lite.array_api import einops_backend as einops_backend
from singa_lite.array_api import linalg as linalg
from singa_lite.array_api.creation import *
from singa_lite.array_api.data_types import *
from singa_lite.array_api.elementwise import *
from singa_lite.array_api.linalg import matmul as matmul
from singa_lite.array_api.linalg import matrix_transpose as matrix_transpose
from singa_lite.array_api.linalg import tensordot as tensordot
from singa_lite.array_api.linalg import vecdot as vecdot
from singa_lite.array_api.manipulation import *
from singa_lite.array_api.searching import *
from singa_lite.array_api.statistics import *

VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
__array_api_version__ = VERSIONS[-1]

newaxis = None
