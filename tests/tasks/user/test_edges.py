import numpy as np
import pandas as pd
import pytest

from silva_networks import TaskError
from silva_networks.tasks.user.edges import find_ids, join, node_names, read_edges
from silva_networks.tasks.user.options import DataOptions
from silva_networks.tasks.user.reading import read_table


def graph(tmp_path, text, names=("007", "NA", "Bo")):
    (tmp_path / "e.txt").write_text(text)
    columns = {"x": 0.5, "y": list("aba")} | ({"name": names} if names else {})
    table = read_table(pd.DataFrame(columns), DataOptions(), ["y"])
    edges, _ = read_edges(tmp_path / "e.txt", table, DataOptions())
    return join(node_names(table, find_ids(table, edges, [table["y"]]), edges), edges)[0]


@pytest.mark.parametrize(
    "text",
    [
        "source,target\n007,NA\nNA,Bo\nBo,new\n",
        "007,NA\nNA,Bo\nBo,new\n",
        "citing;cited\n007;NA\nNA;BO\nBo;new\n",
        "To,kind,From\nNA,x,007\nBo,x,NA\nnew,y,Bo\n",
        "# A graph\n# Nodes: 4 Edges: 3\n007 NA\nNA Bo\nBo new\n",
        ",0,1\n0,007,NA\n1,NA,Bo\n2,Bo,new\n",
        "edge_id,node1,node2\n1,007,NA\n2,NA,Bo\n3,Bo,new\n",
        "index,src,dst\n0,007,NA\n1,NA,Bo\n2,Bo,new\n",
        "a,b,time\n007,NA,5\nNA,Bo,6\nBo,new,7\nBo,new,8\n",
    ],
)
def test_edge_lists_give_one_graph(tmp_path, text):
    edges = graph(tmp_path, text)
    assert edges.names == ["007", "NA", "Bo", "new"]
    np.testing.assert_array_equal(edges.matrix(directed=True).toarray(), np.eye(4, k=1))


def test_an_undirected_edge_counts_once_however_it_is_listed(tmp_path):
    edges = graph(tmp_path, "007;NA;0,5\nNA;007;0,5\nNA;Bo;1\nNA;Bo;2\n")
    assert edges.graph(False, 1.0).to_dense().tolist() == [[0, 0.5, 0], [0.5, 0, 3], [0, 3, 0]]
    assert edges.graph(True, 1.0)(edges.graph(True, 1.0).values.new_ones(3, 1)).tolist() == [
        [0.5],
        [0.5],
        [3],
    ]


@pytest.mark.parametrize(
    "text", ["0 1\n1 2\n", "1 2\n2 3\n", "0.0 1.0\n1.0 2.0\n", "0.000e+00 1.000e+00\n1.000e+00 2.000e+00\n"]
)
def test_without_names_the_edges_count_rows(tmp_path, text):
    np.testing.assert_array_equal(graph(tmp_path, text, None).matrix(True).toarray(), np.eye(3, k=1))


@pytest.mark.parametrize(
    ("text", "names", "message"),
    [
        ("7,NA\nNA,Bo\n", ("007", "NA", "Bo"), "'7' where the table has '007'"),
        ("p,q\nq,r\n", ("a1", "b1", "c1"), "in none of its columns"),
        ("1,2\n", None, "from 0 or from 1"),
        ("p,q,1\nq,r,-2\n", ("p", "q", "r"), "'-2' in row 2"),
        ("from,to\np,q\nq,\nq,r\n", ("p", "q", "r"), "row 3 is empty"),
    ],
)
def test_edges_that_do_not_fit_are_explained(tmp_path, text, names, message):
    with pytest.raises(TaskError, match=message):
        graph(tmp_path, text, names)


def notes_on(edges):
    table = read_table(pd.DataFrame({"name": range(12)}), DataOptions(), ())
    listed, notes = read_edges(pd.DataFrame(edges), table, DataOptions())
    return " ".join(notes + join(node_names(table, table["name"], listed), listed)[1])


def test_other_tables_are_not_taken_for_edge_lists():
    with pytest.raises(TaskError, match="adjacency matrix"):
        notes_on(np.eye(12, k=1, dtype=int))
    rows = np.arange(30)
    with pytest.raises(TaskError, match="may number the edges"):
        notes_on({"no": rows, "a": rows % 12, "b": rows % 7})
    tree = {"id": rows[1:12], "parent": rows[1:12] // 2, "strength": 2}
    assert "from column 'id' to 'parent', weighted by 'strength'" in notes_on(tree)


def test_distances_as_weights_and_a_graph_of_lone_nodes_are_named():
    chain = pd.DataFrame({"from": range(11), "to": range(1, 12)})
    assert "Warning" not in notes_on(chain)
    assert "Warning: A larger 'distance'" in notes_on(chain.assign(distance=2))
    assert "Warning: There are 12 nodes, 9 of them without an edge" in notes_on(chain[:2])
