import pytest

from replay_trainer.report import plots


@pytest.fixture(autouse=True)
def without_heat_maps(monkeypatch):
    """Drawing them would take longer than the training. `test_continual.py` and the recipe's test draw them."""
    monkeypatch.setattr(plots, "heat_map", lambda result: b"")
