"""The operators, a file per family. Users reach them through `singa_lite.autograd`."""
