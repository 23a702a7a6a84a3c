"""The learner's weights reach every worker, or the loss says that they are stale."""

import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import (
    WalkEnv,
    assert_matches_reference,
    create_fixed_network,
    create_paper_transform,
    isolate_network,
)
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.envs import ParallelEnv

from torchrl_ec import EpisodicCuriosityTransform, ReachabilityLoss, ReachabilityNetwork


class ArgmaxPolicy(nn.Linear):
    def forward(self, observation):
        return super().forward(observation).argmax(-1)


def create_policy():
    return TensorDictModule(ArgmaxPolicy(2, 2), ["observation"], ["action"])


def create_collector(kind, factory, policy, **options):
    if kind in ("spawn", "fork"):
        return Collector(ParallelEnv(2, factory, mp_start_method=kind), policy, frames_per_batch=60)
    if kind == "ray":
        from torchrl.collectors.distributed import RayCollector

        return RayCollector(
            [factory] * 2,
            policy,
            frames_per_batch=60,
            total_frames=10**6,
            sync=True,
            remote_configs={"num_cpus": 0},
            **options,
        )
    if kind == "sync":
        return MultiSyncCollector([factory] * 2, policy, frames_per_batch=60, **options)
    return MultiAsyncCollector([factory] * 2, policy, frames_per_batch=30, **options)


def check_weights_arrive(kind, *, remote=False):
    network, policy = ReachabilityNetwork.from_spec(WalkEnv().observation_spec), create_policy()
    loss, optimizer = (
        ReachabilityLoss(network),
        torch.optim.Adam(network.parameters(), 0.02, fused=True),
    )

    def factory():
        if remote:  # On another machine, the shared memory does not exist.
            network.link._name, network.link._block = "absent", None
        return WalkEnv(30).append_transform(create_paper_transform(network))

    if remote:
        policy.reachability = network
    collector = create_collector(kind, factory, policy)
    batches = iter(collector)
    for _ in range(2):
        old = next(batches).clone()
        for _ in range(3):
            loss(old)["loss_reachability"].backward()
            optimizer.step()
        loss(old)  # It publishes the last optimiser step.
        collector.update_policy_weights_()
        # Asynchronous workers have a batch under way already.
        new = list(itertools.islice(batches, 8 if kind == "async" else 1))[-1]
        for batch, fresh in ((old, False), (new, True)):
            expected = create_paper_transform(network).score(batch)["next", "reward"]
            assert torch.allclose(batch["next", "reward"], expected, atol=1e-5) == fresh
    collector.shutdown()


@pytest.mark.parametrize("kind", ["sync", "async", "spawn", "fork"])
def test_a_lambda_factory_follows_the_learner(kind):
    check_weights_arrive(kind)


def test_the_policy_carries_the_weights_to_other_machines():
    check_weights_arrive("sync", remote=True)


def test_workers_with_their_own_network_work_frozen_and_are_stale_to_a_learner():
    collector = create_collector(
        "sync", lambda: WalkEnv(30).append_transform(create_paper_transform()), create_policy()
    )
    batch = next(iter(collector)).clone()
    collector.shutdown()
    assert_matches_reference(batch)
    with pytest.raises(RuntimeError, match=r"stale.*lambda: make_env\(network\)"):
        ReachabilityLoss(create_fixed_network())(batch)


def check_self_training(kind):
    def factory():
        return WalkEnv([40] * 15).append_transform(EpisodicCuriosityTransform(warmup=1024))

    collector = create_collector(kind, factory, create_policy())
    bonus = [
        batch["next", "intrinsic_reward"].any().item() for batch in itertools.islice(collector, 160)
    ]
    collector.shutdown()
    assert not any(bonus[:20]) and any(bonus[-20:])


def test_each_worker_can_train_its_own():
    check_self_training("sync")


def check_postproc(kind):
    """The learner's bonus equals that of the same transform inside each worker."""

    def factory():
        transform = create_paper_transform(out_keys=["expected", "task"])
        return WalkEnv([23, 31, 47], seed=os.getpid()).append_transform(transform)

    collector = create_collector(kind, factory, create_policy(), postproc=create_paper_transform())
    for batch in itertools.islice(collector, 12):
        assert batch["next", "expected"].any()
        torch.testing.assert_close(batch["next", "intrinsic_reward"], batch["next", "expected"])
    collector.shutdown()


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_postproc_continues_the_episodes_of_each_worker(kind):
    check_postproc(kind)


def test_a_self_training_worker_restores_its_state():
    def factory():
        return WalkEnv([40] * 16).append_transform(EpisodicCuriosityTransform(warmup=0))

    collector = MultiSyncCollector([factory], create_policy(), frames_per_batch=2048)
    batches, key = iter(collector), "pipeline.scorer.network.updates"
    next(batches)
    state = collector.state_dict()
    next(batches)
    assert (
        collector.state_dict()["worker0"]["env_state_dict"][key]
        > state["worker0"]["env_state_dict"][key]
        > 0
    )
    collector.load_state_dict(state)
    torch.testing.assert_close(
        collector.state_dict()["worker0"]["env_state_dict"], state["worker0"]["env_state_dict"]
    )
    collector.shutdown()


def report_loaded_offset(network, state, queue):
    network.load_state_dict(state)
    WalkEnv().append_transform(create_paper_transform(network)).rollout(3)
    queue.put(network.comparator.offset.item())


def test_weights_that_a_child_process_loads_are_preserved():
    network, context = create_fixed_network(), multiprocessing.get_context("fork")
    state, queue = {**network.state_dict(), "comparator.offset": torch.tensor(9.0)}, context.Queue()
    process = context.Process(target=report_loaded_offset, args=(network, state, queue))
    process.start()
    assert queue.get(timeout=60) == 9 and network.comparator.offset == 3
    process.join()


@pytest.mark.ray
def test_ray():
    with tempfile.TemporaryDirectory() as directory:
        paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
        command = isolate_network([sys.executable, __file__], directory)
        subprocess.run(command, check=True, timeout=240, env={**os.environ, "PYTHONPATH": paths})


if __name__ == "__main__":
    import ray

    ray.init(
        include_dashboard=False,
        runtime_env={"env_vars": {"PYTHONPATH": os.environ["PYTHONPATH"]}},
    )
    check_weights_arrive("ray")
    check_weights_arrive("ray", remote=True)
    check_self_training("ray")
    check_postproc("ray")
    ray.shutdown()
