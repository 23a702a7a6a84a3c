"""Which states the default bonus rewards."""

import math

import pytest
import torch
from helpers import create_episodes, create_fixed_network, create_trajectory, create_walks

from torchrl_ec import EpisodicCuriosityTransform
from torchrl_ec.envs import make_env

BONUS_KEY = ("next", "intrinsic_reward")


def train_transform(create_batch, batch_count=6, **options):
    transform = EpisodicCuriosityTransform(alpha=1, **options)
    return transform, [transform(create_batch()) for _ in range(batch_count)][-1][BONUS_KEY]


def read_details(transform, positions):
    return transform.score(create_trajectory(positions), details=True)["next", "curiosity"]


def test_the_bonus_is_standardised():
    _, bonus = train_transform(create_walks, 10)
    assert abs(bonus.mean()) < 0.4 and 0.6 < bonus.std() < 1.6


@pytest.mark.parametrize(
    ("ends_early", "last_reward", "expected"), [(True, 0, 0.5), (True, 1, 0), (False, 0, 0)]
)
def test_the_mean_bonus_is_positive_while_episodes_end_early_without_a_reward(
    ends_early, last_reward, expected
):
    def create_batch(ends_early):
        batch = create_walks(count=128)
        batch["next", "done"] |= (torch.rand(128, 64, 1) < 0.05) & ends_early
        return batch.set(("next", "reward"), last_reward * batch["next", "done"].float())

    options = {"network": create_fixed_network(), "lifelong": False}
    transform, bonus = train_transform(lambda: create_batch(ends_early), 4, **options)
    assert bonus.mean() == pytest.approx(expected, abs=0.1)
    for _ in range(8):
        bonus = transform(create_batch(False))[BONUS_KEY]
    assert bonus.mean() == pytest.approx(0, abs=0.1)


def test_a_loaded_state_keeps_the_bonus_for_survival():
    def create_batch():
        # A batch has few episodes, so the rate of early ends depends on earlier batches.
        batch = create_walks(count=4, length=256, bound=4)
        batch["next", "done"][0, 128] = True
        return batch.set(("next", "reward"), torch.zeros(4, 256, 1))

    options = {"network": create_fixed_network(), "lifelong": False}
    source, _ = train_transform(create_batch, 8, **options)
    restored = EpisodicCuriosityTransform(**options)
    restored.load_state_dict(source.state_dict())
    for batch in (create_batch(), create_batch()):
        expected, actual = (x(batch.clone())[BONUS_KEY].mean().item() for x in (source, restored))
        assert actual == pytest.approx(expected, abs=0.03)


def test_surviving_is_rewarded_in_an_env_with_traps():
    env = make_env("MiniGrid-LavaCrossingS9N3-v0", 16, seed=0)
    env = env.append_transform(EpisodicCuriosityTransform(alpha=1, warmup=0))
    assert env.rollout(512, break_when_any_done=False)[BONUS_KEY][:, 256:].mean() > 0.25


@pytest.mark.parametrize("lifelong", [True, False])
def test_states_that_no_episode_has_reached_are_rare(lifelong):
    transform, _ = train_transform(create_walks, network=create_fixed_network(), lifelong=lifelong)
    common, rare = (read_details(transform, torch.full((2, 2), x))["rarity"] for x in (0.0, 30.0))
    assert rare > 4 * common if lifelong else rare == common == 1


@pytest.mark.parametrize("index", [0, 31, 32, 69])
def test_rarity_reads_every_value_of_a_wide_embedding_also_after_loading(index):
    source, _ = train_transform(
        lambda: create_walks(lambda x: x.repeat(1, 1, 35)), network=create_fixed_network()
    )
    restored = EpisodicCuriosityTransform(create_fixed_network())
    restored.load_state_dict(source.state_dict())
    common = torch.zeros(2, 70)
    rare = common.index_fill(1, torch.tensor(index), 200)
    for transform in (source, restored):
        rarities = [read_details(transform, x)["rarity"] for x in (common, rare)]
        assert rarities[1] > 4 * rarities[0]


def test_a_loaded_history_is_ignored_without_lifelong():
    source, _ = train_transform(create_walks, network=create_fixed_network())
    transform = EpisodicCuriosityTransform(create_fixed_network(), lifelong=False)
    transform.load_state_dict(source.state_dict())
    assert read_details(transform, torch.full((2, 2), 30.0))["rarity"] == 1


