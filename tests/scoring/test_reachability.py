"""The value of the bonus."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ReplayEnv,
    WalkEnv,
    create_fixed_network,
    create_paper_transform,
    create_trajectory,
)
from torch import nn

from torchrl_ec import EpisodicCuriosityTransform, ReachabilityNetwork

CASES = json.loads((Path(__file__).parents[1] / "data" / "reference_bonuses.json").read_bytes())


class PlainDistance(nn.Module):
    def forward(self, a, b):
        return 3 - 2 * (a - b).norm(dim=-1, keepdim=True)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
@pytest.mark.parametrize("plain", [False, True])
def test_paper_matches_the_authors_code(case, plain):
    walk = torch.tensor(case["embeddings"])
    network = (
        ReachabilityNetwork(nn.Identity(), PlainDistance()) if plain else create_fixed_network()
    )
    transform = create_paper_transform(network, **case["settings"])
    env, sizes = ReplayEnv(observation=walk).append_transform(transform), []
    data = env.rollout(
        len(walk) - 1, lambda td: sizes.append(int(transform.memory.size)) or env.rand_action(td)
    )
    np.testing.assert_allclose(data["next", "intrinsic_reward"][:, 0], case["bonus"], atol=1e-5)
    assert [*sizes[1:], int(transform.memory.size)] == case["memory_size"]
    scored = transform.score(create_trajectory(walk), details=True)["next"]
    np.testing.assert_allclose(scored["intrinsic_reward"][:, 0], case["bonus"], atol=1e-5)
    assert scored["curiosity", "memory_size"].tolist() == case["memory_size"]


def test_reward_is_the_mix_of_what_is_reported():
    step = (
        WalkEnv([9, 20])
        .append_transform(create_paper_transform(task_reward_scale=5))
        .rollout(9)["next"]
    )
    assert step["extrinsic_reward"].eq(-1).all()
    assert step["reward"].equal(step["intrinsic_reward"] - 5)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("create_transform", [EpisodicCuriosityTransform, create_paper_transform])
def test_weight_drift_gives_no_bonus_to_a_stationary_agent(create_transform, frozen):
    jitter = 1 + 1e-4 * torch.randn(30, 2)
    network = ReachabilityNetwork(nn.Linear(2, 8), create_fixed_network().comparator)
    env = ReplayEnv(observation=jitter).append_transform(
        create_transform(network.requires_grad_(not frozen))
    )

    def drift(tensordict):
        with torch.no_grad():
            network.encoder.bias += 10
        return env.rand_action(tensordict)

    assert env.rollout(20, drift)["next", "intrinsic_reward"].max() <= 0


@pytest.mark.parametrize("is_classifier", [False, True])
def test_a_fused_optimiser_step_embeds_the_memory_again(is_classifier):
    states = torch.tensor([[0.0, 0], [9, 9], [-9, 9]])
    network = ReachabilityNetwork(nn.Linear(2, 8), create_fixed_network().comparator)
    network.is_classifier.fill_(is_classifier)
    optimizer = torch.optim.Adam([network.encoder.bias], lr=10, fused=True)
    env = ReplayEnv(observation=states).append_transform(EpisodicCuriosityTransform(network))

    def train(tensordict):
        network.encoder.bias.grad = torch.ones(8)
        optimizer.step()
        return env.rand_action(tensordict)

    bonus = env.rollout(24, train)["next", "intrinsic_reward"][:, 0] > 0
    # The default rule rewards a state until it has been in the memory for 16 steps.
    assert bonus[:2].all() and not bonus[2 if is_classifier else 17 :].any()


def test_an_unchanged_observation_gets_no_bonus():
    network = create_fixed_network()
    network.comparator.offset.data.fill_(-5)
    network.is_classifier.fill_(True)
    env = ReplayEnv(observation=torch.ones(1, 2)).append_transform(
        EpisodicCuriosityTransform(network)
    )
    assert not env.rollout(5)["next", "intrinsic_reward"].any()


def test_the_ant_preset_matches_the_authors_settings():
    case = next(case for case in CASES if case["settings"].get("aggregation") == "nth_largest")
    transform = EpisodicCuriosityTransform.paper(create_fixed_network(), "ant")
    bonus = transform.score(create_trajectory(torch.tensor(case["embeddings"])))
    np.testing.assert_allclose(bonus["next", "intrinsic_reward"][:, 0], case["bonus"], atol=1e-5)
