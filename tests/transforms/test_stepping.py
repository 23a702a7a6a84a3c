"""Each stream gets the bonus of its episode run alone, in every set-up."""

import copy
import itertools

import gymnasium
import pytest
import torch
from helpers import (
    AutoResetWalkEnv,
    WalkEnv,
    assert_matches_reference,
    compute_reference_bonuses,
    create_fixed_network,
    create_paper_transform,
)
from torchrl.collectors import Collector
from torchrl.envs import (
    FrameSkipTransform,
    GymEnv,
    GymWrapper,
    NoopResetEnv,
    ObservationNorm,
    ParallelEnv,
    PendulumEnv,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)
from torchrl.envs.utils import check_env_specs

from torchrl_ec import EpisodicCuriosityTransform, ReachabilityNetwork


class Flat(torch.nn.Module):
    def forward(self, x):
        return x.reshape(len(x), -1)


def collect_batches(env, steps, batches, **options):
    frames = steps * env.batch_size.numel()
    collector = Collector(env, frames_per_batch=frames, **options)
    return list(itertools.islice(collector, batches))


@pytest.mark.parametrize("steps", [1, 7, 30])
def test_batch_boundaries_do_not_affect_the_bonus(steps):
    batches = collect_batches(
        WalkEnv([5, 11, 17]).append_transform(create_paper_transform()), steps, 60 // steps
    )
    assert_matches_reference(torch.cat(batches, 1))
    offline = create_paper_transform()
    for batch in batches:
        scored = offline.score(batch, resume=True)
        torch.testing.assert_close(scored["next", "reward"], batch["next", "reward"])


def test_a_done_flag_set_by_the_collector_does_not_clear_the_memory():
    env = WalkEnv([99, 99]).append_transform(create_paper_transform()).add_truncated_keys()
    data = torch.cat(collect_batches(env, 10, 3, set_truncated=True), 1)
    assert data["next", "done"].sum() == 6
    assert_matches_reference(data.set(("next", "done"), data["next", "terminated"]))


def test_random_replacement_does_not_couple_sub_envs():
    options = {"capacity": 3, "novelty_threshold": 0.9}
    data = (
        WalkEnv([40, 13, 25])
        .append_transform(create_paper_transform(**options))
        .rollout(80, break_when_any_done=False)
    )
    for row in data:
        torch.testing.assert_close(
            create_paper_transform(**options).score(row)["next", "reward"], row["next", "reward"]
        )


def test_partial_steps():
    lengths = [4, 9, 15]
    env = WalkEnv(lengths).append_transform(create_paper_transform())
    data = env.rollout(20, break_when_any_done=False, break_when_all_done=True)
    for row, length in zip(data, lengths, strict=True):
        assert_matches_reference(row[:length])
        assert not row["next", "intrinsic_reward"][length:].any()


@pytest.mark.parametrize("locked", [True, False])
def test_paused_sub_envs_keep_their_memory(locked):
    key = "observation" if locked else "thdot"
    transform = create_paper_transform(
        ReachabilityNetwork(Flat(), create_fixed_network().comparator),
        in_keys=[key],
        novelty_threshold=0.9,
    )
    env = (WalkEnv([99] * 3) if locked else PendulumEnv()).append_transform(transform)
    state = env.reset() if locked else env.reset(env.gen_params(batch_size=[3]), set_state=True)
    seen, bonus = [[row] for row in state[key].reshape(3, -1).clone()], [[], [], []]
    for _ in range(25):
        mask = (torch.rand(3) < 0.6).index_fill(0, torch.tensor(0), True)
        action = torch.zeros(3, dtype=torch.long) if locked else torch.randn(3, 1)
        after = env.step(state.clone().set("action", action).set("_step", mask))["next"]
        for row in mask.nonzero()[:, 0].tolist():
            seen[row].append(after[key][row].reshape(-1).clone())
            bonus[row].append(after["intrinsic_reward"][row].item())
            state[row] = after.exclude("reward")[row]
    for frames, bonuses in zip(seen, bonus, strict=True):
        expected = compute_reference_bonuses(torch.stack(frames), novelty_threshold=0.9)
        assert bonuses == pytest.approx(expected, abs=1e-5)


