"""Imports and optional dependencies."""

import importlib.util
import subprocess
import sys

import pytest

from torchrl_ec.envs import make_env


def test_the_core_runs_without_any_extra():
    code = """
import sys
for name in "gymnasium vizdoom minigrid mujoco matplotlib PIL ray hydra tqdm tyro".split():
    sys.modules[name] = None
import torchrl_ec, torchrl_ec.baselines, torchrl_ec.envs
from torchrl.envs import PendulumEnv
curiosity = torchrl_ec.EpisodicCuriosityTransform(in_keys=["th", "thdot"], warmup=0)
assert PendulumEnv().append_transform(curiosity).rollout(200)["next", "intrinsic_reward"].any()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("module", "task", "extra"),
    [("vizdoom", "doom-dense", "examples"), ("mujoco", "ant-escape", "ant")],
)
def test_a_missing_extra_gives_its_install_command(monkeypatch, module, task, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert importlib.util.find_spec(module) is None
    with pytest.raises(ImportError, match=rf'pip install ".\[{extra}\]"'):
        make_env(task)


def test_importing_registers_no_global_hook():
    code = """
import os
from torch.optim.optimizer import _global_optimizer_post_hooks
hooks = []
os.register_at_fork = lambda **callbacks: hooks.extend(callbacks.values())
import torchrl_ec
hooks += _global_optimizer_post_hooks.values()
assert not [hook for hook in hooks if "torchrl_ec" in str(getattr(hook, "__module__", ""))]
"""
    subprocess.run([sys.executable, "-c", code], check=True)
