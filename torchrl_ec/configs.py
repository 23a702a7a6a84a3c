"""Structured configs, so that TorchRL's Hydra configs can name the transform and the hooks.

Importing this module registers ``transform/episodic_curiosity``, ``network/reachability``,
``hook/reachability`` and ``hook/intrinsic_reward``. It needs the ``hydra`` extra.
"""

from __future__ import annotations

import dataclasses
import inspect
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from torchrl_ec._checks import require_module

require_module("hydra", "hydra")

from hydra.core.config_store import ConfigStore  # noqa: E402
from omegaconf import MISSING, OmegaConf  # noqa: E402
from torchrl.trainers.algorithms.configs.common import ConfigBase  # noqa: E402
from torchrl.trainers.algorithms.configs.hooks import HookConfig  # noqa: E402
from torchrl.trainers.algorithms.configs.transforms import TransformConfig  # noqa: E402

from torchrl_ec import (  # noqa: E402
    EpisodicCuriosityTransform,
    IntrinsicRewardHook,
    ReachabilityNetwork,
    ReachabilityTrainer,
)

_networks = weakref.WeakValueDictionary[tuple[str, str], ReachabilityNetwork]()
# The cache belongs to the root config, so each composed config has its own id.
OmegaConf.register_new_resolver(
    "torchrl_ec.config_id", lambda: uuid.uuid4().hex, use_cache=True, replace=True
)


def load_shared_network(
    path: str, into: ReachabilityNetwork | None = None, config_id: str = "${torchrl_ec.config_id:}"
) -> ReachabilityNetwork:
    """Loads a network once for each config, although Hydra instantiates a node for each use."""
    key = config_id, str(path)
    return _networks.get(key) or _networks.setdefault(
        key, ReachabilityNetwork.load(path, into=into)
    )


def _register_config(name: str, target: Callable[..., Any], base: type, entry: str) -> type:
    """Creates a config class with the arguments and defaults of ``target``."""
    fields: list[Any] = [
        (p.name, Any, MISSING if p.default is p.empty else p.default)
        for p in inspect.signature(target).parameters.values()
    ]
    module = __name__ if target.__module__ == __name__ else "torchrl_ec"
    fields += [("_target_", str, f"{module}.{target.__qualname__}"), ("_convert_", str, "all")]
    namespace = {"__post_init__": lambda self: None, "__module__": __name__}
    config = dataclasses.make_dataclass(name, fields, bases=(base,), namespace=namespace)
    config.__module__, config.__doc__ = __name__, f"The arguments of ``{target.__qualname__}``."
    group, option = entry.split("/")
    ConfigStore.instance().store(group=group, name=option, node=config)
    return config


EpisodicCuriosityTransformConfig = _register_config(
    "EpisodicCuriosityTransformConfig",
    EpisodicCuriosityTransform,
    TransformConfig,
    "transform/episodic_curiosity",
)
ReachabilityTrainerConfig = _register_config(
    "ReachabilityTrainerConfig", ReachabilityTrainer, HookConfig, "hook/reachability"
)
IntrinsicRewardHookConfig = _register_config(
    "IntrinsicRewardHookConfig", IntrinsicRewardHook, HookConfig, "hook/intrinsic_reward"
)
SavedReachabilityNetworkConfig = _register_config(
    "SavedReachabilityNetworkConfig", load_shared_network, ConfigBase, "network/reachability"
)
