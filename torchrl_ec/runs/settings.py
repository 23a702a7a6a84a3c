"""The settings of a run: per-task defaults, validation, and their restoration on resume."""

from __future__ import annotations

import dataclasses
import fnmatch
import importlib.util
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from torchrl_ec._checks import check_count, check_range, require_module
from torchrl_ec.envs.tasks import strip_package_prefix
from torchrl_ec.runs.files import PathLike, RunError, read_json
from torchrl_ec.scoring.similarity import INSERTION


@dataclasses.dataclass(frozen=True)
class TaskSettings:
    """What depends on the task. A flag with the same name overrides a field."""

    envs: int = 16
    steps: int = 128
    epochs: int = 3
    minibatch: int = 128
    lr: float = 5e-4
    gae_lambda: float = 0.97
    entropy: float = 0.015
    log_std: float = -0.7
    policy_inputs: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    """Overrides an observation's encoder. With None, the policy does not read it."""
    pretrain_task: str | None = None
    """The task on which ``ec-paper`` pre-trains, if it is another one."""
    is_procedural_maze: bool = False
    """Whether the task has a size and held-out levels."""
    paper_preset: str = "dmlab"
    """The authors' settings of the bonus for this family of tasks."""

    def get_paper_options(self, trains_network: bool) -> dict[str, Any]:
        """The options of ``EpisodicCuriosityTransform.paper``."""
        return {"preset": self.paper_preset} | ({"k": 5} if trains_network else {})


# MiniGrid steps are cheap, so many envs amortise the cost of each policy call.
_MINIGRID = {"envs": 32, "steps": 32, "lr": 1e-3, "gae_lambda": 0.85, "entropy": 0.01}
_MINIGRID_WITH_OBJECTS = {
    # With faster updates, the policy stops using the object actions before they are rewarded.
    "minibatch": 256,
    "lr": 1e-3,
    "gae_lambda": 0.95,
    "entropy": 0.02,
    # The level has a single target, so the mission is redundant.
    "policy_inputs": {"observation": "grid", "mission": None},
}
# The first pattern that matches the task applies.
TASK_SETTINGS: dict[str, dict[str, Any]] = {
    "MiniGrid-KeyCorridor*": _MINIGRID_WITH_OBJECTS,
    "MiniGrid-ObstructedMaze*": _MINIGRID_WITH_OBJECTS,
    "MiniGrid-*": {**_MINIGRID, "policy_inputs": {"observation": "grid"}},
    "BabyAI-*": {**_MINIGRID, "policy_inputs": {"observation": "grid"}},
    # As in the paper, the network pre-trains where a random policy visits the whole maze.
    "doom-*": {"pretrain_task": "doom-dense"},
    "maze-*": {"is_procedural_maze": True},
    # Larger actions make the ant jump, which ends the episode. Only curiosity reads the camera.
    "ant-*": {
        "minibatch": 256,
        "lr": 3e-4,
        "gae_lambda": 0.9,
        "log_std": -1.5,
        "policy_inputs": {"pixels": None},
        "paper_preset": "ant",
    },
    "*": {},
}
_MINIMUM_COUNTS = {
    **dict.fromkeys(("frames", "envs", "steps", "epochs", "minibatch", "episode_steps"), 1),
    **dict.fromkeys(("seed", "workers", "pretrain_frames", "held_out_episodes"), 0),
}
_RANGES = {
    **dict.fromkeys(("gamma", "gae_lambda"), (0, 1)),
    **dict.fromkeys(("lr", "entropy", "checkpoint_seconds"), (0, math.inf)),
    "alpha": (-math.inf, math.inf),
    "log_std": (-20, 20),
    "seed": (0, 2**32),
}
_CHANGEABLE_ON_RESUME = ("frames", "device", "checkpoint_seconds", "stop_when_solved")


