"""Small envs whose episodes can be told apart, and a plain reference for the bonus."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from torchrl_ec import DistanceComparator, EpisodicCuriosityTransform, ReachabilityNetwork


class WalkEnv(EnvBase):
    """Random walks in the plane. Sub-env i ends its episodes after ``lengths[i]`` steps.

    Like real batched envs, it leaves NaN in the rows that a partial reset does not concern.
    """

    def __init__(self, lengths=30, *, agents=None, last_frame=None, seed=0, shared_reward=False):
        lengths = torch.as_tensor(lengths)
        super().__init__(batch_size=lengths.shape)
        self.lengths, self.last_frame = lengths, last_frame
        shape = self.batch_size
        self.streams = (*shape, agents) if agents else tuple(shape)
        self.group = ("agents",) if agents else ()
        self.reward_group = () if shared_reward else self.group

        def create_group_spec(group, **specs):
            inner = Composite(specs, shape=self.streams if group else shape)
            return Composite(agents=inner, shape=shape) if group else inner

        self.observation_spec = create_group_spec(
            self.group, observation=Unbounded((*self.streams, 2))
        )
        reward = Unbounded((*(shape if shared_reward else self.streams), 1))
        self.reward_spec = create_group_spec(self.reward_group, reward=reward)
        self.action_spec = Categorical(2, shape)
        self.position, self.steps = torch.zeros(*self.streams, 2), torch.zeros_like(lengths)
        self._set_seed(seed)

    def _set_seed(self, seed):
        self.rng = np.random.default_rng(seed)

    def _sample_noise(self):
        return torch.tensor(self.rng.normal(size=self.position.shape), dtype=torch.float32)

    def _read_mask(self, tensordict, key):
        mask = None if tensordict is None else tensordict.get(key, None)
        # A SerialEnv passes the mask on its own device.
        return self.steps >= 0 if mask is None else mask.cpu().view(self.batch_size)

    def _expand_mask(self, mask):
        return mask.view(*mask.shape, *[1] * (self.position.ndim - mask.ndim))

    def _create_output(self, observation):
        output = self.full_done_spec.zero().update(self.observation_spec.zero())
        return output.set((*self.group, "observation"), observation.clone())

    def _restart(self, mask):
        self.position = torch.where(self._expand_mask(mask), self._sample_noise(), self.position)
        self.steps = self.steps.masked_fill(mask, 0)

    def _reset(self, tensordict=None, **kwargs):
        mask = self._read_mask(tensordict, "_reset")
        self._restart(mask)
        return self._create_output(self.position.masked_fill(~self._expand_mask(mask), torch.nan))

    def _step(self, tensordict):
        mask = self._read_mask(tensordict, "_step")
        self.position = self.position + 0.6 * self._sample_noise() * self._expand_mask(mask)
        self.steps = self.steps + mask
        done, observation = self.steps >= self.lengths, self.position
        if self.last_frame is not None:
            observation = observation.masked_fill(self._expand_mask(done), self.last_frame)
        output = self._create_output(observation).update(self.full_reward_spec.zero())
        output[(*self.reward_group, "reward")] -= 1
        return output.update(dict.fromkeys(("done", "terminated"), done.unsqueeze(-1)))


def create_episodes(observations, actions=None, rewards=None):
    """A batch of whole episodes, one in each row of ``observations`` ``[n, steps + 1, ...]``."""
    shape = len(observations), observations.shape[1] - 1
    done = torch.zeros(*shape, 1, dtype=torch.bool).index_fill(1, torch.tensor(shape[1] - 1), True)
    rewards = torch.zeros(shape) if rewards is None else rewards
    after = {"observation": observations[:, 1:], "reward": rewards[..., None], "done": done}
    batch = TensorDict({"observation": observations[:, :-1], "next": after}, shape)
    return batch if actions is None else batch.set("action", actions)


def create_walks(observe=None, *, count=32, length=64, actions=None, bound=torch.inf):
    """Episodes in which the actions move a point, shown by ``observe(positions)``."""
    actions = torch.randn(count, length, 2) if actions is None else actions
    positions = [torch.zeros(len(actions), 2)]
    for action in actions.unbind(1):
        positions.append((positions[-1] + action).clamp(-bound, bound))
    positions = torch.stack(positions, 1)
    return create_episodes(positions if observe is None else observe(positions), actions)


class AutoResetWalkEnv(WalkEnv):
    """Restarts by itself within the step, as Isaac Lab does."""

    def __init__(self, lengths):
        super().__init__(lengths)
        self._torchrl_native_autoreset = True

    def _step(self, tensordict):
        output = super()._step(tensordict)
        self._restart(output["done"].squeeze(-1))
        return output.set("observation", self.position.clone())


def create_fixed_network():
    """The logit is 3 - 2 |a - b|."""
    return ReachabilityNetwork(nn.Identity(), DistanceComparator(3.0, 2.0))


def create_paper_transform(network=None, **options):
    return EpisodicCuriosityTransform.paper(network or create_fixed_network(), **options)


def compute_reference_bonuses(
    observations,
    *,
    rule="similarity",
    alpha=0.03,
    beta=0.5,
    aggregation="percentile",
    novelty_threshold=0.5,
    capacity=200,
):
    """One episode alone, with a list for a memory. The first observation is that of the reset."""
    observations = np.asarray(observations, dtype=np.float64)
    memory, bonuses = [observations[0]], []
    for observation in observations[1:]:
        logits = 3 - 2 * np.linalg.norm(np.array(memory) - observation, axis=-1)
        scores = 1 / (1 + np.exp(-logits))
        similarity = {
            "percentile": np.percentile(scores, 90),
            "max": scores.max(),
            "nth_largest": np.sort(scores)[::-1][:10][-1],
        }[aggregation]
        novel = similarity < novelty_threshold
        bonuses.append(alpha * (beta - (similarity if rule == "similarity" else 1 - novel)))
        if novel:
            memory = [*memory, observation][-capacity:]
    return bonuses


def compute_reference_distances(observations, capacity=80):
    """The default rule's distances for one episode alone, from the list of all of its frames."""
    observations = np.asarray(observations, dtype=np.float64)
    recent_count = min(16, capacity // 2)
    recent_count += (capacity - recent_count) % 2 == 0
    results, stride = [], 1
    for step in range(1, len(observations)):
        stride *= 2 if step >= stride * (capacity - recent_count) else 1
        kept = [i for i in range(step) if i % stride == 0 or step - i <= recent_count]
        old = [i for i in kept if step - i >= min(step, max(16, 2 * stride))]
        distances = np.linalg.norm(observations - observations[step], axis=-1)
        results.append(distances[kept].min() + distances[old].min())
    return results


def assert_matches_reference(data, group=(), *, last_step_scored=False, **options):
    """Checks every episode of every stream in ``data``, which starts at a reset."""

    def to_streams(x):
        x = x.movedim(data.ndim - 1, -2)
        return x.reshape(-1, *x.shape[-2:])

    before, after = (to_streams(data[(*p, *group, "observation")]) for p in ((), ("next",)))
    bonus = data[("next", *group, "intrinsic_reward")]
    done = data["next", "done"]
    done = to_streams((done.unsqueeze(-1) if group else done).expand_as(bonus))[..., 0]
    bonus = to_streams(bonus)[..., 0]
    assert bonus.abs().sum() > 0
    for row in range(len(bonus)):
        start = 0
        for end in [*(done[row].nonzero()[:, 0] + 1).tolist(), done.shape[1]]:
            if end > start:
                skipped_count = int(done[row, end - 1] and not last_step_scored)
                episode = torch.cat(
                    [before[row, start][None], after[row, start : end - skipped_count]]
                )
                expected = compute_reference_bonuses(episode, **options) + [0] * skipped_count
                np.testing.assert_allclose(bonus[row, start:end], expected, atol=1e-5)
            start = end


def create_trajectory(observations, key="observation"):
    """Stored steps of one unfinished episode through ``observations``."""
    steps = len(observations) - 1
    after = {key: observations[1:], "reward": torch.zeros(steps, 1)}
    after["done"] = torch.zeros(steps, 1, dtype=torch.bool)
    return TensorDict({key: observations[:-1], "next": after}, steps)


class ReplayEnv(EnvBase):
    """Shows the given observations in turn, again and again. Its episodes never end."""

    def __init__(self, specs=None, **observations):
        super().__init__()
        self.frames = observations
        self.observation_spec = Composite(
            {k: Unbounded(x.shape[1:], dtype=x.dtype) for k, x in observations.items()}
            | (specs or {})
        )
        self.action_spec = Categorical(2)
        self.reward_spec = Unbounded(1)

    def _set_seed(self, seed):
        pass

    def _create_output(self):
        frames = {key: x[self.time % len(x)] for key, x in self.frames.items()}
        return self.full_done_spec.zero().update(frames)

    def _reset(self, tensordict=None, **kwargs):
        self.time = 0
        return self._create_output()

    def _step(self, tensordict):
        self.time += 1
        return self._create_output().set("reward", torch.zeros(1))


def isolate_network(command, directory):
    """Wraps a command that starts Ray, which would otherwise probe outside addresses."""
    isolate = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]
    if not shutil.which("unshare") or subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("needs `unshare` and `ip`, to run Ray in an empty network namespace")
    return [*isolate, "env", "RAY_USAGE_STATS_ENABLED=0", f"RAY_TMPDIR={directory}", *command]
