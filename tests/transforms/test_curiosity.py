"""The tests that TorchRL asks of every transform, then observations, state and bad input."""

import io
import itertools
import random

import numpy as np
import pytest
import torch
from helpers import (
    ReplayEnv,
    WalkEnv,
    assert_matches_reference,
    create_fixed_network,
    create_paper_transform,
    create_trajectory,
)
from tensordict import NonTensorData, TensorDict
from torch import nn
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Collector
from torchrl.data import Categorical, LazyTensorStorage, NonTensor, ReplayBuffer, SliceSampler
from torchrl.envs import (
    Compose,
    EnvCreator,
    GymEnv,
    ParallelEnv,
    RenameTransform,
    SerialEnv,
    StepCounter,
)
from torchrl.envs.utils import check_env_specs
from torchrl.record import CSVLogger, TensorboardLogger

from torchrl_ec import EpisodicCuriosityTransform, ReachabilityNetwork


def create_transform(given):
    return create_paper_transform() if given else EpisodicCuriosityTransform(warmup=0)


def train_transform(steps=150, **options):
    transform = EpisodicCuriosityTransform(warmup=1024, **options)
    env = WalkEnv([40] * 16).append_transform(transform)
    return (
        transform,
        env,
        env.rollout(
            steps, lambda td: td.set("action", env.action_spec.zero()), break_when_any_done=False
        ),
    )


@pytest.mark.parametrize("given", [True, False])
class TestEpisodicCuriosityTransform:
    def test_single_trans_env_check(self, given):
        env = GymEnv("CartPole-v1").append_transform(create_transform(given))
        check_env_specs(env)
        assert env.reward_key == "reward"

    def test_serial_trans_env_check(self, given):
        check_env_specs(
            SerialEnv(2, EnvCreator(lambda: WalkEnv().append_transform(create_transform(given))))
        )

    def test_parallel_trans_env_check(self, given):
        env = ParallelEnv(
            2, lambda: WalkEnv().append_transform(create_transform(given)), mp_start_method="fork"
        )
        check_env_specs(env)
        env.close()

    def test_trans_serial_env_check(self, given):
        check_env_specs(SerialEnv(2, WalkEnv).append_transform(create_transform(given)))

    def test_trans_parallel_env_check(self, given):
        env = ParallelEnv(2, WalkEnv, mp_start_method="fork").append_transform(
            create_transform(given)
        )
        check_env_specs(env)
        env.close()

    def test_transform_no_env(self, given):
        data = WalkEnv([9, 20]).rollout(30, break_when_any_done=False)
        assert create_transform(given)(data)["next", "intrinsic_reward"].any()
        assert data["next", "reward"].eq(-1).all()
        with pytest.raises(KeyError, match="'next'"):
            create_transform(given)(data["next"])

    def test_transform_compose(self, given):
        data = WalkEnv([9, 20]).rollout(30, break_when_any_done=False)
        assert Compose(create_transform(given))(data)["next", "reward"].equal(
            create_transform(given)(data)["next", "reward"]
        )

    def test_transform_env(self, given):
        data = (
            WalkEnv([9, 20])
            .append_transform(create_transform(given))
            .rollout(30, break_when_any_done=False)
        )
        assert data["next", "intrinsic_reward"].any()
        assert data["next", "reward"].equal(create_transform(given)(data)["next", "reward"])

    def test_transform_model(self, given):
        model = nn.Sequential(create_transform(given), nn.Identity())
        assert model(WalkEnv().rollout(30))["next", "intrinsic_reward"].any()

    def test_transform_rb(self, given):
        data = next(iter(Collector(WalkEnv(20), frames_per_batch=200)))
        sampler = SliceSampler(slice_len=20, traj_key=("collector", "traj_ids"))
        slices, shuffled = (
            ReplayBuffer(
                storage=LazyTensorStorage(200), sampler=s, transform=create_transform(given)
            )
            for s in (sampler, None)
        )
        slices.extend(data)
        sample = slices.sample(60)
        for episode in sample.reshape(3, 20):
            assert create_transform(given)(episode)["next", "reward"].equal(
                episode["next", "reward"]
            )
        shuffled.extend(data)
        with pytest.raises(ValueError, match="shuffled"):
            shuffled.sample(60)

    def test_transform_inverse(self, given):
        data = TensorDict(action=torch.ones(1))
        assert create_transform(given).inv(data).to_dict() == data.to_dict()

    def test_nested_key(self, given):
        env = WalkEnv().append_transform(RenameTransform(["observation"], [("sensors", "place")]))
        data = env.append_transform(create_transform(given)).rollout(20)
        expected = WalkEnv().append_transform(create_transform(given)).rollout(20)
        assert data["next", "reward"].equal(expected["next", "reward"])

    @pytest.mark.gpu
    @pytest.mark.parametrize("env_device", ["cpu", "cuda"])
    def test_cuda(self, given, env_device):
        transform = (
            create_paper_transform(create_fixed_network().cuda())
            if given
            else EpisodicCuriosityTransform(warmup=0, device="cuda")
        )
        env = SerialEnv(4, WalkEnv, device=env_device).append_transform(transform)
        assert env.rollout(300, break_when_any_done=False)["next", "intrinsic_reward"].any()
        assert next(transform.network.parameters()).is_cuda


