"""The torchrl-ec command."""

import json
import re
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from torchrl_ec.cli import main


@pytest.fixture
def run_command(monkeypatch, capsys):
    def run_with_arguments(*arguments):
        monkeypatch.setattr(sys, "argv", ["torchrl-ec", *map(str, arguments)])
        capsys.readouterr()
        main()
        return capsys.readouterr().out

    return run_with_arguments


def test_evaluate_gives_the_task_score_with_an_interval(run_ppo, run_command):
    run = run_ppo("--task CartPole-v1 --alpha 100")
    output = run_command("evaluate", run, "--episodes", 40)
    mean, low, high = map(float, re.match(r"Score: (\S+) \[(\S+), (\S+)\]", output).groups())
    assert 8 < low < mean < high <= 20 and "40 episodes" in output
    assert run_command("evaluate", run, "--episodes", 40) == output


@pytest.mark.parametrize(
    "flags", ["--task MiniGrid-Empty-5x5-v0", "--task point-maze --bonus none", "--bonus none"]
)
def test_the_video_shows_the_envs_rendering(flags, run_ppo, run_command):
    run_command("video", run := run_ppo(f"{flags} --episode-steps 6"))
    with Image.open(run / "video.gif") as video:
        pixels = np.array(video.convert("RGB")).astype(int)
    assert pixels.std() > 5
    # MiniGrid draws the goal in pure green, which no category code gives.
    assert "MiniGrid" not in flags or (pixels[..., 1] - pixels[..., ::2].max(-1) > 150).sum() > 50


def test_compare_groups_seeds(run_ppo, run_command, tmp_path, monkeypatch):
    settings = [("none", 1), ("none", 2), ("ec", 1)]
    runs = [
        run_ppo(f"--task CartPole-v1 --bonus {b} --seed {s}", tmp_path / f"{b}{s}")
        for b, s in settings
    ]
    figures = []
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda self, *a, **k: figures.append(self)
    )
    run_command("compare", *runs, runs[0], "--out", tmp_path / "comparison.png")
    assert [x.get_text() for x in figures[0].legends[0].texts] == [
        "bonus=none (n=2)",
        "bonus=ec (n=1)",
    ]
    assert len(figures[0].axes[1].lines) == 2 and len(figures[0].axes[1].collections) == 1


def test_the_report_is_self_contained_and_keeps_text_as_text(run_ppo, run_command, tmp_path):
    text = '<script>é&"$x$'
    run = run_ppo("--task point-maze --episode-steps 6", tmp_path / "run").rename(tmp_path / text)
    config = json.loads((run / "config.json").read_bytes())
    (run / "config.json").write_text(json.dumps(config | {"task": "point-maze", "logger": text}))
    run_command("report", run)
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((run / "report.html").read_text(encoding="utf-8"))
    assert text in texts and str(run) in texts and any("warming up" in x for x in texts)
    assert "script" not in dict(tags)
    assert [x["src"][:14] for _, x in tags if "src" in x] == [
        *["data:image/png"] * 2,
        "data:image/gif",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate {}", "no .*policy.pt"),
        ("evaluate {} --episodes 1", "at least 2"),
        ("video {} --out policy.pt", r"\.gif"),
        ("report {}", "no .*config.json"),
        ("compare {}", "no .*config.json"),
    ],
)
def test_bad_input_gives_one_clear_message(arguments, message, run_command, tmp_path):
    with pytest.raises(SystemExit, match=message):
        run_command(*arguments.format(tmp_path).split())
