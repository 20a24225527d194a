"""Optimizers and their schedules."""

from singa_lite.opt.base import *
from singa_lite.opt.data_parallel import *
from singa_lite.opt.lbfgs import *
from singa_lite.opt.muon import *
from singa_lite.opt.norms import *
from singa_lite.opt.rules import *
from singa_lite.opt.schedules import *
from singa_lite.opt.state import *
