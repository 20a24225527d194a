"""Primitives on arrays: each has a shape rule and a NumPy implementation.

A primitive takes arrays by position and settings by keyword. Given NumPy arrays it computes; given
a `Symbol` it is recorded. Nothing here writes to its inputs.
"""

from singa_lite.backend.elementwise import *
from singa_lite.backend.indexing import *
from singa_lite.backend.layout import *
from singa_lite.backend.primitive import *
from singa_lite.backend.products import *
from singa_lite.backend.reductions import *
from singa_lite.backend.symbol import *
from singa_lite.backend.windows import *
