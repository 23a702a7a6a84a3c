"""The benchmark's fixed tasks, methods and seeds. Changing a task invalidates its results."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from torchrl_ec.scoring.similarity import INSERTION

TUNING_SEEDS = (1, 2)
REPORT_SEEDS = tuple(range(201, 209))


@dataclass(frozen=True)
class Task:
    """A run's score is the mean of ``metric`` over ``frames``, scaled from ``bounds`` to [0, 1]."""

    flags: dict[str, Any]
    """Flags of examples/ppo.py. PPO's settings are the example's defaults for the task."""
    frames: int
    metric: str = "success_rate"
    bounds: tuple[float, float] = (0, 1)
    oracle_options: dict[str, Any] | None = field(default_factory=dict)
    """The options of the oracle, or None if the task has no position."""
    tuning_task: str | None = None
    """The task of the suite whose best scales it uses, instead of tuning its own."""

    @property
    def stops_when_solved(self) -> bool:
        """Such a run counts as 1 for the rest of its budget. The others show any later decline."""
        return self.metric == "success_rate"


# Under this cell size, the velocity of the car has only a sign.
_CAR_CELLS = {"position_key": "observation", "cell_size": 0.1}
TASKS = {
    "doom": Task({"task": "doom-very-sparse"}, 200_000),
    "doom-tv": Task({"task": "doom-very-sparse", "tv": "noise-action"}, 200_000),
    "maze": Task(
        {"task": "maze-no-reward", "maze_size": 8, "held_out_episodes": 0}, 60_000, "cells", (0, 80)
    ),
    "multi-room": Task({"task": "MiniGrid-MultiRoom-N6-v0"}, 160_000),
    "door-key": Task({"task": "MiniGrid-DoorKey-8x8-v0"}, 120_000),
    "key-corridor": Task({"task": "MiniGrid-KeyCorridorS4R3-v0"}, 400_000),
    "car": Task({"task": "MountainCar-v0"}, 100_000, "task_return", (-200, -100), _CAR_CELLS),
    "car-continuous": Task(
        {"task": "MountainCarContinuous-v0"}, 100_000, "task_return", (0, 95), _CAR_CELLS
    ),
    "point": Task({"task": "point-maze"}, 200_000, oracle_options={"cell_size": 0.5}),
    "point-drift": Task({"task": "point-maze-drift"}, 200_000, oracle_options={"cell_size": 0.5}),
    "cart-pole": Task({"task": "CartPole-v1"}, 60_000, "task_return", (0, 500), None),
    "cheetah": Task(
        {"task": "HalfCheetah-v5", "episode_steps": 200}, 100_000, "task_return", (-50, 400), None
    ),
}
SPARSE_TASKS = tuple(name for name in TASKS if name not in ("maze", "cart-pole", "cheetah"))
QUICK_TASKS = ("multi-room", "car", "point")
_LONG_MAZE = replace(TASKS["maze"], frames=150_000, tuning_task="maze")
# The paper's experiments that the suite lacks. claims.py reports them, on fewer seeds.
PAPER_TASKS = {
    "maze-long": _LONG_MAZE,
    "maze-fire": replace(_LONG_MAZE, flags=_LONG_MAZE.flags | {"task": "maze-no-reward-fire"}),
    "ant-no-reward": Task({"task": "ant-no-reward"}, 600_000, "cells", (0, 10), {"cell_size": 0.2}),
}
PAPER_SEEDS = REPORT_SEEDS[:5]
# No task of the suite can end early without a reward, so that part's ablation needs another.
ALL_TASKS = TASKS | PAPER_TASKS | {"lava": Task({"task": "MiniGrid-LavaCrossingS9N2-v0"}, 120_000)}


@dataclass(frozen=True)
class Method:
    """A bonus of examples/ppo.py, and the scales from which tuning selects."""

    bonus: str
    scales: tuple[float | None, ...] = (None,)
    """None stands for the default, which is not tuned."""
    options: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, float] = field(default_factory=dict)
    """Module constants to replace, for an ablation of a part that has no option."""
    flags: dict[str, Any] = field(default_factory=dict)
    """Further flags of examples/ppo.py."""


_SCALES = (0.001, 0.003, 0.01, 0.1)
METHODS = {
    "ec": Method("ec"),
    "ec-paper": Method("ec-paper"),
    "etd": Method("etd", _SCALES),
    "e3b": Method("e3b", _SCALES),
    "icm": Method("icm", (0.001, 0.01, 0.1, 1), {"normalization": "none"}),
    "rnd": Method("rnd", (0.001, 0.01, 0.1, 1), {"normalization": "return_std"}),
    "oracle": Method("oracle", (0.003, 0.01, 0.1, 1)),
    "none": Method("none"),
}
COMPARED_METHODS = tuple(METHODS)
# The sweep and the report include the other methods only by name.
METHODS |= {
    "survival": Method("survival"),
    "ec-paper-full": Method(
        "ec-paper", options={"history": 65_536}, flags={"full_network": True, "device": "cuda"}
    ),
    "ec-no-rarity": Method("ec", options={"lifelong": False}),
    "ec-short-lag": Method("ec", constants={"torchrl_ec.scoring.strided_memory._RECENT_SLOTS": 1}),
    "ec-no-filter": Method("ec", constants={"torchrl_ec.training.influence._MIN_CHANGES": 1e30}),
    "ec-no-survival": Method("ec", constants={"torchrl_ec.scoring.distance._SURVIVAL_BONUS": 0}),
    "ec-fixed-scale": Method("ec", options={"alpha": 0.01}),
    "ec-insertion": Method("ec", options={"alpha": 0.01, "similarity": vars(INSERTION)}),
    "ec-reward-x0.01": Method("ec", options={"task_reward_scale": 0.01}),
    "ec-reward-x100": Method("ec", options={"task_reward_scale": 100}),
}
