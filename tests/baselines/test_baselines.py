import copy
import functools

import pytest
import torch
from helpers import WalkEnv
from torchrl.envs import check_env_specs

from torchrl_ec.baselines import (
    E3BBonus,
    ETDBonus,
    GridOracle,
    ICMLoss,
    ICMNetwork,
    ICMTransform,
    RNDBonus,
    SurvivalBonus,
)
from torchrl_ec.envs import make_env

BONUS_KEY = ("next", "intrinsic_reward")


@pytest.mark.parametrize("kind", [GridOracle, RNDBonus, SurvivalBonus, ICMTransform])
def test_they_share_the_keys_and_the_mix(kind):
    env = make_env("MiniGrid-Empty-5x5-v0", 3, max_steps=60)
    arguments = [ICMNetwork(env)] if kind is ICMTransform else []
    for network in arguments:
        ICMLoss(network)(env.rollout(10))
    env.append_transform(kind(*arguments, task_reward_scale=2))
    check_env_specs(env)
    after = env.rollout(200, break_when_any_done=False)["next"]
    bonus = after["intrinsic_reward"]
    assert bonus.any() and not bonus[after["done"]].any() and after["extrinsic_reward"].any()
    torch.testing.assert_close(after["reward"], 2 * after["extrinsic_reward"] + bonus)


def test_the_oracle_rewards_each_cell_once_in_each_episode():
    env = make_env("MiniGrid-Empty-8x8-v0", 3, max_steps=40).append_transform(GridOracle(1.0))
    data = env.rollout(120, break_when_any_done=False)
    new_cells = data["next", "info", "cells"] - data["info", "cells"]
    expected = new_cells.unsqueeze(-1).masked_fill(data["next", "done"], 0)
    assert expected.sum() > 9 and data["next", "intrinsic_reward"].equal(expected)


def test_icm_learns_the_action_and_rewards_its_forward_error():
    env = make_env("MiniGrid-Empty-5x5-v0", 8)
    network = ICMNetwork(env)
    loss, optimizer = ICMLoss(network), torch.optim.Adam(network.parameters(), 1e-3)
    data = env.rollout(32, break_when_any_done=False)
    first = loss(data)["loss_inverse"].item()
    for _ in range(80):
        losses = loss(data)
        sum(losses.values()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses["loss_inverse"] < 0.8 * first
    # The bonus is the error that the forward model is trained on.
    data = env.append_transform(ICMTransform(network, alpha=1)).rollout(8)
    bonus = data["next", "intrinsic_reward"][~data["next", "done"]].mean() * network.mean_error
    torch.testing.assert_close(
        0.2 * 0.5 * 64 * bonus, loss.eval()(data)["loss_forward"], rtol=0.02, atol=0
    )


def test_rnd_gives_a_larger_bonus_for_a_rare_observation():
    env = WalkEnv([5] * 256).append_transform(RNDBonus())
    usual = env.rollout(100, break_when_any_done=False)["next", "intrinsic_reward"][:, -5]
    start = env.reset()
    env.base_env.position += 20
    assert env.rand_step(start)["next", "intrinsic_reward"].mean() > 1.5 * usual.mean()


LEARNED_BONUSES = [
    functools.partial(ETDBonus, warmup=1024),
    functools.partial(E3BBonus, warmup=1024),
    functools.partial(ICMTransform, normalization="none"),
    functools.partial(RNDBonus, normalization="return_std"),
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("create_bonus", LEARNED_BONUSES, ids=lambda partial: partial.func.__name__)
def test_a_baseline_trains_in_the_learner_and_restores_its_state(create_bonus, device):
    transform, env = create_bonus(device=device), WalkEnv(list(range(30, 46)), last_frame=torch.nan)
    initial = copy.deepcopy(transform.build(env).state_dict())
    *batches, last = env.rollout(256, break_when_any_done=False).split(64, 1)
    for batch in batches:
        transform(batch)
    assert any(not x.equal(initial[name]) for name, x in transform.named_parameters())
    restored = create_bonus(device=device)
    restored.load_state_dict(transform.state_dict())
    bonus = transform.score(last)[BONUS_KEY]
    assert bonus.std() > 0
    torch.testing.assert_close(restored.score(last)[BONUS_KEY], bonus)


@pytest.mark.parametrize("bonus_class", [ETDBonus, E3BBonus])
def test_an_episodic_baseline_gives_equal_bonuses_live_and_in_batches(bonus_class):
    live, learner = (bonus_class(1, normalization="none", warmup=0, seed=0) for _ in range(2))
    data = WalkEnv([9, 14]).append_transform(live).rollout(40, break_when_any_done=False)
    scored = torch.cat([learner(batch) for batch in data.split(7, 1)], 1)
    assert data[BONUS_KEY].any()
    torch.testing.assert_close(scored[BONUS_KEY], data[BONUS_KEY], rtol=1e-3, atol=1e-5)


@torch.no_grad()
def test_e3b_and_etd_match_their_formulas():
    data = WalkEnv(99).rollout(12)
    frames = torch.cat([data["observation"][:1], data["next", "observation"]])
    e3b, etd = (cls(1, normalization="none", warmup=0) for cls in (E3BBonus, ETDBonus))
    actual = [transform.score(data)[BONUS_KEY][-1, 0] for transform in (e3b, etd)]
    *earlier, last = e3b.scorer.scorer.encoder.eval()(frames).double()
    covariance = 0.1 * torch.eye(64) + sum(x.outer(x) for x in earlier)
    assert actual[0] ** 2 == pytest.approx(float(last @ covariance.inverse() @ last), rel=1e-3)
    *earlier, last = etd.scorer.scorer.encoder.eval()(frames)
    distances = [(x - last)[:32].relu().max() + (x - last)[32:].norm() for x in earlier]
    assert actual[1] == pytest.approx(float(min(distances)), rel=1e-3)


def test_the_standardised_bonus_has_zero_mean_and_a_deviation_of_alpha():
    data = WalkEnv([40] * 8).rollout(39)
    bonus = E3BBonus(0.5, warmup=0)(data)[BONUS_KEY]
    assert bonus.mean() == pytest.approx(0, abs=1e-5)
    assert bonus.std(correction=0) == pytest.approx(0.5, rel=1e-3)


def test_icms_forward_loss_trains_the_encoder():
    network = ICMNetwork(env := WalkEnv([30] * 4))
    ICMLoss(network)(env.rollout(20))["loss_forward"].backward()
    assert network.encoder.first.weight.grad.any()


def test_the_oracle_rejects_a_task_without_a_position():
    with pytest.raises(KeyError, match="position"):
        make_env("MountainCar-v0").append_transform(GridOracle()).reset()
