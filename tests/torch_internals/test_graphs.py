import pytest
import torch

from silva_networks._torch.graphs import stored_entries, to_coo


def test_an_uncoalesced_matrix_shows_its_entries_as_stored():
    matrix = torch.sparse_coo_tensor([[1, 1], [0, 0]], [2.0, 3.0], (2, 2), check_invariants=True)
    assert [part.tolist() for part in stored_entries(matrix)] == [[[1, 1], [0, 0]], [2.0, 3.0]]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_csr_matrix_can_be_read_under_a_transform():
    matrix = (2 * torch.eye(3)).to_sparse_csr()
    gradient = torch.func.grad(lambda x: x @ to_coo(matrix).coalesce().values())(torch.ones(3))
    assert gradient.tolist() == [2.0] * 3
