"""The loss, and the trainer around it."""

import itertools

import pytest
import torch
from helpers import WalkEnv
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler
from torchrl.envs import RenameTransform
from torchrl.modules import ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.trainers.algorithms import PPOTrainer

from torchrl_ec import (
    DistanceComparator,
    EpisodicCuriosityTransform,
    ReachabilityLoss,
    ReachabilityNetwork,
    ReachabilityTrainer,
)
from torchrl_ec.envs import make_env


class LabelledEnv(WalkEnv):
    """Each observation is a number of its own for the episode, and the step within it."""

    def _restart(self, mask):
        super()._restart(mask)
        self.position = self.position.masked_scatter(mask.unsqueeze(-1), 1e3 * self._sample_noise())

    def _create_output(self, observation):
        steps = self.steps.float().where(observation[..., 0].isfinite(), torch.nan)
        return super()._create_output(torch.stack([observation[..., 0], steps], -1))

    def _step(self, tensordict):
        self._sample_noise = lambda: torch.zeros_like(self.position)
        output = super()._step(tensordict)
        del self._sample_noise
        return output


class Spy(nn.Module):
    """Records the pairs that it is asked about, and the label that each is pushed towards."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))
        self.pairs = []

    def forward(self, a, b):
        logits = self.weight.expand(len(a)) + 0
        if logits.requires_grad:
            logits.register_hook(lambda gradient: self.pairs.append((a, b, gradient < 0)))
        return logits

    def check(self, k, far):
        a, b, near = map(torch.cat, zip(*self.pairs, strict=True))
        apart = (a[:, 1] - b[:, 1]).abs()
        assert a[:, 0].equal(b[:, 0])
        assert set(apart[near].tolist()) == set(range(1, k + 1))
        assert apart[~near].min() == far + 1


def collect_batches(env, steps, count, **options):
    frames = steps * env.batch_size.numel()
    return list(itertools.islice(Collector(env, frames_per_batch=frames, **options), count))


def create_labelled_env():
    return LabelledEnv([33, 41, 57, 90], last_frame=torch.nan)


def sample_slices():
    sampler = SliceSampler(num_slices=4, traj_key=("collector", "traj_ids"), strict_length=False)
    buffer = ReplayBuffer(storage=LazyTensorStorage(400), sampler=sampler)
    buffer.extend(collect_batches(create_labelled_env(), 100, 1)[0].reshape(-1))
    return buffer.sample(120)


LAYOUTS = {
    "batch": lambda: collect_batches(create_labelled_env(), 100, 1)[0],
    "flattened": lambda: collect_batches(create_labelled_env(), 100, 1)[0].reshape(-1),
    "compact": lambda: (
        collect_batches(create_labelled_env(), 100, 1)[0]
        .reshape(-1)
        .exclude(("next", "observation"))
    ),
    "time first": lambda: collect_batches(create_labelled_env(), 100, 1)[0].permute(1, 0),
    "padded": lambda: collect_batches(create_labelled_env(), 100, 1, split_trajs=True)[0],
    "rollout": lambda: create_labelled_env().rollout(100, break_when_any_done=False).reshape(-1),
    "partial steps": lambda: create_labelled_env().rollout(
        100, break_when_any_done=False, break_when_all_done=True
    ),
    "slices": sample_slices,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pairs_are_near_or_far_within_one_episode(layout):
    spy, batch = Spy(), LAYOUTS[layout]()
    loss = ReachabilityLoss(ReachabilityNetwork(nn.Identity(), spy), k=3, gap=4)
    for _ in range(5):
        loss(batch)["loss_reachability"].backward()
    spy.check(3, 12)


@pytest.mark.parametrize("flatten", [False, True])
def test_the_trainer_joins_short_batches_and_wraps_around(flatten):
    spy = Spy()
    loss = ReachabilityLoss(ReachabilityNetwork(nn.Identity(), spy), k=5)
    trainer = ReachabilityTrainer(loss, warmup=0, history=501, frames_per_update=64)
    # A second collector uses the same trajectory ids again.
    for seed in (0, 1):
        for batch in collect_batches(LabelledEnv([33, 41, 57, 90], seed=seed), 8, 40):
            trainer.update(batch.reshape(-1) if flatten else batch)
    spy.check(5, 25)


def test_self_training_pairs_stay_within_one_episode():
    spy, transform = Spy(), EpisodicCuriosityTransform(warmup=0, history=777, k=3)
    env = create_labelled_env().append_transform(transform)
    transform.scorer.trainer.loss.network = ReachabilityNetwork(nn.Identity(), spy)
    collect_batches(env, 300, 4, max_frames_per_traj=50)
    spy.check(3, 15)


def test_agents_are_separate_streams():
    batch = WalkEnv([40, 40], agents=3).rollout(40)
    for key in (("agents", "observation"), ("next", "agents", "observation")):
        batch[key] = batch[key] * 1e-3 + 100 * torch.arange(3.0).view(3, 1)
    network = ReachabilityNetwork(nn.Identity(), DistanceComparator())
    # Within an agent all looks near, so exactly the far half is wrong.
    assert ReachabilityLoss(network, k=3)(batch)["accuracy"] == pytest.approx(0.5)


@pytest.mark.parametrize("comparator", ["distance", "mlp"])
def test_pre_training_generalises_and_survives_a_file(comparator, tmp_path):
    env = WalkEnv([64] * 8)
    network = ReachabilityNetwork.from_spec(env.observation_spec, comparator=comparator)
    trainer = ReachabilityTrainer(ReachabilityLoss(network, continuity=0), warmup=0)
    trainer.update(env.rollout(256, break_when_any_done=False))
    trainer.train(80)
    network.save(tmp_path / "network.pt")
    loss = ReachabilityLoss(ReachabilityNetwork.load(tmp_path / "network.pt"), frames=2048).eval()
    assert loss(env.rollout(64))["accuracy"] > 0.8
    assert loss.network.updates == network.updates


def create_loss(**options):
    return ReachabilityLoss(
        ReachabilityNetwork.from_spec(WalkEnv().observation_spec, seed=1), **options
    )


@pytest.mark.parametrize(("length", "k"), [(1, None), (2, None), (20, 5)])
def test_no_valid_pair_gives_a_zero_loss(length, k):
    output = create_loss(k=k)(WalkEnv([length] * 2).rollout(20, break_when_any_done=False))
    output["loss_reachability"].backward()
    assert output["loss_reachability"] == 0 and output["accuracy"] == 0.5


@pytest.mark.parametrize("drop", [(), ("collector",), (("next", "observation"),)])
def test_shuffled_samples_are_rejected(drop):
    batch = collect_batches(WalkEnv([40] * 4), 50, 1)[0].reshape(-1).exclude(*drop)
    with pytest.raises(ValueError, match="shuffled"):
        create_loss()(batch[torch.randperm(200)])


def test_reduction():
    batch = WalkEnv([40] * 4).rollout(40)
    none, mean, total = (
        create_loss(reduction=r)(batch)["loss_reachability"] for r in ("none", "mean", "sum")
    )
    assert none.shape == (16,)
    torch.testing.assert_close((none.mean(), none.sum()), (mean, total))


def test_set_keys():
    env = WalkEnv(40).append_transform(RenameTransform(["observation"], [("a", "b")]))
    loss = create_loss()
    with pytest.raises(KeyError, match=r"\('a', 'b'\)"):
        loss(env.rollout(40))
    loss.set_keys(observation=("a", "b"))
    assert loss(env.rollout(40))["loss_reachability"] > 0


def test_reset_parameters_recursive():
    loss = create_loss()
    before = loss.network.encoder.first.weight.clone()
    loss.reset_parameters_recursive()
    assert not loss.network.encoder.first.weight.equal(before)


def test_hook_in_ppo_trainer(tmp_path):
    def build():
        env = make_env("CartPole-v1", 8)
        network = ReachabilityNetwork.from_spec(env.observation_spec)
        module = TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"])
        actor = ProbabilisticActor(
            module,
            ["logits"],
            distribution_class=torch.distributions.Categorical,
            return_log_prob=True,
        )
        loss = ClipPPOLoss(actor, ValueOperator(nn.Linear(4, 1)))
        env = env.append_transform(EpisodicCuriosityTransform(network))
        trainer = PPOTrainer(
            collector=Collector(env, actor, frames_per_batch=1024, total_frames=3072),
            total_frames=3072,
            frame_skip=1,
            optim_steps_per_batch=1,
            num_epochs=1,
            loss_module=loss,
            optimizer=torch.optim.Adam(loss.parameters()),
            progress_bar=False,
        )
        hook = ReachabilityTrainer(network, warmup=1024)
        hook.register(trainer)
        return trainer, hook

    trainer, hook = build()
    states = []
    trainer.register_op("post_steps", lambda: states.append(trainer.state_dict()))
    trainer.train()
    assert hook.network.ready and hook.metrics["held_out_accuracy"] > 0.6
    other, restored = build()
    other.load_state_dict(states[-1])
    torch.testing.assert_close(
        restored.optimizer.state_dict()["state"], hook.optimizer.state_dict()["state"]
    )
