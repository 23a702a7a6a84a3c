"""The transform as a module: learner-side training, options, copies and custom scorers."""

import copy
import io

import pytest
import torch
from helpers import WalkEnv, create_fixed_network, create_paper_transform
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import SerialEnv

from torchrl_ec import EpisodicCuriosityTransform, IntrinsicRewardTransform, Scorer, Scores

BONUS_KEY = ("next", "intrinsic_reward")


def collect_steps(env, step_count):
    return env.rollout(step_count, break_when_any_done=False)


def train_in_learner(transform, frame_count=4096):
    env = WalkEnv([50] * 16)
    *_, batch = Collector(env, frames_per_batch=1024, total_frames=frame_count, postproc=transform)
    return batch


def test_a_postproc_trains_itself():
    transform = EpisodicCuriosityTransform(warmup=2048)
    assert train_in_learner(transform)[BONUS_KEY].any()
    metrics = transform.health()
    assert metrics["held_out_accuracy"] > 0.6 and metrics["insertion_rate"] > 0
    assert transform.network.in_keys == ["observation"]


def test_a_batch_that_was_scored_live_is_not_trained_on_twice():
    transform = EpisodicCuriosityTransform(warmup=0)
    batch = collect_steps(WalkEnv([50] * 16).append_transform(transform), 128)
    updates = int(transform.network.updates)
    transform(batch)
    assert transform.network.updates == updates > 0


@pytest.mark.parametrize("scale", [1e-4, 1e4])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_pretrained_encoder_works_at_any_scale_and_keeps_its_statistics(scale, is_frozen):
    encoder = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8))
    encoder(torch.randn(64, 2) + 1)
    encoder[1].weight.data.fill_(scale)
    expected = copy.deepcopy(dict(encoder.named_buffers()))
    encoder.requires_grad_(not is_frozen)
    transform = EpisodicCuriosityTransform(encoder=encoder, warmup=2048)
    batch = train_in_learner(transform, 6144)
    assert 0.05 < batch[BONUS_KEY].gt(0).float().mean() < 0.7
    assert transform.health()["held_out_accuracy"] > 0.7
    assert transform.network.encoder is encoder
    torch.testing.assert_close(dict(encoder.named_buffers()), expected)

    other = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8)).requires_grad_(not is_frozen)
    restored = EpisodicCuriosityTransform(encoder=other)
    restored.load_state_dict(transform.state_dict())
    assert restored.score(batch)[BONUS_KEY].equal(transform.score(batch)[BONUS_KEY])


def test_parameters_and_freezing():
    transform = EpisodicCuriosityTransform(warmup=0)
    env = WalkEnv([50] * 16).append_transform(transform)
    assert {*transform.parameters()} == {*transform.network.parameters()} != set()
    collect_steps(env, 140)
    expected = copy.deepcopy(transform.requires_grad_(False).network.state_dict())
    assert collect_steps(env, 140)[BONUS_KEY].any()
    torch.testing.assert_close(transform.network.state_dict(), expected)
    transform.requires_grad_(True)
    collect_steps(env, 70)
    assert transform.network.updates > expected["updates"]


def save_and_load(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, save_and_load])
def test_a_copy_has_the_same_state_and_is_independent(duplicate):
    original = EpisodicCuriosityTransform(warmup=0)
    train_in_learner(original, 2048)
    expected, other = copy.deepcopy(original.state_dict()), duplicate(original)
    assert all(isinstance(value, torch.Tensor) for value in expected.values())
    torch.testing.assert_close(other.state_dict(), expected)
    train_in_learner(other, 2048)
    assert other.network.updates > original.network.updates
    torch.testing.assert_close(original.state_dict(), expected)


def test_to_converts_a_self_trained_network_and_its_optimiser():
    transform = EpisodicCuriosityTransform(warmup=0)
    train_in_learner(transform, 2048)
    updates = int(transform.double().network.updates)
    assert (
        train_in_learner(transform, 2048)[BONUS_KEY].any() and transform.network.updates > updates
    )


def test_a_state_restores_its_in_keys():
    batch = WalkEnv([50] * 4).rollout(50)
    batch.update({"goal": batch["observation"], "next": {"goal": batch["next", "observation"]}})
    original, restored = EpisodicCuriosityTransform(in_keys=["goal"]), EpisodicCuriosityTransform()
    original(batch)
    restored.load_state_dict(original.state_dict())
    assert restored.in_keys == ["goal"]
    with pytest.raises(ValueError, match=r"trained on in_keys=\['goal'\]"):
        EpisodicCuriosityTransform(in_keys=["observation"]).load_state_dict(original.state_dict())


