"""The benchmark tasks. Importing this loads no simulator: :func:`make_env` does."""

from torchrl_ec.envs.tasks import TASKS, make_env
from torchrl_ec.envs.tv import NoisyTV

__all__ = ["TASKS", "NoisyTV", "make_env"]
