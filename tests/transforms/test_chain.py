"""The transform beside other transforms, collector options and unusual envs."""

import functools

import gymnasium
import pytest
import torch
from helpers import AutoResetWalkEnv, WalkEnv, assert_matches_reference, create_paper_transform
from tensordict import TensorDict
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.data import Binary, Unbounded
from torchrl.modules import GRUModule

from torchrl_ec import EpisodicCuriosityTransform, ReachabilityLoss, ReachabilityNetwork

BONUS_KEY, TASK_KEY = ("next", "intrinsic_reward"), ("next", "extrinsic_reward")
REWARD_KEY = ("next", "reward")


def append_transforms(env, *transforms):
    return envs.TransformedEnv(env, envs.Compose(*transforms))


def test_compact_batches_keep_the_reward_components():
    env = append_transforms(WalkEnv([9, 9]), create_paper_transform(), envs.StepCounter())
    batch = next(iter(Collector(env, frames_per_batch=20, compact_obs=True)))
    assert batch[BONUS_KEY].any() and ("next", "observation") not in batch.keys(True)
    torch.testing.assert_close(batch[BONUS_KEY] + batch[TASK_KEY], batch[REWARD_KEY])


def test_a_skipped_sub_env_has_zero_reward_components():
    env = envs.SerialEnv(2, lambda: WalkEnv().append_transform(create_paper_transform()))
    state = env.rand_action(env.step_mdp(env.rand_step(env.reset())))
    step = env.step(state.set("_step", torch.tensor([False, True])))
    assert step[TASK_KEY].flatten().tolist() == [0, -1] and step[BONUS_KEY][0] == 0


def test_stored_batches_hold_the_observation_that_the_network_saw():
    def compute_loss(*later_transforms):
        network = ReachabilityNetwork.from_spec(WalkEnv().observation_spec)
        transform = create_paper_transform(network)
        batch = append_transforms(WalkEnv([60] * 4), transform, *later_transforms).rollout(60)
        torch.testing.assert_close(transform.score(batch)[BONUS_KEY], batch[BONUS_KEY])
        return ReachabilityLoss(network).eval()(batch)["loss_reachability"]

    assert compute_loss(envs.ObservationNorm(0.0, 100.0, ["observation"])) == compute_loss()


@pytest.mark.parametrize("later", [envs.SignTransform(["reward"]), envs.BinarizeReward()])
def test_a_later_transform_that_amplifies_the_bonus_is_rejected(later):
    with pytest.raises(ValueError, match=f"{type(later).__name__}.*before"):
        append_transforms(WalkEnv(), create_paper_transform(), later).reset()


def test_scoring_repeats_later_reward_transforms_or_rejects_them():
    transform, later = create_paper_transform(), envs.RewardScaling(1.0, 3.0)
    batch = append_transforms(WalkEnv(), transform, later, envs.RewardClipping(-2, 2)).rollout(9)
    torch.testing.assert_close(transform.score(batch)[REWARD_KEY], batch[REWARD_KEY])
    transform = create_paper_transform()
    batch = append_transforms(WalkEnv(), transform, envs.VecNormV2(["reward"])).rollout(9)
    with pytest.raises(ValueError, match="VecNormV2"):
        transform.score(batch)


def test_a_vector_reward_includes_the_bonus_once():
    env = WalkEnv([30, 30])
    env.reward_spec = Unbounded((2, 3))
    batch = append_transforms(env, create_paper_transform(), envs.LineariseRewards(["reward"]))
    expected = WalkEnv([30, 30]).append_transform(create_paper_transform()).rollout(9)[BONUS_KEY]
    torch.testing.assert_close(batch.rollout(9)[REWARD_KEY], expected - 3)


@pytest.mark.parametrize("aggregation", ["stack", "sum"])
@pytest.mark.parametrize("index", [0, 1])
def test_multi_action_aggregates_the_reward_components(index, aggregation):
    transforms = [envs.MultiAction(reward_aggregation=aggregation)]
    transforms.insert(index, create_paper_transform())
    env = append_transforms(WalkEnv(99), *transforms)
    batch = env.rollout(
        5, lambda tensordict: tensordict.set("action", torch.zeros(3, dtype=torch.long))
    )
    assert batch[BONUS_KEY].any() and batch[TASK_KEY].sum() == -15
    torch.testing.assert_close(batch[BONUS_KEY] + batch[TASK_KEY], batch[REWARD_KEY])


