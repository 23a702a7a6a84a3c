"""Hydra configs, instantiated from YAML alone."""

from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate

import torchrl_ec.configs  # noqa: F401
from torchrl_ec import ReachabilityNetwork

DATA = Path(__file__).parent / "data"
NETWORK_PATH = DATA / "format_1" / "network.pt"


def compose_config(log_directory, *overrides):
    paths = [f"network.path='{NETWORK_PATH}'", f"trainer.logger.log_dir='{log_directory}'"]
    with initialize_config_dir(str(DATA), version_base="1.3"):
        return compose("ppo_trainer", [*paths, *overrides])


def test_a_network_that_is_named_twice_is_one_object_for_each_config(tmp_path):
    first, second = (compose_config(tmp_path, "curiosity.network=${network}") for _ in range(2))
    transform = instantiate(first.curiosity)
    assert instantiate(first.reachability_hook).network is transform.network
    assert instantiate(second.curiosity).network is not transform.network


@pytest.mark.parametrize("is_shared", [True, False], ids=["config_group", "plain_target"])
def test_the_hook_trains_the_network_that_the_transform_reads(tmp_path, is_shared):
    overrides = ["curiosity.network=${network}", "trainer.hooks=[${reachability_hook}]"]
    if not is_shared:
        node = f"{{_target_:torchrl_ec.ReachabilityNetwork.load,path:'{NETWORK_PATH}'}}"
        overrides += [
            f"+saved={node}",
            "curiosity.network=${saved}",
            "reachability_hook.loss=${saved}",
        ]
    trainer = instantiate(compose_config(tmp_path, *overrides).trainer)
    transform = trainer.collector.env.transform
    trainer.train()
    assert transform.network.updates > ReachabilityNetwork.load(NETWORK_PATH).updates


def test_the_trainer_logs_the_metrics_and_the_return_of_the_task(tmp_path):
    config = compose_config(tmp_path, "curiosity.warmup=0", "curiosity.task_reward_scale=0")
    trainer, rewards = instantiate(config.trainer), []
    trainer.register_op(
        "pre_steps_log", lambda batch: rewards.append(batch["next", "extrinsic_reward"].clone())
    )
    trainer.train()
    logged = {
        path.stem: float(path.read_text().splitlines()[0].split(",")[1])
        for path in (tmp_path / "run" / "scalars" / "curiosity").iterdir()
    }
    assert {"bonus", "insertion_rate", "memory_fill", "accuracy"} <= logged.keys()
    assert logged["task_return"] == pytest.approx(rewards[0][:1000].sum().item() / 5, rel=1e-4)
