"""Optimizers."""

from singa_lite.opt.base import *
from singa_lite.opt.rules import *
