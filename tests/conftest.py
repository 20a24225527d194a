import pytest

from onnx_io.importing.handover import HandedOver


@pytest.fixture
def no_handover(monkeypatch):
    """Fail if any node goes to another runtime."""
    monkeypatch.setattr(HandedOver, "read", lambda op, *_: pytest.fail(f"Handed over {op}."))