def test_native_auto_reset():
    data = torch.cat(
        collect_batches(
            AutoResetWalkEnv([5, 8, 13]).append_transform(create_paper_transform()), 20, 2
        ),
        1,
    )
    assert_matches_reference(data)
    assert data["next", "extrinsic_reward"].eq(-1).all()
    env = AutoResetWalkEnv([5, 8, 13]).append_transform(create_paper_transform())
    rescaled = collect_batches(
        env.append_transform(ObservationNorm(5.0, 9.0, ["observation"])), 40, 1
    )[0]
    assert rescaled["next", "reward"].equal(data["next", "reward"])


@pytest.mark.parametrize("mode", ["Disabled", "SameStep"])
def test_gymnasium_vector_env(mode):
    makers = [lambda: gymnasium.make("CartPole-v1")] * 3
    vector = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)
    env = GymWrapper(vector).append_transform(create_paper_transform(novelty_threshold=0.9))
    assert_matches_reference(env.rollout(80, break_when_any_done=False), novelty_threshold=0.9)


def test_next_step_autoreset_is_rejected():
    with pytest.raises(ValueError, match="autoreset_mode"):
        GymEnv("CartPole-v1", num_envs=2).append_transform(create_paper_transform()).reset()


@pytest.mark.parametrize("batched", [SerialEnv, ParallelEnv])
@pytest.mark.parametrize("inside", [False, True])
def test_batched_envs(batched, inside):
    template = create_paper_transform()

    def factory(length):
        return lambda: (
            WalkEnv(length, seed=length).append_transform(template.clone())
            if inside
            else WalkEnv(length, seed=length)
        )

    options = {"mp_start_method": "fork"} if batched is ParallelEnv else {}
    env = batched(2, [factory(7), factory(12)], **options)
    env = env if inside else env.append_transform(create_paper_transform())
    assert_matches_reference(env.rollout(40, break_when_any_done=False))
    env.close()


def test_wrapping_again_keeps_the_original_transform_in_control():
    transform = create_paper_transform()
    env = TransformedEnv(
        WalkEnv([30, 40]).append_transform(transform), RewardSum(), auto_unwrap=True
    )
    collector = iter(Collector(env, frames_per_batch=50, max_frames_per_traj=10))
    assert_matches_reference(next(collector), last_step_scored=True)
    assert transform.memory.size.min() > 0
    with transform.evaluating():
        assert next(collector)["next", "reward"].eq(-1).all()


def test_a_deep_copy_is_independent():
    env = WalkEnv([30, 9]).append_transform(create_paper_transform())
    env.rollout(5)
    duplicate = copy.deepcopy(env)
    first = next(iter(collect_batches(env, 20, 1)))
    assert_matches_reference(first)
    assert next(iter(collect_batches(duplicate, 20, 1)))["next", "reward"].equal(
        first["next", "reward"]
    )


@pytest.mark.parametrize("counter_first", [False, True])
def test_step_counter_on_either_side(counter_first):
    chain = [create_paper_transform(), StepCounter(9)]
    env = WalkEnv([99, 14])
    for transform in reversed(chain) if counter_first else chain:
        env = env.append_transform(transform)
    assert_matches_reference(
        env.rollout(40, break_when_any_done=False), last_step_scored=not counter_first
    )


def test_frame_skip_before_scores_the_frames_that_the_agent_sees():
    env = (
        WalkEnv(60)
        .append_transform(FrameSkipTransform(3))
        .append_transform(create_paper_transform())
    )
    assert_matches_reference(env.rollout(50, break_when_any_done=False))


def test_frame_skip_after_sums_the_bonuses_of_all_frames():
    skipping = (
        WalkEnv(30)
        .append_transform(create_paper_transform())
        .append_transform(FrameSkipTransform(3))
    )
    step = skipping.rollout(20, break_when_any_done=False)["next"]
    plain = (
        WalkEnv(30)
        .append_transform(create_paper_transform())
        .rollout(60, break_when_any_done=False)["next"]
    )
    for key in ("intrinsic_reward", "extrinsic_reward", "reward"):
        torch.testing.assert_close(step[key][:, 0], plain[key].view(20, 3).sum(1))


