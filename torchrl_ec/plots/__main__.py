"""Draws episode.gif, reachability.png and coverage.png into a run directory."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from torchrl_ec.plots import coverage_map, episode_video, reachability_plot
from torchrl_ec.runs import RunError, read_episode
from torchrl_ec.runs.playback import load_curiosity


def draw_run(run_directory: Path) -> list[str]:
    """Draws the images that apply to the run's task and bonus, and returns their file names."""
    curiosity, names = load_curiosity(run_directory), []
    if (run_directory / "coverage.json").exists():
        coverage_map(run_directory, run_directory / "coverage.png")
        names.append("coverage.png")
    if curiosity is None:
        return names
    episode = read_episode(run_directory)
    episode_video(episode, curiosity, run_directory / "episode.gif")
    reachability_plot(episode, curiosity.network, run_directory / "reachability.png")
    return [*names, "episode.gif", "reachability.png"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m torchrl_ec.plots", description=__doc__)
    parser.add_argument("run_directory", type=Path, help="the --out of examples/ppo.py")
    run_directory = parser.parse_args().run_directory
    try:
        names = draw_run(run_directory)
    except FileNotFoundError as error:
        parser.error(f"{error} If the run was interrupted, finish it with --resume.")
    except RunError as error:
        parser.error(str(error))
    if not names:
        parser.error(
            "There is nothing to draw. The run needs --bonus ec or a task with a position."
        )
    sys.stdout.write(f"Wrote {', '.join(names)} in {run_directory}.\n")


if __name__ == "__main__":
    main()
