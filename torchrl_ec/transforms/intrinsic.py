"""The public interface that all intrinsic rewards share."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase, unravel_key
from tensordict.utils import NestedKey
from torchrl.data import Composite
from torchrl.envs import EnvBase
from torchrl.record.loggers import Logger

from torchrl_ec._checks import check_range
from torchrl_ec._torch import decode_json, encode_json, isolate_autograd
from torchrl_ec.data.batch import Trajectories
from torchrl_ec.data.keys import (
    find_nearest_key,
    get_copy_key,
    get_sibling_key,
    get_stream_shape,
    is_observation_key,
    read_action,
    to_key_list,
)
from torchrl_ec.data.specs import describe_tensor
from torchrl_ec.data.streams import StreamStates
from torchrl_ec.networks.archive import FORMAT_VERSION, check_format_version
from torchrl_ec.networks.formats import migrate_transform_state
from torchrl_ec.pipeline import Auto, RewardPipeline
from torchrl_ec.scoring.scorer import Scorer
from torchrl_ec.transforms.chain import apply_reward_transforms
from torchrl_ec.transforms.diagnosis import Diagnosis, diagnose_metrics
from torchrl_ec.transforms.stepping import SteppingTransform

# Without a spec, the number of categories of an observation is unknown.
_MIN_CATEGORIES = 4096


class IntrinsicRewardTransform(SteppingTransform):
    """Adds the bonus of a :class:`Scorer` to the reward.

    Append it to an env, or call it on each batch of a collector. Either way it trains the scorer,
    and writes under ``"next"`` what it added, the env's own reward, and their mix as the reward.
    ``alpha`` and ``task_reward_scale`` can be assigned at any time.

    Args:
        scorer: computes the bonus.
        in_keys: the observations to read. By default, the one observation.
        out_keys: where to write the bonus and the env's own reward. By default
            ``"intrinsic_reward"`` and ``"extrinsic_reward"``, beside the reward.
        reward_key: the reward to add to. By default, the nearest to the observation. Agents
            that share a reward add the mean of their bonuses to it, and the components of a
            vector reward each get an equal part of the bonus.
        alpha: the scale of the bonus. ``"auto"`` derives it from the task's rewards, and reduces
            it as the task's return improves. It suits a bonus with a standard deviation near 1.
            A loaded state's fixed scale replaces ``"auto"``.
        task_reward_scale: the factor on the env's own reward.
        device: where the scorer runs. By default, it follows the env or the data, and ``to()``.
    """

    _read_only_options: ClassVar[tuple[str, ...]] = ("scorer", "reward_key", "device")

    def __init__(
        self,
        scorer: Scorer,
        *,
        in_keys: NestedKey | Sequence[NestedKey] | None = None,
        out_keys: NestedKey | Sequence[NestedKey] | None = None,
        reward_key: NestedKey | None = None,
        alpha: float | Auto = "auto",
        task_reward_scale: float = 1.0,
        device: torch.device | str | None = None,
    ) -> None:
        if not isinstance(scorer, Scorer):
            raise TypeError(f"scorer must be an instance of Scorer, got {scorer!r}.")
        out_keys = to_key_list(out_keys)
        if len(set(out_keys)) != len(out_keys) or len(out_keys) > 2:
            raise ValueError(
                "out_keys takes the key of the bonus and, optionally, another for the env's own "
                f"reward. Got {out_keys}."
            )
        if reward_key is not None:
            reward_key = unravel_key(reward_key if isinstance(reward_key, str) else (*reward_key,))
        super().__init__(RewardPipeline(scorer, device), to_key_list(in_keys), out_keys, reward_key)
        self.alpha, self.task_reward_scale = alpha, task_reward_scale
        self._batch_states = StreamStates()
        self._resumed: StreamStates | None = None
        self._is_copied = False

    def __setattr__(self, name: str, value: Any) -> None:
        is_built = name in ("in_keys", "out_keys") and getattr(self, "_reward_key", None)
        if name in self._read_only_options or is_built:
            raise AttributeError(f"{name} is read-only. Pass it to the constructor instead.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # Both clone() and every kind of copy call this.
        state, self._is_copied = super().__getstate__(), True
        return {**state, "_is_copied": False}

    def clone(self) -> Any:
        """Returns a transform that shares the scorer and the scale, but not the episodes."""
        duplicate = super().clone()
        duplicate._batch_states, duplicate._resumed = StreamStates(), None
        duplicate._is_copied = False
        return duplicate

    @property
    def scorer(self) -> Any:
        """The scorer. In an env, it has been built."""
        if self._env is not None:
            self._get_reader()
        return self.pipeline.scorer

    @property
    def alpha(self) -> float | Auto:
        """The scale of the bonus. :meth:`health` reports the current value of ``"auto"``."""
        return self.pipeline.alpha

    @alpha.setter
    def alpha(self, value: float | Auto) -> None:
        if value != "auto":
            check_range("alpha", value, 0)
        self.pipeline.alpha, self.pipeline.has_explicit_alpha = value, value != "auto"

    @property
    def task_reward_scale(self) -> float:
        """The factor on the env's own reward."""
        return self.pipeline.task_reward_scale

    @task_reward_scale.setter
    def task_reward_scale(self, value: float) -> None:
        check_range("task_reward_scale", value)
        self.pipeline.task_reward_scale = value

    @property
    def reward_key(self) -> NestedKey | None:
        """The key of the reward that the bonus is added to."""
        return self._reward_key

    @property
    def evaluation(self) -> bool:
        """While true, the env's reward is unchanged, and nothing is learned or memorised.

        ``eval()`` does not do this, because TorchRL calls it on every transform that it attaches.
        """
        return self._attachment.evaluation

    @evaluation.setter
    def evaluation(self, value: bool) -> None:
        self._attach()
        if value and self._batch_states.table is None and self._resumed is None:
            self._warn_if_copied("evaluation has no effect on them")
        self._attachment.evaluation = value

    def _warn_if_copied(self, consequence: str) -> None:
        if self._is_copied and self._attachment.env is None:
            warnings.warn(
                f"Only clones or copies of this transform are in use, so {consequence}. Worker "
                "processes and MultiAsyncCollector's postproc make such copies. Append the "
                "transform outside the batched env, or call it yourself: batch = transform(batch).",
                stacklevel=3,
            )

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Sets :attr:`evaluation` for the duration of a ``with`` block."""
        previous, self.evaluation = self.evaluation, True
        try:
            yield
        finally:
            self.evaluation = previous

    def health(self) -> dict[str, float]:
        """The mean magnitudes of ``bonus`` and ``task_reward`` since the last call.

        It also holds the mean ``signed_task_reward``, the current ``scale``, the number of
        ``scored_frames`` and the metrics of the scorer. With a fixed ``alpha``, once the task has
        given a reward, ``suggested_scale`` is what ``"auto"`` would start from.
        """
        if not self.pipeline.is_used:
            self._warn_if_copied("it has neither their metrics nor their weights")
        return self.pipeline.pop_metrics()

    def diagnose(self) -> Diagnosis:
        """Reports in words whether the bonus works and, if not, which option to change.

        Print the result, or check its ``problems``. It does not affect :meth:`health`.
        """
        return diagnose_metrics(self.pipeline.get_recent_metrics())

    def log_health(self, logger: Logger, step: int) -> None:
        """Writes :meth:`health` to any TorchRL logger, under ``curiosity/``."""
        for name, value in self.health().items():
            logger.log_scalar(f"curiosity/{name}", value, step)

    def build(self, env: EnvBase) -> Any:
        """Builds the scorer from the specs of ``env``, without attaching to it. Returns ``self``.

        This is optional: a transform that scores batches otherwise infers the specs from the first.
        """
        self.build_from_specs(env.observation_spec, env.full_action_spec, env.full_reward_spec)
        return self

    def build_from_specs(
        self, observations: Composite, actions: Composite, rewards: Composite
    ) -> None:
        """As :meth:`build`, from an env's full observation, action and reward specs."""
        self._resolve_keys(observations, rewards)
        self._build_from_specs(observations, actions)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Returns a batch with the bonus, and trains on it. Episodes continue across calls.

        The input is unchanged. A batch that this transform has scored in an env is scored again,
        without training on it twice.
        """
        is_scored = self.out_keys and ("next", self.out_keys[0]) in tensordict.keys(True)
        is_trained = is_scored and self._attachment.shape is not None
        return self._score_batch(tensordict, self._batch_states, train=not is_trained)

    def score(
        self, trajectories: TensorDictBase, *, resume: bool = False, details: bool = False
    ) -> TensorDictBase:
        """Returns stored trajectories ``[..., time]`` with the rewards that stepping would give.

        It never trains, so it uses the current weights and scale. The input and any running
        episodes are unchanged. Trajectories that were scored before are scored again from the env's
        own reward.

        Args:
            trajectories: a rollout or a collector's batch, in time order.
            resume: continue the episodes of the previous call, as for a collector's successive
                batches. Otherwise each trajectory starts with an empty memory.
            details: also write the scorer's details to ``("next", "curiosity")``. For episodic
                curiosity, they are each step's ``distance`` from the memory, its ``rarity`` and
                whether it was ``inserted``. The paper's rule has ``similarity``, ``inserted``
                and ``memory_size``.
        """
        if not resume or self._resumed is None:
            self._resumed = StreamStates()
        return self._score_batch(trajectories, self._resumed, train=False, details=details)

    def _read_batch(
        self, batch: TensorDictBase, states: StreamStates
    ) -> tuple[Trajectories, torch.Tensor]:
        """Returns the trajectories, and the env's own reward."""
        if "next" not in batch:
            raise KeyError(
                "The bonus needs trajectories with a 'next' entry, such as a rollout. To compute "
                "it step by step, append the transform to an env."
            )
        after, scorer = batch.get("next"), self.scorer
        if self._env is None:
            self._resolve_keys(batch, after, _find_policy_keys(batch))
            if scorer.uses_actions and self._action_key is None:
                self._action_key = find_nearest_key(batch, "action", self.in_keys[0])
        keys = {self.in_keys[0], get_copy_key(self.in_keys[0])}
        if keys.isdisjoint(after.keys(True)) or "steps_to_next_obs" in batch:
            raise KeyError(
                "Scoring a batch needs each step's own observation under 'next'. Use "
                "compact_obs=False and apply MultiStep afterwards, or append the transform to the "
                "env."
            )
        if self.pipeline.specs is None:
            shape = get_stream_shape(batch, self.in_keys[0])
            action = read_action(batch, self._action_key, shape)
            self._build_scorer(
                [describe_tensor(batch[key], len(shape), _MIN_CATEGORIES) for key in self.in_keys],
                None if action is None else describe_tensor(action, len(shape)),
                batch[self.in_keys[0]].device,
            )
        reward = after.get(self.out_keys[1], after.get(self._reward_key))
        reward = reward if reward.is_floating_point() else reward.float()
        options = {"action_key": self._action_key, "reward": reward}
        return Trajectories(batch, self.in_keys, states, **options), reward

    def _score_batch(
        self, batch: TensorDictBase, states: StreamStates, *, train: bool, details: bool = False
    ) -> TensorDictBase:
        result, bonus = batch.clone(False), None
        # Evaluation batches must not displace the running episodes.
        states = StreamStates() if self.evaluation else states
        with isolate_autograd(torch.device("cpu"), enable_grad=False):
            trajectories, reward = self._read_batch(result, states)
            if details or not self.evaluation:
                segment, streams = trajectories.segment, trajectories.streams
                scores = self.pipeline.compute_bonus(segment, states, streams, train=train)
                bonus = None if self.evaluation else trajectories.restore_layout(scores.bonus)
            added, mixed = self.pipeline.mix_rewards(bonus, reward)
        after = result.get("next")
        for key, value in zip(
            [*self.out_keys, self._reward_key], (added, reward, mixed), strict=True
        ):
            after.set(key, value)
        apply_reward_transforms(self._attachment.reward_transforms, after)
        if details:
            entries = {name: trajectories.restore_layout(x) for name, x in scores.details.items()}
            shape = get_stream_shape(after, self.in_keys[0])
            after.set(get_sibling_key(self.in_keys[0], "curiosity"), TensorDict(entries, shape))
        return result

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        self.scorer  # noqa: B018 (it builds the scorer)
        return super().named_parameters(*args, **kwargs)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        self.pipeline.is_frozen = not requires_grad
        return super().requires_grad_(requires_grad)

    def get_extra_state(self) -> torch.Tensor:
        self.scorer  # noqa: B018 (it builds the scorer)
        if (specs := self.pipeline.specs) is None:
            self._warn_if_copied("its state has none of their weights")
        return encode_json(
            {
                "format_version": FORMAT_VERSION,
                "in_keys": self.in_keys if specs else [],
                "specs": specs,
                "alpha": self.alpha,
            }
        )

    def set_extra_state(self, state: torch.Tensor) -> None:
        header = decode_json(state)
        check_format_version(header["format_version"], "This state")
        if keys := to_key_list(header.get("in_keys")):
            if self.in_keys and keys != self.in_keys:
                raise ValueError(
                    f"This state was trained on in_keys={keys}, but the transform reads "
                    f"{self.in_keys}. Pass in_keys={keys} to its constructor."
                )
            self._in_keys = keys
        if specs := header.get("specs"):
            self._build_scorer(specs["observations"], specs["action"])
        if not self.pipeline.has_explicit_alpha:
            self.pipeline.alpha = header.get("alpha", self.alpha)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        migrate_transform_state(state, prefix, self)
        super()._load_from_state_dict(state, prefix, *args)


def _find_policy_keys(batch: TensorDictBase) -> set[NestedKey]:
    """The entries without a counterpart under ``"next"``, unless no observation has one."""
    keys, next_keys = set(batch.keys(True, True)), set(batch["next"].keys(True, True))
    has_observations = any(is_observation_key(key) for key in keys & next_keys)
    return keys - next_keys if has_observations else set()
