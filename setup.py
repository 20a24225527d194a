"""Lists the packages. `models/` installs as `singa_lite.models`, so it cannot shadow a user's."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["singa_lite*", "onnx_io*"]), "singa_lite.models"],
    package_dir={"singa_lite.models": "models"},
    package_data={"": ["py.typed"]},
)
