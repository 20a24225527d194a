"""What happens when code is typed from another library's habit.

SINGA's spellings work, and PyTorch's raise an error that gives ours. Both are attached to the
library's classes and modules from here, so that nothing below has to know about them.
"""

from singa_lite.habits import pytorch, singa


def install() -> None:
    singa.install()
    pytorch.install()
