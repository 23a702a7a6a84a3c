"""Inspects the env and the other transforms around an intrinsic reward transform."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torchrl.data import Composite
from torchrl.envs import (
    BinarizeReward,
    Compose,
    EnvBase,
    GymWrapper,
    MultiAction,
    RewardClipping,
    RewardScaling,
    SignTransform,
    TensorDictPrimer,
    Transform,
    TransformedEnv,
)
from torchrl.envs.batched_envs import BatchedEnvBase


class Chain:
    """The properties of a transform's position in an env.

    Attributes:
        earlier: the transforms that are applied to an observation before this one.
        later: the transforms that are applied after it.
    """

    def __init__(self, env: TransformedEnv, transform: Transform) -> None:
        members = [t for t in env.transform.modules() if isinstance(t, Transform)]
        members = [member for member in members if not isinstance(member, Compose)]
        index = members.index(transform)
        self.earlier, self.later = members[:index], members[index + 1 :]

    def get_primer_keys(self) -> list[NestedKey]:
        """The keys that hold a policy's state, such as that of a recurrent network."""
        primers = [t.primers for t in self.earlier if isinstance(t, TensorDictPrimer)]
        return [key for primer in primers for key in primer.keys(True, True)]

    def has_later(self, transform_class: type[Transform]) -> bool:
        return any(isinstance(transform, transform_class) for transform in self.later)

    def has_multi_action(self) -> bool:
        return any(isinstance(t, MultiAction) for t in (*self.earlier, *self.later))

    def find_later_writers(self, key: NestedKey) -> list[Transform]:
        return [transform for transform in self.later if key in transform.out_keys]

    def reject_reward_amplifiers(self, reward_key: NestedKey) -> None:
        for transform in self.find_later_writers(reward_key):
            if isinstance(transform, SignTransform | BinarizeReward):
                raise ValueError(
                    f"{type(transform).__name__} would turn every bonus into a reward of "
                    "magnitude 1. Append it before the intrinsic reward transform."
                )


def apply_reward_transforms(transforms: Sequence[Transform], data: TensorDictBase) -> None:
    """Repeats the later transforms of the reward on ``data``, which was scored again."""
    for transform in transforms:
        if not isinstance(transform, RewardClipping | RewardScaling):
            raise ValueError(
                f"The later transform {type(transform).__name__} changes the reward, and cannot "
                "be repeated on stored data. Append it before the intrinsic reward transform, or "
                "score with a transform that was not appended to an env."
            )
        transform(data)


def reject_next_step_autoreset(env: EnvBase) -> None:
    if isinstance(env, TransformedEnv):
        reject_next_step_autoreset(env.base_env)
    elif isinstance(env, BatchedEnvBase) and len(env.batch_size) > 1 and "Gym" in repr(env):
        # The sub-envs may be in other processes, so a temporary one is inspected.
        with contextlib.closing(env.create_env_fn[0](**env.create_env_kwargs[0])) as sub_env:
            reject_next_step_autoreset(sub_env)
    elif isinstance(env, GymWrapper) and env.batch_size:
        mode = env.metadata.get("autoreset_mode")
        if getattr(mode, "value", mode) == "NextStep":
            raise ValueError(
                "autoreset_mode='NextStep' is unsupported, because each episode would start from "
                "the last frame of the previous one. Use GymWrapper(gymnasium.make_vec(name, n, "
                "'sync', vector_kwargs={'autoreset_mode': 'Disabled'})), or a SerialEnv."
            )


class ObservationSpec(Composite):
    """An observation spec with entries that belong to a step, as rewards do.

    ``step_mdp`` does not carry them into the next step, and ``compact_obs=True`` keeps them. In
    the reward spec they would break ``env.reward_key`` and the transforms that use it.
    """

    step_keys: Sequence[NestedKey] = ()

    @classmethod
    def mark_step_keys(cls, spec: Composite, keys: Iterable[NestedKey]) -> Composite:
        if type(spec) in (Composite, cls):
            keys = {*getattr(spec, "step_keys", ()), *keys}
            spec.__class__, spec.step_keys = cls, tuple(keys)
        return spec

    def keys(self, *args: Any, step_mdp_static_only: bool = False, **kwargs: Any) -> Any:
        keys = super().keys(*args, step_mdp_static_only=step_mdp_static_only, **kwargs)
        return [key for key in keys if key not in self.step_keys] if step_mdp_static_only else keys

    def clone(self) -> Composite:
        return self.mark_step_keys(super().clone(), self.step_keys)

    def expand(self, *shape: Any) -> Composite:
        return self.mark_step_keys(super().expand(*shape), self.step_keys)

    def to(self, dest: Any) -> Composite:
        return self.mark_step_keys(super().to(dest), self.step_keys)