@pytest.mark.parametrize(("name", "value"), [("alpha", 1e-5), ("task_reward_scale", 2.0)])
def test_an_assigned_option_takes_effect_and_is_validated(name, value):
    batch = WalkEnv([50] * 4).rollout(50).set(("next", "reward"), torch.full((4, 50, 1), 0.01))
    default, assigned = (EpisodicCuriosityTransform(create_fixed_network()) for _ in range(2))
    setattr(assigned, name, value)
    expected = EpisodicCuriosityTransform(create_fixed_network(), **{name: value})(batch)
    assert assigned(batch)["next", "reward"].equal(expected["next", "reward"])
    assert not default(batch)["next", "reward"].equal(expected["next", "reward"])
    with pytest.raises(ValueError, match=name):
        setattr(assigned, name, float("nan"))


@pytest.mark.parametrize(
    "name", ["capacity", "warmup", "network", "in_keys", "device", "k", "beta"]
)
def test_other_options_are_read_only(name):
    transform = EpisodicCuriosityTransform()
    WalkEnv().append_transform(transform).reset()
    with pytest.raises(AttributeError, match=f"{name} is read-only"):
        setattr(transform, name, create_fixed_network())


@pytest.mark.parametrize("context", [torch.inference_mode(), torch.autocast("cpu")])
def test_the_callers_autograd_mode_does_not_affect_the_bonus(context):
    def collect_bonus():
        transform = EpisodicCuriosityTransform(warmup=0, seed=1)
        live = collect_steps(WalkEnv([50] * 16).append_transform(transform), 140)
        learner = EpisodicCuriosityTransform(warmup=0, seed=1)
        return live[BONUS_KEY], [learner(batch)[BONUS_KEY] for batch in live.split(70, 1)]

    expected = collect_bonus()
    with context:
        torch.testing.assert_close(collect_bonus(), expected)


def test_evaluation_keeps_the_memory_and_notices_resets():
    transform = create_paper_transform()
    env = WalkEnv([99, 21]).append_transform(transform)
    state = env.step_mdp(env.rollout(20)[:, -1])
    sizes = transform.memory.size
    with transform.evaluating():
        state = env.step_and_maybe_reset(env.rand_action(state))[1]
    assert sizes.min() > 1 and transform.memory.size.equal(sizes)
    bonus = env.rand_step(state)[BONUS_KEY]
    assert bonus[0] != 0 and bonus[1] == 0 and transform.memory.size[1] == 1


def test_the_evaluation_flag_of_a_clone_is_its_own():
    original = create_paper_transform()
    training_env, clone = WalkEnv().append_transform(original), original.clone()
    clone.evaluation = True
    assert not WalkEnv().append_transform(clone).rollout(9)[BONUS_KEY].any()
    assert training_env.rollout(9)[BONUS_KEY].any()


def test_a_transform_of_which_only_copies_run_reports_that():
    original = create_paper_transform()
    SerialEnv(2, lambda: WalkEnv().append_transform(copy.deepcopy(original))).rollout(3)
    with pytest.warns(UserWarning, match="copies.*evaluation has no effect"):
        original.evaluation = True
    with pytest.warns(UserWarning, match="copies.*metrics"):
        original.health()
    with pytest.warns(UserWarning, match="copies.*none of their weights"):
        original.state_dict()


class ActionScorer(Scorer):
    """Learns the mean action, and rewards the action itself."""

    def build(self, observation_specs, action_spec):
        self.mean = nn.Parameter(torch.zeros(action_spec.n))
        self.optimizer = torch.optim.Adam(self.parameters(), 0.1)

    def score_segment(self, segment, state):
        return Scores(segment.actions, metrics={"action": segment.actions})

    def train_on_segment(self, segment, state):
        (self.mean - segment.actions.float().mean()).square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


@pytest.mark.parametrize("is_live", [False, True])
def test_a_custom_scorer_gets_actions_metrics_and_checkpoints(is_live):
    transform, env = IntrinsicRewardTransform(ActionScorer(), alpha=1), WalkEnv([7, 11], agents=2)
    batch = collect_steps(env.append_transform(transform) if is_live else env, 30)
    batch = batch if is_live else transform(batch)
    is_scored = ~batch["next", "done"][..., 0]
    bonus = batch["next", "agents", "intrinsic_reward"][..., 0]
    assert bonus.equal((batch["action"] * is_scored).unsqueeze(-1).expand_as(bonus).float())
    assert transform.health()["action"] == pytest.approx(bonus[is_scored].mean().item())
    restored = IntrinsicRewardTransform(ActionScorer())
    restored.load_state_dict(transform.state_dict())
    assert restored.scorer.mean.all() and restored.scorer.optimizer.state
    torch.testing.assert_close(restored.state_dict(), {**transform.state_dict()})


@pytest.mark.parametrize(
    ("bonus", "message"), [(torch.ones(1), r"\[streams, time\]"), (torch.nan, "not finite")]
)
def test_an_invalid_bonus_is_rejected(bonus, message):
    class InvalidScorer(Scorer):
        def score_segment(self, segment, state):
            return Scores(bonus if torch.is_tensor(bonus) else segment.is_valid * bonus)

    with pytest.raises(ValueError, match=message):
        WalkEnv().append_transform(IntrinsicRewardTransform(InvalidScorer())).rollout(3)
