from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from silva_networks.tasks.builtin.air_quality import InverseDistance, air_quality, make_hours
from silva_networks.tasks.builtin.beijing import read_beijing
from silva_networks.tasks.catalog import TaskError
from silva_networks.tasks.run.settings import make_request
from silva_networks.tasks.run.training import fit

HEADER = "year,month,day,hour,PM2.5,TEMP,DEWP,wd,WSPM\n"


@pytest.fixture
def folder(tmp_path):
    """Five stations in a row, of which the middle one is always much dirtier."""
    folder = tmp_path / "beijing_air"
    folder.mkdir()
    sites = "".join(f"S{i},{116 + i / 10},40\n" for i in range(5))
    (folder / "stations.csv").write_text("station,longitude,latitude\n" + sites)
    for i in range(5):
        rows = (f"2015,1,{1 + t // 24},{t % 24},{30 + t % 7 + 40 * (i == 2)},1,-5,W,2\n" for t in range(96))
        (folder / f"PRSA_Data_S{i}_x.csv").write_text(HEADER + "".join(rows))
    return folder


def test_learns_what_inverse_distance_weighting_cannot(folder):
    (experiment,) = air_quality(make_request("air-quality", data=folder.parent))
    experiment.recipe = replace(experiment.recipe, epochs=25, learning_rate=0.03)
    metrics = fit(experiment).metrics
    for name in ("rmse", "transport_residual"):
        assert metrics[f"test_{name}"] < metrics[f"inverse_distance_test_{name}"]


def test_hidden_readings_reach_neither_model_and_wind_blows_along_edges():
    positions = torch.tensor([[0.0, 0], [1, 0], [3, 0]])
    hidden = torch.tensor([[False, True, False]])
    wind = torch.tensor([2.0, 0]).expand(1, 3, 2)
    context = torch.zeros(1, 3, 8)
    one, other = (
        make_hours(positions, torch.tensor([[10, c, 60.0]]), wind, context, hidden) for c in (0, 99)
    )
    assert_close((one.x, one.edges, one.level), (other.x, other.edges, other.level))
    assert_close(InverseDistance(positions, 2)(other)[0, 1], torch.tensor(20.0))
    assert torch.equal(one.edges["edge_velocity"] > 0, torch.lt(*one.edges["edge_index"]))


def test_rows_are_aligned_by_time_and_wind_points_where_the_air_goes(folder):
    rows = "2015,1,1,2,NA,1,-5,n,3\r\n\r\n2015,1,1,0,7,1,-5,NA,2\r\n"
    (folder / "PRSA_Data_S0_x.csv").write_text(HEADER + rows, "utf-8-sig")
    data = read_beijing(folder)
    assert_close(data.pm25[:3, 0], torch.tensor([7, torch.nan, torch.nan]), equal_nan=True)
    assert_close(data.wind[2, :2], torch.tensor([[0.0, -3], [2, 0]]))
    assert_close(data.positions[1] - data.positions[0], torch.tensor([8.518, 0]), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace(",", ";").replace("7.5", "7,5"),
        lambda text: text.replace(",", "\t"),
        str.upper,
        lambda text: "Station S0, hourly\n\n" + text,
    ],
)
def test_files_as_people_save_them(folder, resave):
    (folder / "PRSA_Data_S0_x.csv").write_text(resave(HEADER + "2015,1,1,0,7.5,1,-5,W,2\n"))
    assert read_beijing(folder).pm25[0, 0] == 7.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER.replace("TEMP", "heat"), "must name each of"),
        (HEADER + "2015,1,1,0,-999,1,-5,W,2\n", "Line 2 .* as PM2.5; got '-999'"),
        (HEADER + '2015,1,1,0,"7,5",1,-5,W,2\n', "Line 2 .* as PM2.5; got '7,5'"),
        (HEADER + "2015,1,1,0,7,5,1,-5,W,2\n", "Expected 9 fields in line 2"),
        (HEADER + "2015,1,1,0,7,1,-5,west,2\n", "compass point; got 'west'"),
        (HEADER + "2015,2,30,0,7,1,-5,W,2\n", "no valid year"),
        (HEADER + "2015,1,1,0,7,1,-5,W,2\n" * 2, "Line 3 .* repeats an hour"),
        (HEADER, "no rows"),
        ("", "the file begins ''"),
    ],
)
def test_bad_files_are_explained(folder, text, message):
    (folder / "PRSA_Data_S1_x.csv").write_text(text)
    with pytest.raises(TaskError, match=message):
        read_beijing(folder)