def test_rarity_lasts_after_the_agent_has_left():
    transform, _ = train_transform(create_walks, network=create_fixed_network())
    for _ in range(20):
        transform(create_walks(lambda positions: positions + 100))
    left, unseen = (read_details(transform, torch.full((2, 2), x))["rarity"] for x in (0.0, 50.0))
    assert left < unseen / 2


@pytest.mark.parametrize(("loop_length", "step_count"), [(40, 100), (300, 900), (1700, 6000)])
def test_a_loop_of_any_length_is_not_rewarded_twice(loop_length, step_count):
    angles = torch.arange(step_count + 1) * 2 * math.pi / loop_length
    circle = torch.stack([angles.cos(), angles.sin()], 1) * loop_length
    distances = read_details(EpisodicCuriosityTransform(create_fixed_network()), circle)["distance"]
    line = torch.arange(step_count + 1.0).unsqueeze(1) * 2 * math.pi
    control = read_details(EpisodicCuriosityTransform(create_fixed_network()), line)["distance"]
    assert distances[loop_length + 16 :].mean() < 0.2 * control[loop_length + 16 :].mean()


def test_states_beyond_the_training_range_are_novel():
    transform, _ = train_transform(lambda: create_walks(bound=5))
    path = torch.linspace(20, 90, 70).unsqueeze(1).expand(-1, 2)
    assert transform.score(create_trajectory(path))[BONUS_KEY][16:].mean() > 1


@pytest.mark.parametrize("batch_index", [0, 3])
def test_an_outlier_does_not_suppress_the_bonus(batch_index):
    transform = EpisodicCuriosityTransform(alpha=1)
    for index in range(9):
        outlier = torch.zeros(32, 65, 2)
        outlier[:4, 20] = 1e6 * (index == batch_index)
        bonus = transform(create_walks(outlier.add))[BONUS_KEY]
    assert bonus.std() > 0.5 and transform.health()["held_out_accuracy"] > 0.7


def test_a_matrix_of_floats_may_mix_feature_scales():
    def observe(positions):
        constants = torch.linspace(-50, 50, 22).expand(*positions.shape[:2], -1)
        return torch.cat([1e-3 * positions, constants], -1).unsqueeze(2).expand(-1, -1, 24, -1)

    transform, bonus = train_transform(lambda: create_walks(observe), 4)
    assert bonus.std() > 0.3 and transform.health()["held_out_accuracy"] > 0.7


def test_a_dark_area_is_as_novel_as_a_bright_one():
    phases = 6.3 * torch.rand(2, 1, 16, 16)

    def render(positions, brightness=200):
        waves = (0.2 * positions[..., None, None, None] + phases).sin().mean(2)
        return (brightness * (1 + waves) / 2).byte()

    transform, _ = train_transform(lambda: create_walks(render, count=16), 6)
    path = torch.randn(1, 60, 2).cumsum(1)
    dark, bright = (
        read_details(transform, render(path, x)[0])["distance"].mean() for x in (50, 200)
    )
    assert 0.7 < dark / bright < 1.3


def test_a_colour_that_training_never_saw_is_rare():
    phases = 6.3 * torch.rand(2, 1, 16, 16)

    def render(positions, colour=(200, 120, 60)):
        waves = (0.2 * positions[..., None, None, None] + phases).sin().mean(2)
        return (torch.tensor(colour).view(3, 1, 1) * (1 + waves) / 2).byte()

    transform, _ = train_transform(lambda: create_walks(render, count=16), 8)
    path = torch.randn(1, 30, 2).cumsum(1)
    seen, unseen = (
        read_details(transform, images[0])["rarity"].mean()
        for images in (render(path), render(path, (160, 160, 60)))
    )
    assert unseen > 2 * seen


def test_large_images_are_stored_small_with_the_same_bonus():
    frames = torch.randint(256, (2, 9, 120, 160, 3), dtype=torch.uint8)
    transform = EpisodicCuriosityTransform(warmup=0)
    transform(create_episodes(frames))
    (stored,) = transform.network.compress(frames[0])
    assert stored.nbytes == frames[0].nbytes / 16
    assert transform.network.embed(stored).equal(transform.network.embed(frames[0]))


@pytest.mark.parametrize("env_count", [1, 1024])
def test_any_number_of_envs_trains_a_bounded_number_of_updates(env_count):
    length = max(32, 2048 // env_count)
    transform, bonus = train_transform(
        lambda: create_walks(count=env_count, length=length), 4, capacity=8
    )
    assert bonus.std() > 0.3 and transform.network.updates <= 64 + 3 * 32
