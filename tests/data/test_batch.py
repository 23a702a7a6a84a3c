"""Batches in every layout get the bonuses that stepping gives."""

import itertools
import random

import pytest
import torch
from helpers import WalkEnv, assert_matches_reference, create_paper_transform
from tensordict.nn import TensorDictModule
from torchrl.collectors import AsyncBatchedCollector, Collector
from torchrl.data import MultiStep

from torchrl_ec import EpisodicCuriosityTransform, ReachabilityNetwork, ReachabilityTrainer

BONUS_KEY = ("next", "intrinsic_reward")


def collect_batches(env, step_count, batch_count, **options):
    collector = Collector(env, frames_per_batch=step_count * env.batch_size.numel(), **options)
    return [batch.clone() for batch in itertools.islice(collector, batch_count)]


@pytest.mark.parametrize("set_truncated", [False, True])
@pytest.mark.parametrize("layout", ["plain", "flat", "time_first", "split", "permuted"])
def test_episodes_continue_in_any_layout(layout, set_truncated):
    env = WalkEnv([7, 20, 45]).append_transform(create_paper_transform()).add_truncated_keys()
    options = {"split_trajs": layout == "split", "set_truncated": set_truncated}
    transform = create_paper_transform()
    for batch in collect_batches(env, 10, 6, **options):
        batch = {
            "flat": batch.reshape(-1),
            "time_first": batch.permute(1, 0),
            "permuted": batch[torch.randperm(len(batch))],
        }.get(layout, batch)
        # A step that the collector marks as done is indistinguishable from a real last step.
        expected = batch[BONUS_KEY].masked_fill(batch["next", "done"], 0)
        torch.testing.assert_close(transform(batch)[BONUS_KEY], expected)


def test_envs_with_equal_observations_keep_their_own_episodes():
    class LineEnv(WalkEnv):
        def _sample_noise(self):
            return torch.tensor([[4.0, 0], [-4, 0]]) * torch.tensor([1, 1, -1, -1])[self.steps % 4]

        def _restart(self, mask):
            self.steps = self.steps.masked_fill(mask, 0)

    env = LineEnv([99, 99]).append_transform(create_paper_transform())
    transform = create_paper_transform()
    for batch in env.rollout(12).split(4, 1):
        assert batch["next", "observation"][0, -1].equal(batch["next", "observation"][1, -1])
        torch.testing.assert_close(transform(batch)[BONUS_KEY], batch[BONUS_KEY])


def test_a_manual_reset_starts_a_new_episode():
    env, transform = WalkEnv([99, 99]), create_paper_transform()
    for _ in range(3):
        assert_matches_reference(transform(env.rollout(15)))
    assert len(transform.memory.size) == 2


def test_the_state_of_abandoned_episodes_is_released():
    transform = create_paper_transform()
    collect_batches(WalkEnv([99, 99]), 2, 150, reset_at_each_iter=True, postproc=transform)
    assert len(transform.memory.size) < 120


def test_an_env_that_returns_after_its_state_was_released_is_reported():
    rare, frequent = (collect_batches(WalkEnv(999, seed=seed), 2, 80) for seed in (1, 2))
    transform = create_paper_transform()
    with pytest.warns(UserWarning, match="absent from so many batches") as records:
        for index in (0, 1, 2):
            transform(rare[index])
            for batch in frequent[40 * index : 40 * index + 40]:
                transform(batch)
    assert len(records) == 1


def test_interleaved_envs_are_separated_by_env_index():
    def create_env():
        transform = create_paper_transform(out_keys=["expected", "task"])
        return WalkEnv(25, seed=random.randrange(999)).append_transform(transform)

    policy = TensorDictModule(lambda x: x[..., 0].gt(0).long(), ["observation"], ["action"])
    collector = AsyncBatchedCollector(
        [create_env] * 3,
        policy=policy,
        frames_per_batch=40,
        backend="threading",
        postproc=create_paper_transform(),
    )
    for batch in itertools.islice(collector, 4):
        torch.testing.assert_close(batch[BONUS_KEY], batch["next", "expected"])
    collector.shutdown()


@pytest.mark.parametrize("options", [{"compact_obs": True}, {"postproc": MultiStep(0.9, 3)}])
def test_a_batch_without_next_observations_trains_but_is_not_scored(options):
    env = WalkEnv([60] * 8)
    network = ReachabilityNetwork.from_spec(env.observation_spec)
    trainer = ReachabilityTrainer(network, warmup=0)
    for batch in collect_batches(env, 8, 32, **options):
        trainer.update(batch)
    # Batches of 8 steps are joined, so episodes are long enough for the default k.
    assert network.updates == 3 and trainer.buffer.get_episodes().get_horizons(None, 5) == (3, 15)
    with pytest.raises(KeyError, match=r"compact_obs=False.*MultiStep"):
        EpisodicCuriosityTransform()(batch)
