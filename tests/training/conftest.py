import pytest


@pytest.fixture
def no_rescue(monkeypatch):
    """Makes an error lose the steps since the last checkpoint, as a kill does."""
    monkeypatch.setattr("distdispatch.training.saving.checkpoints.Checkpoints.rescue", lambda _: 0)