def create_loop(shape, scale=1.0, offset=0.0, dtype=torch.float32):
    """97 frames along a closed loop."""
    angle = torch.arange(97, dtype=torch.float64).view(-1, *[1] * len(shape)) * 2 * torch.pi / 97
    return (offset + scale * (1 + torch.sin(angle + 6.3 * torch.rand(shape))) / 2).to(dtype)


OBSERVATIONS = {
    "uint8, channels first": lambda: {"pixels": create_loop((3, 30, 40), 255, dtype=torch.uint8)},
    "float, channels last": lambda: {"pixels": create_loop((64, 64, 3))},
    "grey": lambda: {"pixels": create_loop((20, 24), 255, dtype=torch.uint8)},
    "stacked": lambda: {"pixels": create_loop((4, 3, 16, 16))},
    "category codes": lambda: {"observation": create_loop((7, 7, 3), 8, dtype=torch.uint8)},
    "tiny vector": lambda: {"observation": create_loop((4,), 1e-6)},
    "huge vector": lambda: {"observation": create_loop((4,), 1e7)},
    "float64 far from zero": lambda: {"state": create_loop((4,), 1, 1e10, torch.float64)},
    "discrete": lambda: {
        "observation": torch.arange(97),
        "specs": {"observation": Categorical(97)},
    },
    "two keys": lambda: {"pixels": create_loop((3, 8, 8)), "observation": create_loop((2,))},
}


@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_it_learns_any_observation_in_an_endless_episode(kind):
    keys = ["pixels", "observation"] if kind == "two keys" else None
    transform = EpisodicCuriosityTransform(in_keys=keys, warmup=2048)
    env = ReplayEnv(**OBSERVATIONS[kind]())
    lap = env.rollout(97)
    batch = torch.cat([lap] * 8)
    bonuses = [transform.build(env)(batch)["next", "intrinsic_reward"] for _ in range(5)]
    assert not torch.cat(bonuses[:3]).any()
    assert transform.health()["held_out_accuracy"] > (0.6 if kind == "discrete" else 0.7)
    bonus = env.append_transform(transform).rollout(2 * 97)["next", "intrinsic_reward"].view(2, 97)
    # The scale is 0.01, so the second lap gets at least one standard deviation less.
    assert bonus[0].mean() > bonus[1, 16:].mean() + 0.01


def test_it_learns_from_episodes_of_ten_steps():
    transform = EpisodicCuriosityTransform(warmup=2048)
    data = WalkEnv([10] * 16).append_transform(transform).rollout(300, break_when_any_done=False)
    assert data["next", "intrinsic_reward"][:, -50:].any()


def test_noise_alone_never_ends_the_warm_up():
    transform = EpisodicCuriosityTransform(warmup=1024)
    with pytest.warns(UserWarning, match="chance level"):
        for _ in range(40):
            assert not transform(create_trajectory(torch.randn(1025, 4)))["next", "reward"].any()
    assert transform.network.updates > 0


def test_text_and_metadata_are_not_observations():
    class Mission(WalkEnv):
        def _create_output(self, observation):
            return super()._create_output(observation).set("mission", NonTensorData("go"))

    env = Mission()
    env.observation_spec = env.observation_spec.clone().set("mission", NonTensor(example_data="go"))
    env = env.append_transform(RenameTransform(["observation"], ["place"]))
    transform = EpisodicCuriosityTransform()
    env.append_transform(StepCounter()).append_transform(transform).rollout(3)
    assert transform.in_keys == ["place"]


def test_an_observation_may_be_a_strided_view():
    frames = torch.randn(9, 5)
    strided, dense = (
        ReplayEnv(observation=x).append_transform(create_paper_transform()).rollout(8)
        for x in (frames[:, ::2], frames[:, ::2].contiguous())
    )
    assert strided["next", "reward"].equal(dense["next", "reward"])


def test_other_keys_can_be_written():
    data = (
        WalkEnv()
        .append_transform(create_paper_transform(out_keys=["bonus", ("raw", "reward")]))
        .rollout(9)["next"]
    )
    assert data["reward"].equal(data["bonus"] + data["raw", "reward"])


def test_attaching_leaves_a_given_network_as_it_is():
    network = ReachabilityNetwork.from_spec(WalkEnv().observation_spec, comparator="mlp").train()
    before = {name: value.clone() for name, value in network.state_dict().items()}
    env = WalkEnv([9, 9]).append_transform(create_paper_transform(network))
    env.rollout(9)
    env.transform.to("meta")
    assert all(module.training for module in network.modules())
    torch.testing.assert_close(network.state_dict(), before)


