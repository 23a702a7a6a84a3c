"""Passes batches of NumPy arrays to the pipeline of a transform."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torchrl.data import Composite, Unbounded

from torchrl_ec import EpisodicCuriosityTransform, IntrinsicRewardTransform, Segment
from torchrl_ec.data.keys import to_path
from torchrl_ec.data.spaces import convert_observation_space, convert_space
from torchrl_ec.data.streams import StreamStates


class ArrayAdapter:
    """Scores the steps of ``env_count`` envs. A single env's values need no batch dimension."""

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        env_count: int,
        curiosity: IntrinsicRewardTransform | None,
        options: dict[str, Any],
    ) -> None:
        if curiosity is not None and options:
            raise ValueError(
                f"Pass {sorted(options)} to the constructor of the transform that you give as "
                "curiosity, or omit curiosity."
            )
        self.transform = EpisodicCuriosityTransform(**options) if curiosity is None else curiosity
        observations, action = (
            convert_observation_space(observation_space),
            convert_space(action_space),
        )
        actions = Composite(
            {} if action is None or isinstance(action, Composite) else {"action": action}
        )
        self.transform.build_from_specs(observations, actions, Composite(reward=Unbounded(1)))
        self._has_entries = isinstance(convert_space(observation_space), Composite)
        self._specs = [observations[key] for key in self.transform.in_keys]
        self._action_spec = (
            actions.get("action", None) if self.transform.scorer.uses_actions else None
        )
        self._env_count, self._states = env_count, StreamStates()

    def _convert_array(self, values: Any, spec: Any = None) -> torch.Tensor:
        # The copy protects the records from an env that reuses its arrays.
        tensor = torch.from_numpy(np.array(values, order="C"))
        if spec is None:
            return tensor.reshape(self._env_count, 1)
        return tensor.to(spec.dtype).reshape(self._env_count, 1, *spec.shape)

    def _read_observations(self, observations: Any) -> tuple[torch.Tensor, ...]:
        tensors = []
        for key, spec in zip(self.transform.in_keys, self._specs, strict=True):
            values = observations
            for name in to_path(key) if self._has_entries else ():
                values = values[name if isinstance(values, Mapping) else int(name)]
            tensors.append(self._convert_array(values, spec))
        return tuple(tensors)

    def _score(self, segment: Segment) -> torch.Tensor | None:
        if self.transform.evaluation:
            self._states.end_episodes(segment.is_first, None)
            return None
        return self.transform.pipeline.compute_bonus(segment, self._states, train=True).bonus

    def start_episodes(self, observations: Any, is_reset: Any = True) -> None:
        mask = self._convert_array(np.broadcast_to(is_reset, self._env_count)).bool()
        if mask.any():
            actions = None if self._action_spec is None else self._action_spec.zero(mask.shape)
            frames, rewards = self._read_observations(observations), torch.zeros(mask.shape)
            self._score(Segment(frames, actions, mask, mask, rewards))

    def score_step(
        self, observations: Any, actions: Any, rewards: Any, is_done: Any, is_reset: Any = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the bonus and the mixed reward. Envs with ``is_reset`` did not step."""
        if np.size(rewards) != self._env_count:
            raise ValueError(
                f"Expected one reward for each of {self._env_count} envs, got the shape "
                f"{np.shape(rewards)}. Reduce the reward to a number in an earlier wrapper."
            )
        reward = self._convert_array(rewards)
        reward = reward if reward.is_floating_point() else reward.double()
        segment = Segment(
            self._read_observations(observations),
            None if self._action_spec is None else self._convert_array(actions, self._action_spec),
            self._convert_array(np.broadcast_to(is_reset, self._env_count)),
            self._convert_array(np.logical_not(is_done)),
            reward.float(),
        )
        added, mixed = self.transform.pipeline.mix_rewards(self._score(segment), reward)
        return added.numpy()[:, 0], mixed.numpy()[:, 0]
