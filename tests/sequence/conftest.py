import pytest

from replay_trainer.evaluate import continual_display


@pytest.fixture(autouse=True)
def without_heat_maps(monkeypatch):
    """Drawing them would take longer than the training. `test_continual.py` and the recipe's test draw them."""
    monkeypatch.setattr(continual_display, "heat_map", lambda result: b"")
