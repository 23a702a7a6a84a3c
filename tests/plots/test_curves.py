"""Plots of a run's log and coverage."""

import json

import pytest
from PIL import Image

from torchrl_ec.plots import coverage_map, learning_curves


def test_curves_depend_on_the_values_and_not_on_the_csv_dialect(tmp_path):
    def render_curves(content):
        (tmp_path / "log.csv").write_text(content, encoding="utf-8")
        learning_curves({"run": [tmp_path]}, tmp_path / "curve.png", figures=["score"])
        return (tmp_path / "curve.png").read_bytes()

    expected = render_curves("frames,score\n128,8.5\n256,16.5\n")
    assert render_curves("\ufeffframes, score\n128, 8.5\n256, 16.5\n") == expected
    assert render_curves("frames,score\n128,8.5\n256,1.5\n") != expected


@pytest.mark.parametrize("cell", ["-3,4", "100000000,100000000", "0,-1000000000000"])
def test_coverage_map_draws_cells_at_any_distance(tmp_path, cell):
    periods = [{"frames": 0, "visits": {"0,0": 1, cell: 5}}]
    (tmp_path / "coverage.json").write_text(json.dumps(periods))
    coverage_map(tmp_path, tmp_path / "coverage.png")
    with Image.open(tmp_path / "coverage.png") as image:
        assert len(image.getcolors(2**24)) > 10


def test_coverage_map_without_positions_is_reported(tmp_path):
    with pytest.raises(FileNotFoundError, match="position"):
        coverage_map(tmp_path, tmp_path / "coverage.png")
