"""Readiness, frozen modules, and the diagnostics of a network that gives no bonus."""

import copy

import pytest
import torch
from helpers import WalkEnv, create_paper_transform, create_trajectory
from tensordict import TensorDict
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.trainers import Trainer

from torchrl_ec import (
    DistanceComparator,
    EpisodicCuriosityTransform,
    ReachabilityLoss,
    ReachabilityNetwork,
    ReachabilityTrainer,
)

BONUS_KEY = ("next", "intrinsic_reward")


def collect_steps(env, step_count):
    return env.rollout(step_count, break_when_any_done=False)


def create_network():
    return ReachabilityNetwork.from_spec(WalkEnv().observation_spec)


def test_one_large_batch_ends_the_warm_up():
    network = create_network()
    ReachabilityTrainer(network).update(collect_steps(WalkEnv([64] * 128), 64))
    assert network.ready


def test_one_large_batch_of_noise_does_not_end_the_warm_up():
    trainer = ReachabilityTrainer(create_network(), warmup=4096)
    trainer.update(create_trajectory(torch.randn(4097, 2)))
    assert trainer.network.updates > 0 and not trainer.network.ready


def test_thousands_of_envs_get_a_bonus_within_50_steps():
    transform = EpisodicCuriosityTransform(capacity=8)
    assert WalkEnv([99] * 2048).append_transform(transform).rollout(50)[BONUS_KEY].any()
    assert transform.scorer.trainer.buffer.get_episodes().median_length == 51


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_a_frozen_backbone_keeps_its_statistics_and_works_at_any_scale(scale):
    backbone = nn.BatchNorm1d(2).requires_grad_(False)
    backbone.weight.fill_(scale)
    expected = copy.deepcopy(backbone.state_dict())
    trainer = ReachabilityTrainer(ReachabilityNetwork(backbone, DistanceComparator()), warmup=0)
    trainer.update(collect_steps(WalkEnv([64] * 64), 64))
    assert trainer.metrics["accuracy"] > 0.75 and backbone.training
    torch.testing.assert_close(backbone.state_dict(), expected)


def test_the_loss_reads_only_its_in_keys():
    batch = next(iter(Collector(WalkEnv([20, 33]), frames_per_batch=200))).reshape(-1)
    first, second = (ReachabilityLoss(create_network(), seed=0).eval() for _ in range(2))
    assert "action" not in second.in_keys
    assert (first(batch) == second(batch.select(*second.in_keys, strict=False))).all()


def test_weights_written_through_a_tensordict_are_detected():
    network = ReachabilityNetwork(nn.Linear(2, 2), DistanceComparator())
    transform, batch = create_paper_transform(network), WalkEnv().rollout(20)
    before = transform.score(batch)[BONUS_KEY]
    TensorDict.from_module(network.encoder).data.zero_()
    after = transform.score(batch)[BONUS_KEY]
    assert len(before.unique()) > 1 and len(after.unique()) == 1


def test_a_nan_weight_is_rejected():
    network = create_network()
    env = WalkEnv().append_transform(EpisodicCuriosityTransform(network))
    env.rollout(2)
    network.encoder.first.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="holds a NaN"):
        env.rollout(2)


def create_unready_network():
    return copy.deepcopy(ReachabilityTrainer(create_network()).network)


@pytest.mark.parametrize(
    ("create_transform", "episode_length", "message"),
    [
        (lambda: EpisodicCuriosityTransform(create_network()), 50, "nothing is training it"),
        (lambda: EpisodicCuriosityTransform(create_unready_network()), 50, "nothing is training"),
        (EpisodicCuriosityTransform, 2, "episodes are too short"),
        (lambda: EpisodicCuriosityTransform(k=20), 50, "smaller k"),
        (lambda: EpisodicCuriosityTransform().requires_grad_(False), 50, "frozen"),
    ],
)
def test_a_network_that_does_not_learn_is_reported_once(create_transform, episode_length, message):
    env = WalkEnv([episode_length] * 256).append_transform(create_transform())
    with pytest.warns(UserWarning, match=message) as records:
        collect_steps(env, 100)
    assert len(records) == 1


def test_an_uninformative_observation_is_reported_once():
    transform = EpisodicCuriosityTransform(warmup=1024)
    with pytest.warns(UserWarning, match="held-out accuracy.*in_keys") as records:
        for _ in range(10):
            transform(create_trajectory(torch.ones(1100, 2)))
    assert len(records) == 1


def test_scoring_with_an_untrained_transform_is_reported():
    with pytest.warns(UserWarning, match=r"score\(\) never trains"):
        EpisodicCuriosityTransform().score(WalkEnv().rollout(9))


@pytest.mark.filterwarnings("error::UserWarning:torchrl_ec")
def test_a_trained_network_raises_no_warning():
    env, network = WalkEnv([50] * 64), create_network()
    trainer = ReachabilityTrainer(network)
    env = env.append_transform(EpisodicCuriosityTransform(network))
    for batch in Collector(env, frames_per_batch=8192, total_frames=16_384):
        trainer.update(batch)
    assert batch[BONUS_KEY].any()


def test_the_hook_rejects_a_collector_that_fills_a_replay_buffer():
    buffer = ReplayBuffer(storage=LazyTensorStorage(99))
    trainer = Trainer(
        collector=Collector(WalkEnv(), frames_per_batch=9, replay_buffer=buffer),
        total_frames=9,
        frame_skip=1,
        optim_steps_per_batch=0,
        loss_module=lambda batch: batch,
        progress_bar=False,
    )
    with pytest.raises(ValueError, match=r"replay buffer.*trains itself"):
        ReachabilityTrainer(create_network()).register(trainer)
