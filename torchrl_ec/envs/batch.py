"""Steps many Gymnasium simulators as one natively batched TorchRL env."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from torchrl_ec._torch import resolve_seed
from torchrl_ec.envs import _spaces
from torchrl_ec.envs.scoreboard import METRIC_NAMES, Scoreboard


class SimulatorBatch(EnvBase):
    """A batch of Gymnasium envs, with far less work per step than ``SerialEnv``.

    An RGB image is named ``"pixels"`` and any other observation ``"observation"``. Entries of a
    ``Dict`` space keep their names, and text is dropped with a warning. ``"info"`` holds the
    episode's ``score``, ``task_return`` and ``success`` so far. If the simulators report a
    ``"position"`` at reset, it also holds that ``position`` and the count of visited ``cells``.

    Args:
        simulators: the envs, all with the same spaces. Closing the batch closes them.
        threads: more than one helps where simulators wait for other processes, as Doom's do.
        seed: seeds the simulators. Defaults to torch's initial seed.

    Attributes:
        reward_threshold: the mean return at which Gymnasium considers the task solved, or None.
    """

    def __init__(
        self, simulators: Sequence[gymnasium.Env], *, threads: int = 1, seed: int | None = None
    ) -> None:
        env_count = len(simulators)
        super().__init__(batch_size=[env_count])
        self.simulators = [Scoreboard(simulator) for simulator in simulators]
        first = self.simulators[0]
        self.reward_threshold = first.reward_threshold
        self._action_space = first.action_space
        self.action_spec = _spaces.create_action_spec(first.action_space, env_count)
        self._is_dict = isinstance(first.observation_space, gymnasium.spaces.Dict)
        self._observation_spaces = _spaces.get_observation_spaces(first.observation_space)

        # Gymnasium has no spec for the info, so only a reset shows whether it has a position.
        first.reset(seed=0)
        self._has_position = first.position is not None
        names = [name for name in METRIC_NAMES if self._has_position or name != "cells"]
        info = Composite({name: Unbounded((env_count,)) for name in names}, shape=[env_count])
        if self._has_position:
            info["position"] = Unbounded((env_count, 2))
        observations = {
            key: _spaces.create_observation_spec(space, env_count)
            for key, space in self._observation_spaces.items()
        }
        self.observation_spec = Composite(observations, info=info, shape=[env_count])
        self.reward_spec = Unbounded((env_count, 1))
        flag = Categorical(2, (env_count, 1), dtype=torch.bool)
        self.done_spec = Composite(
            {key: flag.clone() for key in ("done", "terminated", "truncated")}, shape=[env_count]
        )

        # Rows that a partial step or reset omits repeat their last values.
        self._arrays = {key: spec.zero().numpy() for key, spec in observations.items()}
        self._metrics = np.zeros((len(METRIC_NAMES) + 2, env_count), np.float32)
        self._pool = ThreadPoolExecutor(threads) if threads > 1 else None
        self._thread_count = threads
        self._set_seed(resolve_seed(seed))
        self.is_closed = False

    def _set_seed(self, seed: int | None) -> None:
        states = np.random.SeedSequence(seed).generate_state(len(self.simulators))
        self._seeds: dict[int, int] = dict(enumerate(states.tolist()))

    def _get_rows(self, tensordict: TensorDictBase | None, mask_key: str) -> list[int]:
        mask = None if tensordict is None else tensordict.get(mask_key, None)
        return list(range(len(self.simulators))) if mask is None else mask.nonzero()[:, 0].tolist()

    def _store_observations(self, rows: list[int], observations: Sequence[Any]) -> None:
        if not rows:
            return
        for key, space in self._observation_spaces.items():
            values = [entries[key] for entries in observations] if self._is_dict else observations
            self._arrays[key][rows] = _spaces.convert_observations(space, values)
        self._metrics.T[rows] = [self.simulators[row].get_metrics() for row in rows]

    def _build_output(self, flags: np.ndarray, **arrays: np.ndarray) -> TensorDictBase:
        metrics = self._metrics.copy()
        info: dict[str, np.ndarray] = dict(zip(METRIC_NAMES, metrics, strict=False))
        if self._has_position:
            info["position"] = metrics[-2:].T.copy()
        else:
            del info["cells"]
        arrays |= {key: array.copy() for key, array in self._arrays.items()}
        arrays |= {"terminated": flags[0], "truncated": flags[1], "done": flags[0] | flags[1]}
        return self._convert_arrays(arrays).set("info", self._convert_arrays(info))

    def _convert_arrays(self, arrays: dict[str, np.ndarray]) -> TensorDictBase:
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        return TensorDict(tensors, self.batch_size, device=self.device)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        rows = self._get_rows(tensordict, "_reset")
        results = [self.simulators[row].reset(seed=self._seeds.pop(row, None)) for row in rows]
        self._store_observations(rows, [observation for observation, _ in results])
        return self._build_output(np.zeros((2, len(self.simulators), 1), bool))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = _spaces.convert_actions(
            self._action_space, tensordict["action"].numpy(force=True)
        )
        simulators, rows = self.simulators, self._get_rows(tensordict, "_step")

        def step_rows(indices: list[int]) -> dict[int, tuple[Any, ...]]:
            return {row: simulators[row].step(actions[row]) for row in indices}

        if self._pool is None:
            results = step_rows(rows)
        else:
            results, stride = {}, self._thread_count
            for chunk in self._pool.map(step_rows, [rows[i::stride] for i in range(stride)]):
                results |= chunk
        reward = np.zeros((len(simulators), 1), np.float32)
        flags = np.zeros((2, len(simulators), 1), bool)
        if rows:
            observations, rewards, terminated, truncated, _ = zip(*results.values(), strict=True)
            rows = list(results)
            self._store_observations(rows, observations)
            reward[rows, 0], flags[:, rows, 0] = rewards, (terminated, truncated)
        return self._build_output(flags, reward=reward)

    def close(self, *, raise_if_closed: bool = True) -> None:
        if not self.is_closed:
            for simulator in self.simulators:
                simulator.close()
            if self._pool is not None:
                self._pool.shutdown()
        self.is_closed = True
