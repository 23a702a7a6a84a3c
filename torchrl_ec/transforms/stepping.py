"""The part of an intrinsic reward transform that follows an env through specs, resets and steps."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, FrameSkipTransform, Transform, TransformedEnv

from torchrl_ec.data.keys import (
    Source,
    find_nearest_key,
    find_observation_keys,
    get_copy_key,
    get_enclosing_keys,
    get_sibling_key,
    get_stream_shape,
    get_tensor_keys,
    to_path,
)
from torchrl_ec.data.segment import Segment
from torchrl_ec.data.specs import create_spec, describe_spec
from torchrl_ec.data.streams import StreamStates
from torchrl_ec.networks.link import STALE_KEY
from torchrl_ec.pipeline import RewardPipeline
from torchrl_ec.transforms.attachment import ROW_KEY, Attachment, StepReader
from torchrl_ec.transforms.chain import Chain, ObservationSpec, reject_next_step_autoreset


class SteppingTransform(Transform):
    """Passes each reset and step of an env to a pipeline, and writes the rewards."""

    def __init__(
        self,
        pipeline: RewardPipeline,
        in_keys: list[NestedKey],
        out_keys: list[NestedKey],
        reward_key: NestedKey | None,
    ) -> None:
        super().__init__(in_keys=in_keys, out_keys=out_keys)
        self.pipeline = pipeline
        self._reward_key: Any = reward_key
        self._action_key: NestedKey | None = None
        self._attachment = Attachment()
        self._original_attachment: Attachment | None = None
        self._reader: StepReader | None = None

    @property
    def _env(self) -> TransformedEnv | None:
        try:
            return self.container
        except ValueError:  # TorchRL raises this within a Compose that has no env.
            return None

    def set_container(self, container: Transform | EnvBase) -> None:
        super().set_container(container)
        self._reader = None
        self._attach()

    def clone(self) -> Any:
        self._attach()
        duplicate = super().clone()
        duplicate._attachment = Attachment(self._attachment.evaluation)
        duplicate._original_attachment = self._original_attachment or self._attachment
        duplicate._reader = None
        return duplicate

    def _attach(self) -> None:
        """TorchRL clones transforms internally. Clones on one base env share its episodes."""
        if self._env is None:
            return
        env, original = self._env.base_env, self._original_attachment
        if original is not None and original.env is not None and original.env() is env:
            self._attachment = original
        elif self._attachment.env is not None and self._attachment.env() is not env:
            self._attachment = Attachment(self._attachment.evaluation)
        self._attachment.env, self._original_attachment = weakref.ref(env), None

    def _get_reader(self) -> StepReader:
        if self._reader is None and self._env is not None:
            self._env.empty_cache()
            self._env.output_spec  # noqa: B018 (computing it calls transform_output_spec)
        if self._reader is None:
            raise RuntimeError("The transform is not attached. Call env.append_transform() first.")
        return self._reader

    def _resolve_keys(self, observations: Source, rewards: Source, excluded: Any = ()) -> None:
        self._in_keys = find_observation_keys(observations, self.in_keys, excluded)
        key = self._reward_key or find_nearest_key(rewards, "reward", self.in_keys[0])
        if key not in (available := get_tensor_keys(rewards)):
            raise KeyError(f"There is no reward at {key!r}. Choose reward_key among {available}.")
        defaults = [get_sibling_key(key, n) for n in ("intrinsic_reward", "extrinsic_reward")]
        self._reward_key, self._out_keys = key, [*self.out_keys, *defaults[len(self.out_keys) :]]

    def _build_from_specs(self, observations: Composite, actions: Composite) -> None:
        dims = len(get_stream_shape(observations, self.in_keys[0]))
        for key in self.in_keys:
            if -1 in observations[key].shape:
                raise ValueError(
                    f"The observation {key!r} has the variable shape {observations[key].shape}. "
                    "Pad it to a fixed shape in an earlier transform, or choose other in_keys."
                )
        key, action = find_nearest_key(actions, "action", self.in_keys[0]), None
        self._action_key = None
        if key is not None and self.pipeline.scorer.uses_actions and -1 not in actions[key].shape:
            self._action_key = key
            action = describe_spec(actions[key], min(dims, len(get_stream_shape(actions, key))))
        descriptions = [describe_spec(observations[key], dims) for key in self.in_keys]
        self._build_scorer(descriptions, action, observations[self.in_keys[0]].device)

    def _build_scorer(self, *specs_and_device: Any) -> None:
        self.pipeline.build_scorer(*specs_and_device)

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        if (env := self._env) is None:
            raise RuntimeError("The transform is not attached. Call env.append_transform() first.")
        self._attach()
        if self._attachment.shape is None:
            reject_next_step_autoreset(env.base_env)
        output_spec, chain = output_spec.clone(), Chain(env, self)
        observations, rewards = (output_spec[f"full_{n}_spec"] for n in ("observation", "reward"))
        self._resolve_keys(observations, rewards, chain.get_primer_keys())
        chain.reject_reward_amplifiers(self._reward_key)
        if taken := set(self.out_keys) & {
            *get_tensor_keys(observations),
            *get_tensor_keys(rewards),
        }:
            raise ValueError(
                f"The env already has {sorted(map(str, taken))}. Pass other out_keys, to this "
                "transform or to the one that writes them."
            )
        self._build_from_specs(observations, self.parent.full_action_spec)
        reward, shape = rewards[self._reward_key], output_spec.shape
        dtype = reward.dtype if reward.dtype.is_floating_point else torch.get_default_dtype()
        rewards[self._reward_key] = Unbounded(reward.shape, dtype=dtype, device=reward.device)
        self._reward_shape, self._reward_dtype = reward.shape[len(shape) :], dtype

        # MultiAction aggregates the entries of the reward spec, also in its clones of the chain.
        self._attachment.has_multi_action |= chain.has_multi_action()
        self._attachment.skips_frames |= chain.has_later(FrameSkipTransform)
        if writers := chain.find_later_writers(self._reward_key):
            self._attachment.reward_transforms = writers
        for key in self.out_keys:
            target = rewards if self._attachment.has_multi_action else observations
            group = to_path(key)[:-1]
            if group and group not in target.keys(True) and group in rewards.keys(True):
                target[group] = Composite(shape=rewards[group].shape, device=reward.device)
            target[key] = rewards[self._reward_key].clone()
        # Stored batches must hold the observations as the network sees them.
        self._attachment.copies_observations |= any(
            chain.find_later_writers(key) for key in self.in_keys
        )
        for key in self.in_keys if self._attachment.copies_observations else ():
            observations[get_copy_key(key)] = observations[key].clone()
        if not env.batch_locked:
            observations[ROW_KEY] = Unbounded(shape, dtype=torch.long, device=reward.device)
        if self.pipeline.scorer.get_followed_network() is not None:
            observations[STALE_KEY] = Unbounded(shape, dtype=torch.bool, device=reward.device)
        ObservationSpec.mark_step_keys(observations, self.out_keys)

        done_keys = output_spec["full_done_spec"].keys(True, True)
        action = self._action_key and self.pipeline.specs and self.pipeline.specs["action"]
        self._is_batch_locked = env.batch_locked
        self._has_native_autoreset = vars(env).get("_torchrl_native_autoreset", False)
        self._reader = StepReader(
            self.in_keys,
            [key for key in get_enclosing_keys(self.in_keys[0], "done") if key in done_keys],
            create_spec(action).zero() if action else None,
        )
        return super().transform_output_spec(output_spec)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self._reader is not None or self._env is not None:
            self._get_reader().record_action(tensordict, self._action_key)
        return tensordict

    def _write_metadata(self, output: TensorDictBase) -> None:
        if (network := self.pipeline.scorer.get_followed_network()) is not None:
            is_stale = network.link.pull(network, getattr(self.collector, "policy", None))
            output.set(STALE_KEY, torch.full(output.shape, is_stale, device=output.device))
        for key in self.in_keys if self._attachment.copies_observations else ():
            output.set(get_copy_key(key), output.get(key).clone())

    def _score_segment(
        self, segment: Segment, shape: torch.Size, rows: torch.Tensor | None = None
    ) -> torch.Tensor:
        attachment, streams = self._attachment, None
        if rows is not None and attachment.shape not in (None, shape):
            agent_count = shape.numel() // rows.numel()
            offsets = torch.arange(agent_count, device=rows.device)
            streams = (rows.reshape(-1, 1) * agent_count + offsets).flatten().tolist()
        elif attachment.shape != shape:
            attachment.shape, attachment.states = shape, StreamStates()
        if attachment.evaluation:
            attachment.states.end_episodes(segment.is_first, streams)
            return segment.is_valid.new_zeros(shape)
        scores = self.pipeline.compute_bonus(segment, attachment.states, streams, train=True)
        return scores.bonus.view(shape)

    def _start_episodes(self, output: TensorDictBase, mask: torch.Tensor | None) -> None:
        segment = self._get_reader().read_reset(output, mask)
        self._score_segment(segment, get_stream_shape(output, self.in_keys[0]))

    def _apply_pending_autoreset(self) -> None:
        """A loop of ``step()`` and ``step_mdp()`` never calls the hook for native auto-reset."""
        output, self._attachment.autoreset_output = self._attachment.autoreset_output, None
        if output is not None:
            self._start_episodes(output, self._get_reader().read_done(output))

    @torch.compiler.disable
    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        mask = self._get_reader().read_reset_mask(tensordict)
        if mask is not None and self.in_keys[0] not in reset.keys(True) and not mask.any():
            return reset
        self._write_metadata(reset)
        self._apply_pending_autoreset()
        self._start_episodes(reset, mask)
        observation = reset.get(self.in_keys[0])
        for key in () if self._attachment.has_multi_action else self.out_keys:
            shape = (*reset.shape, *self._reward_shape)
            reset.set(key, observation.new_zeros(shape, dtype=self._reward_dtype))
        if not self._is_batch_locked:
            rows = torch.arange(reset.numel(), device=observation.device)
            reset.set(ROW_KEY, rows.view(reset.shape))
        return reset

    def _reset_on_native_autoreset(
        self, tensordict: TensorDictBase, reset: TensorDictBase
    ) -> TensorDictBase:
        # `reset` has passed through the whole chain, and mjlab returns no observation in it.
        output, self._attachment.autoreset_output = self._attachment.autoreset_output, None
        is_intact = not self._attachment.copies_observations and self.in_keys[0] in reset.keys(True)
        mask = self._get_reader().read_reset_mask(tensordict)
        self._start_episodes(reset if is_intact or output is None else output, mask)
        return reset

    def _post_step_mdp_hooks(
        self, tensordict: TensorDictBase, tensordict_: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        # Native auto-reset sets the observation entries of a last step to NaN. That includes
        # out_keys if a later transform has rebuilt the observation spec.
        if (output := self._attachment.autoreset_output) is not None:
            after = tensordict.get("next")
            for key in self.out_keys:
                if (value := after.get(key, None)) is not None:
                    after.set(key, torch.where(value.isnan(), output.get(key).to(value), value))
        return tensordict, tensordict_

    @torch.compiler.disable
    def _step(self, tensordict: TensorDictBase, output: TensorDictBase) -> TensorDictBase:
        reader, attachment = self._get_reader(), self._attachment
        self._write_metadata(output)
        self._apply_pending_autoreset()
        rows = None if self._is_batch_locked else tensordict.get(ROW_KEY, None)
        shape = get_stream_shape(output, self.in_keys[0])
        reward = output.get(self._reward_key).to(self._reward_dtype)
        bonus = self._score_segment(reader.read_step(tensordict, output, reward), shape, rows)
        added, mixed = self.pipeline.mix_rewards(None if attachment.evaluation else bonus, reward)
        output.set(self._reward_key, mixed)
        for key, value in zip(self.out_keys, (added, reward), strict=True):
            # A later FrameSkipTransform steps again with the same input, and sums only the reward.
            if attachment.skips_frames:
                total: Any = tensordict.setdefault(f"_total_{key}", torch.zeros_like(value))
                value = total.add_(value).clone()
            output.set(key, value)
        if rows is not None:
            output.set(ROW_KEY, rows.clone())
        if self._has_native_autoreset:
            attachment.autoreset_output = output.clone(False)
        return output
