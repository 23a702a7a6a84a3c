"""Episodic curiosity as Gymnasium wrappers."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_ec import IntrinsicRewardTransform
from torchrl_ec._checks import require_module
from torchrl_ec.wrappers._adapter import ArrayAdapter

require_module("gymnasium", "gymnasium")

import gymnasium  # noqa: E402
from gymnasium.vector import AutoresetMode  # noqa: E402


class EpisodicCuriosity(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Adds the bonus to the reward of one env, and trains its network.

    Each step's info has ``"intrinsic_reward"`` and ``"extrinsic_reward"``. For several envs, use
    :class:`VectorEpisodicCuriosity`, so that one network learns from all of them.

    Args:
        env: the env. Wrap it in ``RecordEpisodeStatistics`` first to log the task's own return.
        curiosity: the transform that computes the bonus. By default, a new one.
        **options: those of :class:`~torchrl_ec.EpisodicCuriosityTransform`.

    Attributes:
        curiosity: the transform, with ``health()``, ``diagnose()``, ``evaluation`` and
            ``state_dict()``.

    Examples:
        >>> env = EpisodicCuriosity(gymnasium.make("MountainCar-v0"))
        >>> observation, info = env.reset(seed=0)
        >>> env.step(0)[-1]["extrinsic_reward"]
        -1.0
    """

    def __init__(
        self, env: gymnasium.Env, curiosity: IntrinsicRewardTransform | None = None, **options: Any
    ) -> None:
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise TypeError("env is a vector env. Wrap it in VectorEpisodicCuriosity.")
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, _disable_deepcopy=True, curiosity=curiosity, **options
        )
        gymnasium.Wrapper.__init__(self, env)
        self._adapter = ArrayAdapter(env.observation_space, env.action_space, 1, curiosity, options)
        self.curiosity = self._adapter.transform

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._adapter.start_episodes(observation)
        self._is_done = False
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # Under the Autoreset wrapper, the step after an episode's end is a reset.
        is_reset, self._is_done = self._is_done, bool(terminated or truncated)
        bonus, mixed = self._adapter.score_step(
            observation, action, reward, self._is_done, is_reset
        )
        info = {**info, "intrinsic_reward": bonus.item(), "extrinsic_reward": reward}
        return observation, mixed.item(), terminated, truncated, info


class VectorEpisodicCuriosity(gymnasium.vector.VectorWrapper):
    """As :class:`EpisodicCuriosity`, for a vector env in any of the three auto-reset modes.

    Args:
        env: the vector env.
        curiosity: the transform that computes the bonus. By default, a new one.
        **options: those of :class:`~torchrl_ec.EpisodicCuriosityTransform`.
    """

    def __init__(
        self,
        env: gymnasium.vector.VectorEnv,
        curiosity: IntrinsicRewardTransform | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(env, gymnasium.vector.VectorEnv):
            raise TypeError(f"env must be a vector env, got {env!r}. Wrap it in EpisodicCuriosity.")
        super().__init__(env)
        spaces = env.single_observation_space, env.single_action_space
        self._adapter = ArrayAdapter(*spaces, env.num_envs, curiosity, options)
        self.curiosity = self._adapter.transform
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._will_reset = np.zeros(env.num_envs, bool)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        # The env removes the mask from the options.
        is_reset = np.array((options or {}).get("reset_mask", True))
        observations, infos = self.env.reset(seed=seed, options=options)
        self._adapter.start_episodes(observations, is_reset)
        self._will_reset = self._will_reset & ~is_reset
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        is_done = np.logical_or(terminated, truncated)
        bonus, mixed = self._adapter.score_step(
            observations, actions, rewards, is_done, self._will_reset
        )
        if self._mode is AutoresetMode.SAME_STEP:
            self._adapter.start_episodes(observations, is_done)
        self._will_reset = is_done & (self._mode is AutoresetMode.NEXT_STEP)
        for name, values in (("intrinsic_reward", bonus), ("extrinsic_reward", np.array(rewards))):
            infos = {**infos, name: values, f"_{name}": np.ones_like(is_done)}
        return observations, mixed, terminated, truncated, infos
