"""examples/ppo.py loses no file, and resumes any run."""

import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from torchrl.envs import ExplorationType, set_exploration_type

from torchrl_ec import runs
from torchrl_ec.plots.__main__ import draw_run

TESTS = Path(__file__).parents[1]
TASK = "--task CartPole-v1"


def read_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock"]
    return {path: path.read_bytes() for path in paths}


def create_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("user data")
    return path


@pytest.mark.parametrize(
    "name", ["logs/notes.txt", "checkpoints/notes.txt", "policy.pt", "curve.png", "log.csv"]
)
def test_conflicting_user_file_is_reported_and_preserved(run_ppo, tmp_path, name):
    path = create_file(tmp_path / "run" / name)
    with pytest.raises(SystemExit, match=f"would overwrite {name.split('/')[0]}"):
        run_ppo(TASK)
    assert read_files(tmp_path) == {path: b"user data"}


def test_other_user_files_survive_a_run_and_its_resumption(run_ppo, tmp_path):
    paths = [create_file(tmp_path / "run" / name) for name in ("notes.txt", "log.partial")]
    run_directory = run_ppo(TASK)
    paths += [create_file(run_directory / name / "notes.txt") for name in ("logs", "checkpoints")]
    run_ppo("--resume --frames 320 --checkpoint-seconds 0")
    assert all(path.read_text() == "user data" for path in paths)


def test_existing_run_is_not_overwritten(run_ppo):
    expected = read_files(run_directory := run_ppo(TASK))
    with pytest.raises(SystemExit, match="holds a run already"):
        run_ppo(TASK)
    assert read_files(run_directory) == expected


def test_default_directories_are_distinct(run_ppo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        run_ppo(f"{TASK} --bonus none", out=None)
    names = {path.parent.name for path in tmp_path.glob("runs/*/summary.json")}
    assert names == {"CartPole-v1-none-0", "CartPole-v1-none-0.1"}


def test_directory_is_claimed_before_the_env_is_built(run_ppo, monkeypatch):
    def create_env_after_second_run():
        with pytest.raises(SystemExit, match="Another run is using"):
            run_ppo(TASK)
        return gymnasium.make("CartPole-v1")

    spec = EnvSpec("Concurrent-v0", create_env_after_second_run)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert runs.read_settings(run_ppo(f"--task {spec.id}"))["task"] == spec.id


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task nowhere", "Unknown task"),
        ("--workers 3", "divide --envs"),
        ("--gamma 5", "--gamma"),
        ("--gae-lambda -1", "--gae-lambda"),
        ("--lr nan", "--lr"),
        ("--epochs 0", "--epochs"),
        ("--seed -1", "--seed"),
        ("--device gpu", "--device"),
        ("--network absent.pt", "--network"),
        ("--logger wandb", "pip install wandb"),
        ("--full-network", "--bonus ec-paper"),
        ("--full-network --bonus ec-paper", "not the shape of an image"),
        ("--tv noise", "needs pixels"),
        ("--bonus oracle", "position"),
        ("""--curiosity '{"capacity": 0}'""", "capacity"),
        ("""--curiosity '{"capacty": 1}'""", "capacty"),
        ("--curiosity lifelong", "JSON object"),
        ("--curiosity []", "JSON object"),
        ("--resume", "config.json"),
    ],
)
def test_invalid_flag_is_reported_and_leaves_no_file(
    run_ppo, tmp_path, monkeypatch, flags, message
):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(SystemExit, match=message):
        run_ppo(f"{TASK} {flags}")
    assert not list(tmp_path.iterdir())


def test_resume_rejects_changed_flags_and_accepts_repeated_ones(run_ppo):
    run_directory = run_ppo(f"{TASK} --gamma 0.9")
    for flag, value in [("--lr", 0.01), ("--gamma", 0.99), ("--bonus", "none")]:
        with pytest.raises(SystemExit, match=f"cannot change {flag}"):
            run_ppo(f"--resume {flag} {value}")
    run_ppo(f"--resume {TASK} --gamma 0.9 --frames 192")
    assert runs.read_log(run_directory)[-1]["frames"] == 192


@pytest.mark.parametrize("removed_count", [1, 2])
def test_resume_preserves_results_whose_checkpoint_is_missing(run_ppo, removed_count):
    run_directory = run_ppo(f"{TASK} --checkpoint-seconds 0")
    for path in sorted(run_directory.glob("checkpoints/*"))[-removed_count:]:
        shutil.rmtree(path)
    expected = read_files(run_directory)
    with pytest.raises(SystemExit, match="checkpoint is missing"):
        run_ppo("--resume")
    assert read_files(run_directory) == expected


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_lone_copy_resumes_after_a_signal(run_ppo, tmp_path, stop_signal):
    script = shutil.copy(TESTS.parent / "examples" / "ppo.py", tmp_path)
    run_directory = tmp_path / "run"
    flags = f"{TASK} --envs 4 --steps 64 --checkpoint-seconds 0 --out {run_directory}".split()
    with subprocess.Popen([sys.executable, script, *flags], cwd=tmp_path) as process:
        while not (run_directory / "log.csv").exists() or len(runs.read_log(run_directory)) < 3:
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(stop_signal)
    before = runs.read_log(run_directory)
    frames = int(before[-1]["frames"]) + 1024
    after = runs.read_log(run_ppo(f"--resume --frames {frames}"))
    assert after[: len(before)] == before
    assert [row["frames"] for row in after] == list(range(256, frames + 1, 256))
    logged_rows = (run_directory / "logs" / "scalars" / "frames.csv").read_text().split()
    assert len(set(logged_rows)) == len(logged_rows)


@pytest.mark.parametrize(
    ("version", "name"), [(1, "grid-ec"), (1, "pendulum-icm"), (2, "cart-pole-ec")]
)
def test_run_of_each_format_opens_and_resumes(run_ppo, tmp_path, version, name):
    """In format 1, the weights and Adam moments were rounded so that they compress.

    ``expected.pt`` has the outputs of the saved policy on ``episode.pt``.
    """
    archive = TESTS / "data" / f"runs_format_{version}.tar.xz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    run_directory = tmp_path / name
    rows, episode = runs.read_log(run_directory), runs.read_episode(run_directory)
    if version == 1:
        assert "coverage.png" in draw_run(run_directory)
        user_file = create_file(run_directory / "policy.pt")
        with pytest.raises(SystemExit, match=r"would overwrite policy\.pt"):
            run_ppo("--resume", run_directory)
        user_file.unlink()

    policy, _ = runs.load_policy(run_ppo("--resume", run_directory))
    expected = torch.load(run_directory / "expected.pt")
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        actual = policy(episode).select(*expected).to_dict()
    torch.testing.assert_close(actual, expected)

    frames = int(rows[-1]["frames"])
    after = runs.read_log(run_ppo(f"--resume --frames {frames + 1}", run_directory))
    assert after[:-1] == rows and after[-1]["frames"] > frames
    # An untrained bonus is 0, so this shows that the bonus was restored.
    assert after[-1]["bonus"] > 0