def get_task_settings(task: str) -> TaskSettings:
    """Returns the entry of ``TASK_SETTINGS`` for a task name or a Gymnasium id."""
    name = strip_package_prefix(task)
    pattern = next(pattern for pattern in TASK_SETTINGS if fnmatch.fnmatchcase(name, pattern))
    return TaskSettings(**TASK_SETTINGS[pattern])


def read_config(run_directory: PathLike) -> dict[str, Any]:
    """Returns a run's ``config.json``, with the present names of the options of its bonus."""
    config = read_json(Path(run_directory, "config.json"))
    # Only the runs that were made before the present default bonus have this flag.
    if config.pop("continuity", None) is not None:
        options = config["curiosity"]
        for name in ("search", "fade", "combine", "lifelong"):
            options.pop(name, None)
        if config["bonus"] == "ec-paper":
            options["preset"] = "dmlab"
        elif fields := {name: options.pop(name) for name in vars(INSERTION) if name in options}:
            options["similarity"] = vars(INSERTION) | fields
    return config


def read_settings(run_directory: PathLike | None) -> dict[str, Any]:
    """Returns the flags of the run in ``run_directory``, with the types of the command line."""
    if run_directory is None:
        raise RunError("--resume needs the run directory. Add --out.")
    try:
        config = read_config(run_directory)
    except FileNotFoundError as error:
        raise RunError(f"{error} To start a new run, omit --resume.") from error
    config.pop("policy", None)
    return config | {
        "out": Path(run_directory),
        "resume": True,
        "curiosity": json.dumps(config["curiosity"]),
        "network": config["network"] and Path(config["network"]),
    }


def resolve_settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Validates ``flags``. Replaces each None with the resumed run's value or the task's."""
    if flags["resume"]:
        defaults = read_settings(flags["out"])
    else:
        defaults = dataclasses.asdict(get_task_settings(flags["task"]))
    settings: dict[str, Any] = {
        name: defaults.get(name) if value is None else value for name, value in flags.items()
    }
    try:
        _validate_values(settings)
        _validate_system(settings)
    except (ValueError, ImportError) as error:
        raise RunError(str(error)) from error
    settings["curiosity"] = json.dumps(json.loads(settings["curiosity"]))
    for name, value in settings.items() if flags["resume"] else ():
        if name not in _CHANGEABLE_ON_RESUME and value != defaults.get(name, value):
            raise RunError(
                f"--resume cannot change {_format_flag(name)} from {defaults[name]} to {value}. "
                "Omit the flag, or start a new run with another --out."
            )
    return settings


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _validate_values(settings: Mapping[str, Any]) -> None:
    for name, minimum in _MINIMUM_COUNTS.items():
        if settings[name] is not None:
            check_count(_format_flag(name), settings[name], minimum)
    for name, bounds in _RANGES.items():
        if settings[name] is not None:
            check_range(_format_flag(name), settings[name], *bounds)
    if settings["full_network"] and (settings["bonus"] != "ec-paper" or settings["network"]):
        raise ValueError("--full-network needs --bonus ec-paper, and no --network.")
    if settings["envs"] % max(1, settings["workers"]):
        raise ValueError(f"--workers must be 0, or divide --envs ({settings['envs']}).")
    try:
        options = json.loads(settings["curiosity"])
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise ValueError(
            """--curiosity must be a JSON object, such as '{"lifelong": false}', """
            f"got {settings['curiosity']!r}."
        )


def _validate_system(settings: Mapping[str, Any]) -> None:
    logger = settings["logger"]
    if logger != "csv" and importlib.util.find_spec(logger) is None:
        raise ImportError(f"--logger {logger} needs its package. Run: pip install {logger}")
    if settings["collector"] == "ray":
        require_module("ray", "ray")
    if settings["network"] is not None and not Path(settings["network"]).is_file():
        raise ValueError(f"--network {settings['network']} is not a file. Name a run's network.pt.")
    try:
        torch.zeros(1, device=settings["device"]).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"--device {settings['device']} is unavailable. Use --device cpu. {error}"
        ) from error
