"""Builds any task by its name."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchrl.envs import TransformedEnv

from torchrl_ec._checks import check_count, require_module
from torchrl_ec.envs.tv import Kind, NoisyTV

if TYPE_CHECKING:
    import gymnasium

_MAZES = ("sparse", "very-sparse", "doors", "no-reward", "no-reward-fire", "dense")
TASKS = (
    *(f"doom-{variant}" for variant in ("dense", "sparse", "very-sparse")),
    *(f"maze-{variant}" for variant in _MAZES),
    *(f"ant-{variant}" for variant in ("no-reward", "escape")),
    "point-maze",
    "point-maze-drift",
)
# The simulator's class, the package that it needs, and the extra that brings it.
_FAMILIES = {
    "doom": ("MyWayHome", "vizdoom", "examples"),
    "maze": ("Maze", "vizdoom", "examples"),
    "ant": ("Ant", "mujoco", "ant"),
    "point": ("PointMaze", "gymnasium", "examples"),
}


def make_env(
    task: str,
    num_envs: int = 1,
    *,
    tv: Kind | None = None,
    seed: int | None = None,
    episode_steps: int | None = None,
    **options: Any,
) -> TransformedEnv:
    """Builds a batch of one task, with ``batch_size == [num_envs]``.

    Args:
        task: one of ``TASKS``, or any Gymnasium id, MiniGrid's included.
        num_envs: the size of the batch.
        tv: adds a :class:`NoisyTV` of this kind.
        seed: seeds the simulators and the TV. Defaults to torch's initial seed.
        episode_steps: the step count at which an episode is truncated. Defaults to the task's own.
        **options: go to the simulator: ``resolution`` and ``max_steps``, and ``size`` and
            ``held_out`` for mazes. For a Gymnasium id, they go to ``gymnasium.make``.

    Examples:
        >>> env = make_env("doom-very-sparse", 2)
        >>> env.rollout(3)["pixels"].shape
        torch.Size([2, 3, 3, 30, 40])
        >>> env.close()
    """
    check_count("num_envs", num_envs)
    require_module("gymnasium", "examples")
    from torchrl_ec.envs.batch import SimulatorBatch

    if episode_steps is not None:
        check_count("episode_steps", episode_steps)
        has_own_limit = task in TASKS or is_minigrid(task)
        options["max_steps" if has_own_limit else "max_episode_steps"] = episode_steps
    noisy_tv = None if tv is None else NoisyTV(tv, seed=seed)
    create_simulator = _get_simulator_factory(task)
    simulators = [create_simulator(**options) for _ in range(num_envs)]
    # os.process_cpu_count() needs Python 3.13.
    core_count = getattr(os, "process_cpu_count", os.cpu_count)() or 1
    # Threads help only where a step waits for another process, which releases the GIL.
    use_threads = core_count > 1 and getattr(simulators[0], "runs_in_subprocess", False)
    thread_count = min(num_envs, 2 * core_count) if use_threads else 1
    env = TransformedEnv(SimulatorBatch(simulators, threads=thread_count, seed=seed))
    return env if noisy_tv is None else env.append_transform(noisy_tv)


def strip_package_prefix(task: str) -> str:
    """Returns ``Id`` for a Gymnasium id of the form ``package:Id``, and otherwise ``task``."""
    return task.rpartition(":")[2]


def is_minigrid(task: str) -> bool:
    return strip_package_prefix(task).startswith(("MiniGrid-", "BabyAI-"))


def _get_simulator_factory(task: str) -> Callable[..., gymnasium.Env]:
    if task in TASKS:
        family, variant = task.split("-", 1)
        name, package, extra = _FAMILIES[family]
        require_module(package, extra)
        module = importlib.import_module(f"torchrl_ec.envs.{family}")
        return functools.partial(getattr(module, name), variant)
    if is_minigrid(task):
        require_module("minigrid", "examples")
        from torchrl_ec.envs._minigrid import MiniGridAdapter

        return lambda **options: MiniGridAdapter(_create_gymnasium_env(task, **options))
    return functools.partial(_create_gymnasium_env, task)


def _create_gymnasium_env(task: str, **options: Any) -> gymnasium.Env:
    import gymnasium

    try:
        return gymnasium.make(task, **{"disable_env_checker": True, **options})
    except gymnasium.error.DependencyNotInstalled as error:
        raise ImportError(f"The task {task!r} needs a missing package. {error}") from error
    except gymnasium.error.Error as error:
        raise ValueError(
            f"Unknown task {task!r}. Use one of {', '.join(TASKS)}, or a Gymnasium id, written "
            f"'package:Id' if a package registers it. {error}"
        ) from error
