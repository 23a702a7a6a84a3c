"""The policy's fast paths, compared with the direct computations."""

import pytest
import torch
from torch.nn import functional as F
from torchrl.data import Unbounded
from torchrl.envs import ExplorationType, set_exploration_type

from torchrl_ec import runs
from torchrl_ec.runs.encoders import ImageEncoder


@pytest.fixture
def policy_and_batch():
    architecture = {"inputs": {"observation": "grid"}, "scale_actions": True}
    config = {"task": "MiniGrid-DoorKey-8x8-v0", "tv": None, "episode_steps": 7}
    env = runs.create_env(config | {"policy": architecture}, 4, 0)
    policy = runs.ActorCritic(env, **architecture)
    with torch.no_grad():
        return policy, env.rollout(20, policy, break_when_any_done=False)


def test_grid_encoder_equals_dense_convolutions(policy_and_batch):
    policy, batch = policy_and_batch
    encoder, grids = policy.encoders[0], batch["observation"].flatten(0, 1)
    channels = [F.one_hot(grids[..., i].long(), count) for i, count in enumerate((11, 6, 3))]
    features = encoder.layers[:4](torch.cat(channels, -1).movedim(3, 1).float())
    expected, actual = encoder.layers[4:](features.movedim(1, 3)), encoder(grids)
    # A large batch takes the dense path.
    torch.testing.assert_close(encoder(grids.repeat(15, 1, 1, 1))[: len(grids)], expected)
    torch.testing.assert_close(actual, expected)
    gradients = [
        torch.autograd.grad(output.square().mean(), list(encoder.parameters()))
        for output in (actual, expected)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("shape", "block_size"), [((3, 30, 40), 1), ((4, 84, 84), 3), ((210, 163, 3), 5)]
)
def test_image_encoder_equals_average_pooling(shape, block_size):
    encoder = ImageEncoder(Unbounded((1, *shape), dtype=torch.uint8))
    pixels = torch.randint(256, (20, *shape), dtype=torch.uint8)
    images = pixels.movedim(3, 1) if shape[-1] == 3 else pixels
    expected = encoder.layers(F.avg_pool2d(images / 64 - 1, block_size))
    torch.testing.assert_close(encoder(pixels), expected)
    torch.testing.assert_close(encoder(encoder.shrink_images(pixels)), expected)


def test_next_values_equal_a_full_pass(policy_and_batch):
    policy, batch = policy_and_batch
    expected = policy(batch["next"].clone())["state_value"]
    torch.testing.assert_close(policy.compute_next_values(batch), expected, atol=1e-9, rtol=1e-3)


def test_deterministic_exploration_selects_the_mode(policy_and_batch):
    policy, batch = policy_and_batch
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        actions = policy(batch.clone())["action"]
    assert actions.equal(policy.get_dist(batch).logits.argmax(-1))
    assert not actions.equal(policy(batch.clone())["action"])


def test_action_distribution_equals_torchs(policy_and_batch):
    policy, batch = policy_and_batch
    torch.nn.init.normal_(policy.actor.weight, std=0.2)
    actual = policy.get_dist(batch)
    expected = torch.distributions.Categorical(logits=actual.logits)
    torch.testing.assert_close(actual.entropy(), expected.entropy())
    torch.testing.assert_close(actual.log_prob(batch["action"]), expected.log_prob(batch["action"]))
    frequencies = F.one_hot(actual.sample([4000]), 7).float().mean(0)
    torch.testing.assert_close(frequencies, expected.probs, atol=0.04, rtol=0)
