"""Episodic curiosity as a Stable-Baselines3 wrapper."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from torchrl_ec import IntrinsicRewardTransform
from torchrl_ec._checks import require_module
from torchrl_ec.networks.archive import load_archive, save_archive
from torchrl_ec.wrappers._adapter import ArrayAdapter

require_module("stable_baselines3", "sb3")

from stable_baselines3.common.callbacks import BaseCallback  # noqa: E402
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, unwrap_vec_wrapper  # noqa: E402

_PLAIN_TYPES = (int, float, str, list, tuple, dict, type(None))
_MIN_LOG_FRAMES = 128


class VecEpisodicCuriosity(VecEnvWrapper):
    """Adds the bonus to the rewards of a ``VecEnv``, and trains its network.

    Each step's infos have ``"intrinsic_reward"`` and ``"extrinsic_reward"``. Apply ``Monitor`` or
    ``VecMonitor`` first, as ``make_vec_env`` does, so that they log the task's own return. Apply
    ``VecNormalize`` afterwards.

    Args:
        venv: the vector env.
        curiosity: the transform that computes the bonus. By default, a new one.
        training: see :attr:`training`.
        **options: those of :class:`~torchrl_ec.EpisodicCuriosityTransform`.

    Attributes:
        curiosity: the transform, with ``health()`` and ``diagnose()``.
    """

    def __init__(
        self,
        venv: VecEnv,
        curiosity: IntrinsicRewardTransform | None = None,
        training: bool = True,
        **options: Any,
    ) -> None:
        if not isinstance(venv, VecEnv):
            raise TypeError(f"venv must be a VecEnv, got {venv!r}. Create it with make_vec_env().")
        super().__init__(venv)
        spaces = venv.observation_space, venv.action_space
        self._adapter = ArrayAdapter(*spaces, venv.num_envs, curiosity, options)
        self.curiosity, self._options = self._adapter.transform, options
        self.training, self._original_rewards = training, np.zeros(venv.num_envs, np.float32)

    @property
    def training(self) -> bool:
        """While false, the rewards are the task's own, and nothing is learned."""
        return not self.curiosity.evaluation

    @training.setter
    def training(self, value: bool) -> None:
        self.curiosity.evaluation = not value

    def reset(self) -> Any:
        observations = self.venv.reset()
        self._adapter.start_episodes(observations)
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        self._original_rewards = np.array(rewards)
        bonus, mixed = self._adapter.score_step(observations, self._actions, rewards, dones)
        self._adapter.start_episodes(observations, dones)
        for info, added, original in zip(infos, bonus.tolist(), rewards.tolist(), strict=True):
            info.update(intrinsic_reward=added, extrinsic_reward=original)
        return observations, mixed, dones, infos

    def get_original_reward(self) -> np.ndarray:
        """Returns the task's own rewards of the last step."""
        return self._original_rewards.copy()

    def save(self, save_path: str | os.PathLike[str]) -> None:
        """Writes the network, the optimiser, the scale and the options that are plain data."""
        options = {k: v for k, v in self._options.items() if isinstance(v, _PLAIN_TYPES)}
        options.pop("device", None)
        save_archive(save_path, {"options": options, "transform": self.curiosity.state_dict()})

    @classmethod
    def load(
        cls, load_path: str | os.PathLike[str], venv: VecEnv, **options: Any
    ) -> VecEpisodicCuriosity:
        """Wraps ``venv``, with the state that :meth:`save` wrote.

        ``options`` override the saved ones. Pass any module or transform among them again.
        """
        content = load_archive(load_path, "transform", "wrapper", "VecEpisodicCuriosity.save()")
        wrapper = cls(venv, **(options if "curiosity" in options else content["options"] | options))
        wrapper.curiosity.load_state_dict(content["transform"])
        return wrapper


class CuriosityCallback(BaseCallback):
    """Records the metrics of the training env's :class:`VecEpisodicCuriosity` in the logger.

    Pass it as ``model.learn(..., callback=CuriosityCallback())``.
    """

    def _on_training_start(self) -> None:
        wrapper = unwrap_vec_wrapper(self.training_env, VecEpisodicCuriosity)
        if not isinstance(wrapper, VecEpisodicCuriosity):
            raise ValueError("The training env has no bonus. Wrap it in VecEpisodicCuriosity.")
        self._curiosity, self._logged_at = wrapper.curiosity, self.num_timesteps

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        # The rollouts of off-policy algorithms are single steps.
        if self.num_timesteps >= self._logged_at + _MIN_LOG_FRAMES:
            self._logged_at = self.num_timesteps
            for name, value in self._curiosity.health().items():
                self.logger.record(f"curiosity/{name}", value)