@pytest.mark.parametrize("attached", [True, False])
@pytest.mark.parametrize("through", ["torch.save", "checkpoint"])
def test_state_dict_round_trip(attached, through, tmp_path):
    original, _, data = train_transform()
    restored = EpisodicCuriosityTransform(warmup=1024, seed=5)
    env = WalkEnv([40] * 16).append_transform(restored) if attached else None
    if through == "checkpoint":
        Checkpoint(transform=original).save(tmp_path / "saved")
        Checkpoint(transform=restored).load(tmp_path / "saved")
    else:
        torch.save(original.state_dict(), file := io.BytesIO())
        restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    key = ("next", "intrinsic_reward")
    assert original.score(data)[key].any() and restored.score(data)[key].equal(
        original.score(data)[key]
    )
    adam = [t.scorer.optimizer.state_dict()["state"] for t in (original, restored)]
    torch.testing.assert_close(*adam)
    env = env or WalkEnv([40] * 16).append_transform(restored)
    assert env.rollout(100, break_when_any_done=False)[key][:, :20].any()
    assert restored.network.updates > original.network.updates


def test_a_restored_collector_starts_with_empty_memories():
    old, new = (
        Collector(WalkEnv([50, 50]).append_transform(create_paper_transform()), frames_per_batch=40)
        for _ in "ab"
    )
    next(iter(old))
    new.load_state_dict(old.state_dict(), strict=False)
    assert_matches_reference(next(iter(new)))


def test_the_seed_fixes_the_run_and_global_generators_are_untouched():
    def get_rng_states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = get_rng_states()
    rewards = [train_transform(seed=seed, capacity=3)[2]["next", "reward"] for seed in (1, 1, 2)]
    assert get_rng_states() == before
    assert rewards[0].equal(rewards[1]) and not rewards[0].equal(rewards[2])


def test_health_goes_to_any_logger(tmp_path):
    transform, env, _ = train_transform()
    transform.health()
    bonus = env.rollout(30)["next", "intrinsic_reward"]
    metrics = transform.health()
    assert metrics["bonus"] == pytest.approx(bonus.abs().mean().item())
    assert metrics["insertion_rate"] == metrics["ready"] == 1 and metrics["scale"] == pytest.approx(
        0.1
    )
    assert metrics["memory_fill"] == pytest.approx((31 + 17) / 80)
    assert metrics["task_reward"] == 1 and metrics["held_out_accuracy"] > 0.6
    for logger in (CSVLogger("csv", tmp_path), TensorboardLogger("tb", tmp_path)):
        transform.log_health(logger, 7)
    assert (tmp_path / "csv/scalars/curiosity/memory_fill.csv").read_text().startswith("7,")
    assert any((tmp_path / "tb").iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"similarity": {"aggregation": "mean"}},
            "aggregation must be one of 'percentile', 'max', 'nth_largest'",
        ),
        ({"similarity": {"replacement": "lru"}}, "replacement must be one of 'random', 'fifo'"),
        ({"capacity": 0}, "capacity"),
        ({"capacity": 2.5}, "capacity"),
        ({"alpha": float("nan")}, "alpha"),
        ({"similarity": {"novelty_threshold": 2}}, r"novelty_threshold .*\[0, 1\]"),
        ({"warmup": -1}, "warmup"),
        ({"out_keys": ["a", "b", "c"]}, "out_keys"),
        ({"lifelong": "rnd"}, "lifelong"),
    ],
)
def test_bad_options_are_rejected_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        EpisodicCuriosityTransform(**options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"in_keys": ["image"]}, KeyError, r"'image'.*\['observation'\]"),
        ({"reward_key": "score"}, KeyError, r"reward_key among \['reward'\]"),
        ({"out_keys": ["reward"]}, ValueError, "other out_keys"),
        ({"capacity": 10**13}, MemoryError, "Lower `capacity`"),
        ({"history": 10**14}, MemoryError, "Lower `history`"),
    ],
)
def test_options_that_do_not_fit_the_env_fail_at_reset(options, error, message):
    with pytest.raises(error, match=message):
        WalkEnv().append_transform(EpisodicCuriosityTransform(**options)).reset()


def test_an_ambiguous_observation_is_rejected():
    env = ReplayEnv(pixels=create_loop((3, 8, 8)), observation=create_loop((2,)))
    with pytest.raises(ValueError, match=r"ambiguous.*'pixels', 'observation'.*in_keys"):
        env.append_transform(EpisodicCuriosityTransform()).reset()


@pytest.mark.parametrize(("value", "time"), [*itertools.product([torch.nan, torch.inf], [0, 3])])
def test_an_observation_that_is_not_finite_is_rejected(value, time):
    frames = create_loop((2,))
    frames[time, 1] = value
    with pytest.raises(ValueError, match="not finite"):
        ReplayEnv(observation=frames).append_transform(EpisodicCuriosityTransform()).rollout(5)


def test_a_network_for_another_env_is_rejected():
    network = ReachabilityNetwork.from_spec(GymEnv("CartPole-v1").observation_spec)
    with pytest.raises(ValueError, match=r"shape \(4,\), got \(2,\)"):
        WalkEnv().append_transform(EpisodicCuriosityTransform(network)).reset()
    with pytest.raises(TypeError, match="ReachabilityNetwork"):
        EpisodicCuriosityTransform(nn.Linear(2, 2))
