"""Converts a batch of trajectories, in any of the layouts of TorchRL, into a segment."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey

from torchrl_ec.data.keys import (
    broadcast_mask,
    get_copy_key,
    get_enclosing_keys,
    get_sibling_key,
    get_stream_shape,
    read_action,
    read_agent_mask,
    read_flags,
    sum_stream_rewards,
    to_path,
)
from torchrl_ec.data.segment import Segment, detect_changes, to_supported_dtype, view_as_bytes
from torchrl_ec.data.streams import Boundary, StreamStates

TRAJECTORY_KEY = ("collector", "traj_ids")
_PADDING_KEY = ("collector", "mask")
_END_NAMES = ("done", "terminated", "truncated")


def get_input_keys(keys: Sequence[NestedKey], done_key: NestedKey | None) -> list[NestedKey]:
    """The keys that :class:`Trajectories` reads if present, except the trajectory ids."""
    flags = [key for name in _END_NAMES for key in get_enclosing_keys(keys[0], name)]
    flags += [get_sibling_key(keys[0], "mask"), *([done_key] if done_key else [])]
    paired = [*keys, *(get_copy_key(key) for key in keys), *flags]
    others: list[NestedKey] = [
        _PADDING_KEY,
        "_step",
        "step_count",
        "env_index",
        "steps_to_next_obs",
    ]
    following: list[NestedKey] = [("next", *to_path(key)) for key in paired]
    return [*paired, *following, *get_enclosing_keys(keys[0], "is_init"), *others]


class Trajectories:
    """The steps of a batch, grouped into runs: unbroken sequences within one episode.

    Attributes:
        segment: the batch as a segment. Each run has an additional first column, which holds its
            initial observation. Runs share a row only if the earlier one ended its episode.
        streams: the stream in ``states`` of each row of the segment.
        step_count: the number of steps, without padding.
        time_dim: the index of the batch's time dimension.
        has_next_observations: false after ``compact_obs=True`` or ``MultiStep``.
    """

    def __init__(
        self,
        batch: TensorDictBase,
        keys: Sequence[NestedKey],
        states: StreamStates,
        *,
        action_key: NestedKey | None = None,
        reward: torch.Tensor | None = None,
        done_key: NestedKey | None = None,
        trajectory_key: NestedKey = TRAJECTORY_KEY,
    ) -> None:
        if batch.ndim == 0 or batch.numel() == 0:
            raise ValueError(
                f"Expected trajectories shaped [..., time], got the shape {tuple(batch.shape)}. "
                "Pass a rollout or a collector's batch."
            )
        keys = [copy if (copy := get_copy_key(key)) in batch.keys(True) else key for key in keys]
        self._batch, self._key = batch, keys[0]
        self._shape, self._device = get_stream_shape(batch, keys[0]), batch.get(keys[0]).device
        self.time_dim = batch.names.index("time") if "time" in batch.names else batch.ndim - 1
        self._order_steps(done_key)
        self.step_count = len(self._order)

        self._before = [self._gather(to_supported_dtype(batch.get(key))) for key in keys]
        after = [batch.get(("next", *to_path(key)), None) for key in keys]
        self.has_next_observations = "steps_to_next_obs" not in batch and None not in after
        self._after = [self._gather(to_supported_dtype(x)) for x in after if x is not None]
        self._ids = self._read_labels(trajectory_key)
        self._is_done = self._gather(self._read_ends(done_key, "next"))
        is_start = self._find_starts()
        is_valid = ~self._is_done & self._read_presence(batch.get("next", batch))
        if not self.has_next_observations:
            self._after = [x.roll(-1, 0) for x in self._before]
            is_valid &= ~is_start.roll(-1)

        starts = is_start.nonzero()[:, 0]
        is_new, needs_initial, is_row_start = self._match_runs(starts, states)
        self._lay_out(is_start, is_row_start)
        action = read_action(batch, action_key, self._shape)
        if reward is not None:
            reward = self._gather(sum_stream_rewards(reward.to(self._device), self._shape))
        is_initial_valid = needs_initial & self._read_presence(batch)[starts]
        pairs = zip(self._after, self._before, strict=True)
        self.segment = Segment(
            tuple(self._scatter(after, before[starts]) for after, before in pairs),
            None if action is None else self._scatter(self._gather(action)),
            self._scatter(torch.zeros_like(is_valid), is_new),
            self._scatter(is_valid, is_initial_valid),
            None if reward is None else self._scatter(reward),
        )

    def restore_layout(self, values: torch.Tensor) -> torch.Tensor:
        """Converts ``values``, shaped like the segment, to the batch's shape. Padding gets 0."""
        steps = values.to(self._device).flatten(0, 1)[self._step_cells]
        flat = steps.new_zeros(self._shape.numel(), *steps.shape[1:])
        flat[self._order] = steps
        return flat.unflatten(0, self._shape)

    def _order_steps(self, done_key: NestedKey | None) -> None:
        """Sorts the indices of the steps by stream and time, and omits padding."""
        indices = torch.arange(self._shape.numel(), device=self._device).view(self._shape)
        indices = indices.movedim(self.time_dim, -1).reshape(-1, self._shape[self.time_dim])
        # A row that is done before its step repeats a finished episode.
        is_step = ~self._read_ends(done_key)
        for key in (_PADDING_KEY, "_step"):
            if key in self._batch.keys(True):
                is_step &= read_flags(self._batch, [key], self._shape, self._device)
        is_step = is_step.reshape(-1)[indices]
        if not is_step.any():
            raise ValueError("Every step of the batch is padding or follows the end of an episode.")
        self._order, self._rows = indices[is_step], is_step.nonzero()[:, 0]
        self._is_in_order = len(self._order) == indices.numel() and bool(
            (self._order.diff() > 0).all()
        )
        if (env_indices := self._read_labels("env_index")) is not None:
            self._rows, order = (env_indices * len(indices) + self._rows).sort(stable=True)
            self._order, self._is_in_order = self._order[order], False

    def _gather(self, values: torch.Tensor) -> torch.Tensor:
        steps = values.detach().flatten(0, len(self._shape) - 1)
        return steps if self._is_in_order else steps.index_select(0, self._order)

    def _read_labels(self, key: NestedKey) -> torch.Tensor | None:
        labels = self._batch.get(key, None)
        if labels is None:
            return None
        # AsyncBatchedCollector stores env_index as non-tensor data.
        labels = labels if isinstance(labels, torch.Tensor) else torch.tensor(labels.tolist())
        if labels.numel() != self._batch.numel():
            return None
        labels = labels.to(self._device).reshape(self._batch.shape)
        return self._gather(broadcast_mask(labels, self._shape))

    def _read_ends(self, done_key: NestedKey | None, *prefix: str) -> torch.Tensor:
        keys = [key for name in _END_NAMES for key in get_enclosing_keys(self._key, name)]
        paths = [(*prefix, *to_path(key)) for key in ([done_key] if done_key else keys)]
        return read_flags(self._batch, paths, self._shape, self._device)

    def _read_presence(self, data: TensorDictBase) -> torch.Tensor:
        mask = read_agent_mask(data, self._key)
        return torch.ones_like(self._is_done) if mask is None else self._gather(mask)

    def _find_starts(self) -> torch.Tensor:
        # Done flags alone miss manual resets, concatenated envs and the ends of slices.
        is_jump = torch.zeros_like(self._is_done[1:])
        if self._ids is not None:
            is_jump |= self._ids.diff() != 0
        if self.has_next_observations:
            before, after = [x[1:] for x in self._before], [x[:-1] for x in self._after]
            is_jump |= detect_changes(before, after, 1)
        if (step_counts := self._read_labels("step_count")) is not None:
            is_jump |= step_counts.diff() != 1
        is_adjacent = (self._rows.diff() == 0) & ~self._is_done[:-1]
        if is_adjacent.sum() >= 4 and is_jump[is_adjacent].float().mean() > 0.5:
            raise ValueError(
                "These samples look shuffled: most rows do not continue the row before them. "
                "The bonus needs steps in time order. Pass the collector's batch before you "
                "shuffle it, or sample the replay buffer with a SliceSampler."
            )
        init_keys = get_enclosing_keys(self._key, "is_init")
        self._is_init = self._gather(read_flags(self._batch, init_keys, self._shape, self._device))
        return self._is_init | torch.nn.functional.pad(is_jump | ~is_adjacent, (1, 0), value=True)

    def _get_boundaries(self, frames: list[torch.Tensor], steps: torch.Tensor) -> list[Boundary]:
        agent_count = self._shape[self._batch.ndim :].numel()
        checksums = self._order[steps] % agent_count
        # Without next observations, only the trajectory id can identify an episode.
        for observation in frames if self.has_next_observations else ():
            content = view_as_bytes(observation[steps], 1)
            generator = torch.Generator().manual_seed(0)
            factors = torch.randint(2**62, content.shape[1:], generator=generator)
            checksums = 31 * checksums + (content * factors.to(self._device)).sum(1)
        ids = [None] * len(steps) if self._ids is None else self._ids[steps].tolist()
        fields = zip(checksums.tolist(), ids, self._rows[steps].tolist(), strict=True)
        return [Boundary(*values) for values in fields]

    def _match_runs(self, starts: torch.Tensor, states: StreamStates) -> tuple[torch.Tensor, ...]:
        """For each run: is it a new episode, is its first observation new, does it start a row."""
        ends = (starts.roll(-1) - 1) % len(self._order)
        is_done = self._is_done[ends]
        is_row_end = torch.nn.functional.pad(self._rows[starts].diff() != 0, (0, 1), value=True)
        is_open, can_continue = ~is_done, ~self._is_init[starts]
        if self._ids is None:
            can_continue &= (is_row_end | is_open).roll(1) & self.has_next_observations
        elif is_done[is_row_end].all():
            # set_truncated=True marks the end of every row as done, without a reset.
            keys = get_enclosing_keys(self._key, "terminated")
            is_terminated = read_flags(self._batch["next"], keys, self._shape, self._device)
            is_open |= ~self._gather(is_terminated)[ends]
        runs = can_continue.nonzero()[:, 0]
        boundaries = self._get_boundaries(self._before, starts[runs])
        matches = states.match_episodes(
            dict(zip(runs.tolist(), boundaries, strict=True)),
            set(self._rows[starts].tolist()),
            has_stable_ids=_PADDING_KEY not in self._batch.keys(True),
        )
        is_new = torch.ones_like(is_done)
        is_new[list(matches)] = False
        # The previous batch did not store the observation that this run starts from.
        needs_initial = is_new | (not self.has_next_observations)
        needs_initial[[run for run, (_, was_done) in matches.items() if was_done]] = True

        is_row_start = (is_row_end | is_open).roll(1) | ~is_new
        first_runs = is_row_start.nonzero()[:, 0]
        last_runs = (first_runs.roll(-1) - 1) % len(starts)
        last_boundaries = self._get_boundaries(self._after, ends[last_runs])
        flags = is_open[last_runs].tolist(), is_done[last_runs].tolist()
        self.streams = states.assign_streams(
            [matches[run][0] if run in matches else None for run in first_runs.tolist()],
            [
                (boundary, has_done_flag) if stays_open else None
                for boundary, stays_open, has_done_flag in zip(last_boundaries, *flags, strict=True)
            ],
        )
        return is_new, needs_initial, is_row_start

    def _lay_out(self, is_start: torch.Tensor, is_row_start: torch.Tensor) -> None:
        """Computes the flat index in the segment of each step and of each run's first column."""
        runs = is_start.cumsum(0) - 1
        positions = torch.arange(len(runs), device=self._device) + runs + 1
        rows = (is_row_start.cumsum(0) - 1)[runs]
        columns = positions - (positions[is_start][is_row_start] - 1)[rows]
        self._length = int(columns.max()) + 1
        self._step_cells = rows * self._length + columns
        self._initial_cells = self._step_cells[is_start] - 1

    def _scatter(self, steps: torch.Tensor, initial: torch.Tensor | None = None) -> torch.Tensor:
        cells = steps.new_zeros(len(self.streams) * self._length, *steps.shape[1:])
        cells.index_copy_(0, self._step_cells, steps)
        if initial is not None:
            cells.index_copy_(0, self._initial_cells, initial)
        return cells.unflatten(0, (-1, self._length))