def test_noop_reset_after_remembers_the_skipped_frames():
    env = (
        WalkEnv(40)
        .append_transform(create_paper_transform())
        .append_transform(NoopResetEnv(5, random=False))
    )
    plain = (
        WalkEnv(40)
        .append_transform(create_paper_transform())
        .rollout(80, break_when_any_done=False)
    )
    expected = plain["next", "reward"].view(2, 40)[:, 5:].flatten()
    data = env.rollout(70, break_when_any_done=False)
    torch.testing.assert_close(data["next", "reward"][:, 0], expected)


@pytest.mark.parametrize("lengths", [12, [7, 12]])
def test_each_agent_has_its_own_memory(lengths):
    transform = create_paper_transform()
    env = WalkEnv(lengths, agents=3).append_transform(transform)
    check_env_specs(env)
    data = env.rollout(30, break_when_any_done=False)
    assert_matches_reference(data, ("agents",))
    key = ("next", "agents", "reward")
    torch.testing.assert_close(transform.score(data)[key], data[key])


def test_agents_with_their_own_done_flags_restart_alone():
    transform = create_paper_transform()
    env = WalkEnv([99, 99], agents=3).append_transform(transform)
    state = env.rollout(15)[:, -1]["next"]
    sizes = transform.memory.size.clone()
    mask = torch.tensor([[False, True, False], [False, False, True]])
    transform._reset(state.empty(recurse=True).set(("agents", "_reset"), mask[..., None]), state)
    assert sizes.min() > 1
    assert transform.memory.size.equal(sizes.masked_fill(mask.flatten(), 1))


def test_agents_that_share_a_reward_add_their_mean_bonus():
    own, shared = (
        WalkEnv([7, 12], agents=3, shared_reward=flag)
        .append_transform(create_paper_transform())
        .rollout(7)["next"]
        for flag in (False, True)
    )
    torch.testing.assert_close(shared["reward"], own["agents", "reward"].mean(-2))


@pytest.mark.parametrize(
    "build",
    [lambda n: WalkEnv(n, last_frame=torch.nan), AutoResetWalkEnv, lambda n: WalkEnv(n, agents=2)],
)
def test_self_training_gives_the_bonus_of_its_network_run_alone(build):
    transform = EpisodicCuriosityTransform(warmup=1024, alpha=1)
    env = build(list(range(30, 46))).append_transform(transform)
    while not transform.network.ready:
        env.rollout(50, break_when_any_done=False)
    updates = int(transform.network.updates)
    while transform.network.updates == updates:
        env.rollout(1)
    # This rollout is shorter than a round, so the weights and the statistics are constant.
    data = env.rollout(10, break_when_any_done=False)
    key = ("next", *transform.out_keys[0]) if "agents" in data else ("next", "intrinsic_reward")
    assert data[key].any()
    for row in data:
        torch.testing.assert_close(
            transform.score(row)[key], row[key], atol=transform.alpha / 15, rtol=0
        )


def test_evaluation_leaves_the_reward_and_the_network_alone():
    transform = EpisodicCuriosityTransform(warmup=0, task_reward_scale=5)
    env = WalkEnv([40] * 16).append_transform(transform)
    with transform.evaluating():
        step = env.rollout(100, break_when_any_done=False)["next"]
    assert step["reward"].eq(-1).all() and not step["intrinsic_reward"].any()
    assert transform.network.updates == 0
    assert env.rollout(100, break_when_any_done=False)["next", "intrinsic_reward"].any()
    assert transform.network.updates > 0


def test_state_made_in_inference_mode_works_outside_it():
    transform = EpisodicCuriosityTransform(warmup=0)
    env = WalkEnv([40] * 16).append_transform(transform)
    with torch.inference_mode():
        env.rollout(70, break_when_any_done=False)
    data = env.rollout(70, break_when_any_done=False)
    assert transform.network.updates == 3
    assert not data["next", "reward"].requires_grad


def test_under_torch_compile():
    env = WalkEnv([5, 8]).append_transform(EpisodicCuriosityTransform.paper(create_fixed_network()))
    step = torch.compile(env.transform._step, backend="eager")
    env.transform._step = step
    assert_matches_reference(env.rollout(12, break_when_any_done=False))
