import pytest


@pytest.fixture
def no_report(monkeypatch):
    """For tests of many runs: drawing the page costs more than a tiny run's training."""
    monkeypatch.setattr("silva_networks.tasks.run.runs.report_run", lambda *_: "")
