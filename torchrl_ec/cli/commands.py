"""The subcommands. Each returns the text to print."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from scipy import stats
from tqdm import tqdm

from torchrl_ec._checks import check_count
from torchrl_ec.cli.page import render_page
from torchrl_ec.plots import coverage_map, episode_video, learning_curves
from torchrl_ec.plots.episode import write_plain_video
from torchrl_ec.runs import files
from torchrl_ec.runs.playback import load_curiosity, play_episodes, record_episode
from torchrl_ec.runs.settings import read_config
from torchrl_ec.runs.tasks import EVALUATION_SEED_OFFSET
from torchrl_ec.transforms.diagnosis import diagnose_metrics

_MAX_VIDEO_STEPS = 1000
_DIAGNOSED_ROWS = 8
# Runs that differ only in these are seeds of one configuration.
_IGNORED_SETTINGS = (
    "seed",
    "out",
    "resume",
    "policy",
    "frames",
    "stop_when_solved",
    "device",
    "logger",
    "checkpoint_seconds",
    "workers",
    "collector",
)


def _seed_playback(seed: int) -> int:
    check_count("--seed", seed, 0)
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    return seed + EVALUATION_SEED_OFFSET


def evaluate_run(run: Path, /, episodes: int = 100, seed: int = 0) -> str:
    """Plays the saved policy, and prints its score with a 95% interval.

    Args:
        run: the --out of examples/ppo.py.
        episodes: the number of episodes, in which the policy samples its actions.
        seed: selects the episodes, which training has not seen.
    """
    check_count("--episodes", episodes, 2)
    played = play_episodes(run, episodes, _seed_playback(seed))
    results = list(tqdm(played, total=episodes, unit="episode", leave=False, disable=None))
    scores = np.array([result["score"] for result in results])
    margin = stats.t.ppf(0.975, episodes - 1) * stats.sem(scores)
    success_count = sum(bool(result["success"]) for result in results)
    low, high = stats.binomtest(success_count, episodes).proportion_ci(method="wilson")
    return (
        f"Score: {scores.mean():.4g} [{scores.mean() - margin:.4g}, {scores.mean() + margin:.4g}]\n"
        f"Success rate: {success_count / episodes:.2f} [{low:.2f}, {high:.2f}]\n"
        f"Means of {episodes} episodes, with 95% intervals."
    )


def write_video(run: Path, /, out: Path | None = None, seed: int = 0) -> str:
    """Writes a GIF of one episode, beside the bonus and the nearest memory.

    Args:
        run: the --out of examples/ppo.py.
        out: the GIF to write. By default, video.gif in the run directory.
        seed: selects the episode.
    """
    out = out or run / "video.gif"
    if out.suffix.lower() != ".gif":
        raise ValueError(f"--out must end in .gif, got {out}.")
    curiosity = load_curiosity(run)
    episode, renderings = record_episode(run, _seed_playback(seed), _MAX_VIDEO_STEPS)
    out.parent.mkdir(parents=True, exist_ok=True)
    if curiosity is not None:
        episode_video(episode, curiosity, out, renderings=renderings, show_progress=True)
    elif renderings is not None:
        write_plain_video(renderings, out)
    elif "pixels" in episode:
        write_plain_video(episode["pixels"].movedim(1, -1).numpy().repeat(6, 1).repeat(6, 2), out)
    else:
        raise ValueError(f"The task of {run} renders nothing. Give its env the mode 'rgb_array'.")
    return f"Wrote {out}."


def compare_runs(runs: list[Path], /, out: Path = Path("comparison.png")) -> str:
    """Draws learning curves, with a band of one standard error over each configuration's seeds.

    Args:
        runs: run directories. They are grouped by their settings.
        out: the image to write.
    """
    if not runs:
        raise ValueError("Name at least one run directory.")
    configs = {run.resolve(): read_config(run) for run in runs}
    first = next(iter(configs.values()))
    names = [
        name
        for name in first
        if name not in _IGNORED_SETTINGS
        and (name == "bonus" or any(x.get(name) != first[name] for x in configs.values()))
    ]
    groups = defaultdict(list)
    for run, config in configs.items():
        groups[", ".join(f"{name}={config.get(name)}" for name in names)].append(run)
    labelled = {f"{label} (n={len(group)})": group for label, group in groups.items()}
    out.parent.mkdir(parents=True, exist_ok=True)
    title = "" if "task" in names else first["task"]
    learning_curves(labelled, out, figures=_find_columns(runs), title=title, bands=True)
    return f"Wrote {out}."


def _find_columns(runs: list[Path]) -> list[str]:
    has_cells = any((run / "coverage.json").exists() for run in runs)
    return ["success_rate", "task_return", *(["cells"] if has_cells else [])]


def write_report(run: Path, /, out: Path | None = None) -> str:
    """Writes one self-contained HTML page with the diagnosis, the curves, the coverage and a video.

    Args:
        run: the --out of examples/ppo.py.
        out: the page to write. By default, report.html in the run directory.
    """
    out = out or run / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--out must end in .html, got {out}.")
    config, summary = read_config(run), files.read_json(run / "summary.json")
    rows, diagnosis = files.read_log(run)[-_DIAGNOSED_ROWS:], None
    # The logs of earlier versions lack the metrics that a diagnosis needs.
    if rows and "scored_frames" in rows[-1]:
        means = {
            name: np.mean([row.get(name, 0) for row in rows])
            for name in ("bonus", "signed_task_reward")
        }
        diagnosis = diagnose_metrics(rows[-1] | means)
    with tempfile.TemporaryDirectory() as directory:
        images = {"Learning curves": Path(directory, "curves.png")}
        learning_curves(
            {config["bonus"]: [run]}, images["Learning curves"], figures=_find_columns([run])
        )
        if (run / "coverage.json").exists():
            coverage_map(run, images.setdefault("Coverage", Path(directory, "coverage.png")))
        write_video(run, images.setdefault("One episode", Path(directory, "video.gif")))
        page = render_page(config | {"out": run}, summary, diagnosis, images)
    out.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(out, page)
    return f"Wrote {out}."


COMMANDS: dict[str, Callable[..., str]] = {
    "evaluate": evaluate_run,
    "video": write_video,
    "compare": compare_runs,
    "report": write_report,
}
