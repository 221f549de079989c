import torch

from silva_networks._torch.memory import peak_bytes


def test_the_profilers_raw_events_give_each_allocation_and_release_in_bytes():
    def action():
        kept = torch.empty(1000, dtype=torch.uint8, device="cpu")
        for size in (4000, 2000):
            kept.new_empty(size)

    assert peak_bytes(action) == 5000
