"""What ``examples/ppo.py`` needs besides PPO: settings, the policy and the run directory."""

from torchrl_ec.runs.files import (
    RunError,
    read_episode,
    read_json,
    read_log,
    write_json,
    write_text,
)
from torchrl_ec.runs.log import RunLog
from torchrl_ec.runs.policy import ActorCritic
from torchrl_ec.runs.run import Run
from torchrl_ec.runs.settings import get_task_settings, read_settings
from torchrl_ec.runs.tasks import create_env, get_bonus_keys, load_policy

__all__ = [
    "ActorCritic",
    "Run",
    "RunError",
    "RunLog",
    "create_env",
    "get_bonus_keys",
    "get_task_settings",
    "load_policy",
    "read_episode",
    "read_json",
    "read_log",
    "read_settings",
    "write_json",
    "write_text",
]