def test_the_state_of_a_policy_is_not_an_observation():
    gru = GRUModule(2, 8, in_keys=["state", "hidden"], out_keys=["output", ("next", "hidden")])
    renaming, transform = envs.RenameTransform(["observation"], ["state"]), create_paper_transform()
    append_transforms(WalkEnv(), renaming, gru.make_tensordict_primer(), transform).rollout(3)
    assert transform.in_keys == ["state"]


class LateAgentEnv(WalkEnv):
    """Agent 0 is masked and NaN before step 5, and done from step 15."""

    def __init__(self):
        super().__init__(25, agents=2)
        self.set_spec_lock_(False)
        self.observation_spec["agents", "mask"] = Binary(2, dtype=torch.bool)
        done_spec = self.full_done_spec.clone()
        done_spec["agents"] = self.observation_spec["agents"].empty()
        done_spec["agents", "done"] = Binary(1, (2, 1), dtype=torch.bool)
        self.done_spec = done_spec

    def _create_output(self, observation):
        mask, done = self.steps >= torch.tensor([5, 0]), self.steps >= torch.tensor([[15], [25]])
        output = super()._create_output(observation.masked_fill(~mask[:, None], torch.nan))
        return output.update({"agents": {"mask": mask, "done": done, "terminated": done}})


def test_masked_and_done_agents_get_no_bonus():
    transform, key = create_paper_transform(), ("next", "agents", "intrinsic_reward")
    batch = LateAgentEnv().append_transform(transform).rollout(20, break_when_any_done=False)
    assert batch[key][:, 0, 0].nonzero()[:, 0].tolist() == list(range(5, 14))
    assert batch[key][:, 1].all()
    torch.testing.assert_close(create_paper_transform()(batch)[key], batch[key])


def test_a_reset_without_any_selected_env_needs_no_observation():
    class LazyResetEnv(WalkEnv):
        def _reset(self, tensordict=None, **kwargs):
            is_empty = not self._read_mask(tensordict, "_reset").any()
            return self.full_done_spec.zero() if is_empty else super()._reset(tensordict)

    transform = create_paper_transform()
    env = LazyResetEnv([99, 99]).append_transform(transform)
    env.rollout(20)
    sizes = transform.memory.size
    env.reset(TensorDict(_reset=torch.zeros(2, 1, dtype=torch.bool), batch_size=2))
    assert sizes.min() > 1 and transform.memory.size.equal(sizes)


def test_native_auto_reset_in_a_manual_loop():
    env = AutoResetWalkEnv([5, 8]).append_transform(create_paper_transform())
    state, steps = env.reset(), []
    for _ in range(20):
        steps.append(env.rand_step(state).clone())
        state = env.step_mdp(steps[-1])
    assert_matches_reference(torch.stack(steps, 1))


def test_next_step_autoreset_is_rejected_inside_a_batched_env():
    def create_env():
        options = {"vector_kwargs": {"autoreset_mode": "Disabled"}}
        return envs.GymWrapper(gymnasium.make_vec("CartPole-v1", 2, "sync", **options))

    accepted = envs.SerialEnv(2, create_env)
    rejected = envs.SerialEnv(1, functools.partial(envs.GymEnv, "CartPole-v1", num_envs=2))
    assert "intrinsic_reward" in accepted.append_transform(create_paper_transform()).reset()
    with pytest.raises(ValueError, match="autoreset_mode"):
        rejected.append_transform(create_paper_transform()).reset()


def test_an_observation_of_variable_shape_is_rejected():
    env = WalkEnv()
    env.observation_spec = env.observation_spec.clone().set("observation", Unbounded((-1, 2)))
    with pytest.raises(ValueError, match=r"variable shape.*Pad"):
        env.append_transform(EpisodicCuriosityTransform()).reset()
