"""Folders of images, and augmentations. An image is a float32 array (C, H, W) from 0 to 1."""

from singa_lite.images.colors import *
from singa_lite.images.folder import *
from singa_lite.images.geometry import *
from singa_lite.images.reading import *
from singa_lite.images.transform import *
