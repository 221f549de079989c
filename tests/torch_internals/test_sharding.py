"""The refusals themselves are tested on two processes, in `tests/distributed`."""

import pytest
import torch
from torch import distributed
from torch.distributed import fsdp

from silva_networks._torch import sharding

pytestmark = pytest.mark.cpu("gloo runs on the host")


def test_the_wrappers_still_have_the_names_by_which_they_are_recognised():
    kinds = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel, torch.nn.parallel.DistributedDataParallel)
    assert {kind.__name__ for kind in kinds} <= sharding._REMEDIES.keys()


def test_a_collective_is_counted(monkeypatch):
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        monkeypatch.setattr(
            distributed.ProcessGroup, "size", lambda _: 2
        )  # A lone process may do as it likes.
        with sharding.no_collectives():
            torch.ones(1).sum()
        with pytest.raises(NotImplementedError, match="collective"), sharding.no_collectives():
            distributed.all_reduce(torch.ones(1))
    finally:
        distributed.destroy_process_group()
