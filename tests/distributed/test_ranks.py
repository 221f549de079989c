"""DDP and FSDP2 give the single-process gradient, or refuse. `ranks.py` has the scenarios."""

import pytest
from distributed.ranks import family_outcomes, outcomes

import silva_networks as silva

pytestmark = pytest.mark.cpu("gloo")


def test_two_processes():
    """One test, so that parallel test workers do not each start the processes."""
    found = outcomes()
    assert found["DEQLayer"]["steps differ"]
    assert found["preset"]
    for key, pair in family_outcomes().items():
        assert pair == {"DDP": "exact", "FSDP2": "exact"}, key
    for scenario, expected in {"options": "exact", "results": "exact", "inside": "refused"}.items():
        assert found[scenario] == dict.fromkeys(found[scenario], expected)
    for key in silva.available_silva_families():  # Each part in turn, sharded on its own.
        assert set(found[key].values()) <= {"exact", "refused"}, (key, found[key])
