"""Inputs that the actions do not influence are filtered, and no others."""

import pytest
import torch
from helpers import create_walks
from torch import nn

from torchrl_ec import EpisodicCuriosityTransform, ReachabilityNetwork, ReachabilityTrainer
from torchrl_ec.envs import make_env

TIME = torch.arange(65.0).view(1, -1, 1).expand(32, -1, -1)
DISTRACTORS = {
    "drift": lambda: torch.randn(32, 65, 3).cumsum(1),
    "clock": lambda: TIME / 7,
    "animation": lambda: (TIME / 5 + 6.3 * torch.rand(32, 1, 1)).sin(),
    "noise": lambda: torch.randn(32, 65, 3),
}


@pytest.mark.parametrize(
    ("kind", "has_own_encoder"), [*((kind, False) for kind in DISTRACTORS), ("drift", True)]
)
def test_a_stationary_agent_gets_nothing_from_a_distractor(kind, has_own_encoder):
    def observe(positions):
        return torch.cat([positions, DISTRACTORS[kind]()], -1)

    transform = EpisodicCuriosityTransform(encoder=nn.LazyLinear(8) if has_own_encoder else None)
    for _ in range(3):
        transform(create_walks(observe))
    distances = [
        transform.score(create_walks(observe, actions=actions), details=True)[
            "next", "curiosity", "distance"
        ]
        for actions in (torch.zeros(32, 64, 2), None)
    ]
    assert distances[0].max() < 1e-3 * distances[1].mean()


def test_an_input_is_restored_once_the_actions_influence_it():
    transform = EpisodicCuriosityTransform()
    for _ in range(2):
        transform(create_walks(lambda x: torch.cat([x, torch.randn_like(x)], -1)))
    assert transform.health()["filtered_inputs"] == 0.5
    transform(create_walks(lambda x: torch.cat([x, x], -1)))
    assert transform.health()["filtered_inputs"] == 0


def test_inputs_that_all_depend_weakly_on_the_actions_are_not_filtered():
    transform, fractions = EpisodicCuriosityTransform(), []
    for _ in range(4):
        transform(create_walks(lambda x: 0.1 * x[..., :1] + torch.randn(32, 65, 50).cumsum(1)))
        metrics = transform.health()
        assert metrics["filtered_inputs"] == 0
        fractions.append(metrics.get("controlled_inputs", 0))
    assert any(0 < fraction < 1 for fraction in fractions)


def test_a_rare_event_is_not_filtered():
    transform = EpisodicCuriosityTransform()
    for _ in range(5):
        transform(create_walks(lambda x: torch.cat([x, 64 * torch.rand(32, 1, 1) < TIME], -1)))
    assert transform.health()["filtered_inputs"] == 0


def test_a_noisy_screen_is_filtered_and_a_status_bar_is_not():
    backgrounds, colours = torch.randint(256, (32, 1, 12, 12)), torch.randint(256, (32,))

    def render(positions):
        indices = (positions / 2).floor().long() % 32
        images = backgrounds[indices[..., 0]]
        images[..., :3, :] = colours[indices[..., 1]][..., None, None, None]
        images[..., 5:9, 2:6] = torch.randint_like(images[..., 5:9, 2:6], 256)
        return images.byte()

    transform = EpisodicCuriosityTransform()
    for _ in range(3):
        transform(create_walks(render))
    is_kept = transform.network.filters[0].is_kept[0]
    assert not is_kept[5:9, 2:6].any() and is_kept.sum() == 144 - 16


def test_a_value_that_an_action_redraws_is_filtered_and_one_that_it_selects_is_not():
    selectable = torch.randn(64, 2)

    def create_batch():
        actions = torch.randn(32, 64, 2)
        press_counts = nn.functional.pad(actions[..., 0] > 0.8, (1, 0)).cumsum(1)
        redrawn = torch.randn(32, 65, 2)[torch.arange(32)[:, None], press_counts]
        return create_walks(
            lambda x: torch.cat([x, selectable[x[..., 0].long() // 2], redrawn], -1),
            actions=actions,
        )

    transform, restored = EpisodicCuriosityTransform(), EpisodicCuriosityTransform()
    for _ in range(4):
        transform(create_batch())
    restored.load_state_dict(transform.state_dict())
    restored(create_batch())
    for network in (transform.network, restored.network):
        assert network.filters[0].is_kept.tolist() == [True] * 4 + [False] * 2


@pytest.mark.parametrize("kind", ["noise", "image-action"])
def test_a_tv_is_filtered_by_the_end_of_the_warm_up(kind):
    env, transform = make_env("doom-dense", 4, tv=kind, seed=0), EpisodicCuriosityTransform()
    for batch in env.rollout(2048, break_when_any_done=False).split(512, 1):
        transform(batch)
    env.close()
    is_kept = transform.network.filters[0].is_kept
    assert is_kept[:, 15:, 20:].float().mean() < 0.02
    assert is_kept[:, :15].all() and is_kept[:, :, :20].all()
    assert not transform.diagnose().problems


@pytest.mark.parametrize(
    ("task", "filtered_count"),
    [("Pendulum-v1", 0), ("CartPole-v1", 0), ("MiniGrid-FourRooms-v0", 0), ("point-maze-drift", 8)],
)
def test_a_trainer_filters_only_the_distractors_of_real_tasks(task, filtered_count):
    env = make_env(task, 32, seed=0)
    network = ReachabilityNetwork.from_spec(env.observation_spec)
    trainer = ReachabilityTrainer(network)
    for batch in env.rollout(192, break_when_any_done=False).split(64, 1):
        trainer.update(batch)
    assert (~network.filters[0].is_kept).sum() == filtered_count
