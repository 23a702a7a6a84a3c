"""Every interface gives each stream the bonus of its episode run alone."""

import functools
import random

import pytest
import torch
from helpers import (
    WalkEnv,
    compute_reference_bonuses,
    compute_reference_distances,
    create_fixed_network,
    create_paper_transform,
)

from torchrl_ec import EpisodicCuriosityTransform

BONUS_KEY = ("next", "intrinsic_reward")


def step_with_masks(env, step_count, probability):
    """Steps a random subset of the envs each time, and resets those that are done."""
    state, steps = env.reset(), []
    for _ in range(step_count):
        mask = torch.rand(env.batch_size) < probability
        mask.view(-1)[0] = True
        step, state = env.step_and_maybe_reset(env.rand_action(state).set("_step", mask))
        steps.append(step.clone().set("_step", mask))
    return torch.stack(steps, -1)


def compute_expected_bonuses(data, group, compute_reference):
    def to_streams(x):
        return x.movedim(data.ndim - 1, -2).reshape(-1, data.shape[-1], x.shape[-1])

    before, after = (to_streams(data[(*p, *group, "observation")]) for p in ((), ("next",)))
    shape = data[(*group, "observation")].shape[:-1]
    stepped, done = (
        to_streams(x.reshape(*data.shape, *[1] * (len(group) + 1)).expand(*shape, 1))[..., 0]
        for x in (data["_step"], data["next", "done"])
    )
    expected = torch.zeros(done.shape)
    for stream in range(len(done)):
        times = stepped[stream].nonzero()[:, 0]
        for episode in times.tensor_split((done[stream, times].nonzero()[:, 0] + 1).tolist()):
            if len(scored := episode[~done[stream, episode]]):
                frames = torch.cat([before[stream, scored[:1]], after[stream, scored]])
                bonuses = compute_reference(frames)
                expected[stream, scored] = torch.tensor(bonuses).float()
    return expected, to_streams


def draw_similarity_case(rng):
    options = {
        "rule": rng.choice(["similarity", "insertion"]),
        "aggregation": rng.choice(["percentile", "max", "nth_largest"]),
        "capacity": rng.choice([1, 3, 12, 200]),
        "novelty_threshold": rng.uniform(0.3, 1),
        "alpha": rng.uniform(0.1, 1),
        "beta": rng.uniform(0, 1),
    }
    create = functools.partial(create_paper_transform, replacement="fifo", **options)
    return create, functools.partial(compute_reference_bonuses, **options), 1e-5


def draw_distance_case(rng):
    """The batches hold too few frames to update the standardisation, which is the identity."""
    capacity = rng.choice([2, 5, 12, 80])

    def create():
        return EpisodicCuriosityTransform(create_fixed_network(), alpha=1, capacity=capacity)

    def compute_reference(frames):
        return [min(10, x) for x in compute_reference_distances(frames, capacity)]

    return create, compute_reference, 1 / 32 + 1e-4


@pytest.mark.parametrize("draw_case", [draw_similarity_case, draw_distance_case])
@pytest.mark.parametrize("seed", range(16))
def test_all_interfaces_match_the_reference(seed, draw_case):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    create_transform, compute_reference, tolerance = draw_case(rng)
    agent_count, step_count = rng.choice([None, 2]), 30
    group = ("agents",) if agent_count else ()
    lengths = torch.randint(1, 25, rng.choice([(), (1,), (3,), (2, 2)]))
    lengths.view(-1)[0] = 23
    last_frame = rng.choice([None, 0.0, torch.nan])
    live, learner, offline, flat = (create_transform() for _ in range(4))
    env = WalkEnv(lengths, agents=agent_count, last_frame=last_frame, seed=seed)
    data = step_with_masks(env.append_transform(live), step_count, rng.choice([0.6, 1]))
    # The batches are copies without the rewards that stepping wrote.
    keys = [("next", *group, name) for name in ("intrinsic_reward", "extrinsic_reward", "reward")]
    stored = data.exclude(*keys[:2]).set(keys[2], data[keys[1]])
    boundaries = [0, *sorted(rng.sample(range(1, step_count), rng.randint(1, 12))), step_count]
    batches = [stored[..., start:end] for start, end in zip(boundaries, boundaries[1:])]  # noqa: B905, RUF007
    results = {
        "step": data,
        "forward": torch.cat([learner(batch) for batch in batches], -1),
        "resume": torch.cat([offline.score(batch, resume=True) for batch in batches], -1),
        "score": live.score(data),
        "flat": flat(stored.reshape(-1)).reshape(data.shape),
    }
    expected, to_streams = compute_expected_bonuses(data, group, compute_reference)
    assert expected.any()
    for name, result in results.items():
        bonus = to_streams(result[keys[0]])[..., 0]
        torch.testing.assert_close(bonus, expected, atol=tolerance, rtol=0, msg=name)
        torch.testing.assert_close(result[keys[2]], result[keys[0]] + result[keys[1]])


@pytest.mark.parametrize("capacity", [2, 7, 80])
def test_a_long_episode_matches_the_reference_in_blocks(capacity):
    batch = WalkEnv(999).rollout(300)
    transform = EpisodicCuriosityTransform(create_fixed_network(), capacity=capacity)
    distances = transform.score(batch, details=True)["next", "curiosity", "distance"]
    frames = torch.cat([batch["observation"][:1], batch["next", "observation"]])
    assert distances.tolist() == pytest.approx(
        compute_reference_distances(frames, capacity), abs=1e-4
    )
