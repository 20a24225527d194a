"""Where tensors live."""

from dataclasses import dataclass
from typing import NoReturn

from singa_lite.errors import ArgumentError, StateError


@dataclass(frozen=True)
class Device:
    """Where tensors live. There is only one."""

    name: str


CPU = Device("cpu")


def get_default_device() -> Device:
    """The CPU."""
    return CPU


def create_cpu_device() -> Device:
    """The CPU."""
    return CPU


def create_cuda_gpu() -> NoReturn:
    """Raises, since there is only the CPU."""
    raise StateError("singa_lite runs on the CPU only. Use device.get_default_device().")


def create_cuda_gpu_on(device_id: int) -> NoReturn:
    """Raises, since there is only the CPU."""
    create_cuda_gpu()


def require(device: Device | str | None) -> None:
    """Refuse a device that does not exist."""
    if device not in (None, CPU, CPU.name):
        raise ArgumentError(f"The only device is the CPU, but got {device!r}.")
