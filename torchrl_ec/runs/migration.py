"""Converts the runs of format 1, which version 0.2 wrote."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torchrl.envs import EnvBase

from torchrl_ec.envs.tasks import is_minigrid, strip_package_prefix
from torchrl_ec.runs.encoders import GridEncoder
from torchrl_ec.runs.files import RunError
from torchrl_ec.runs.policy import ActorCritic
from torchrl_ec.runs.tasks import get_observation_keys


def infer_policy_inputs(task: str, env: EnvBase) -> dict[str, str]:
    """Returns the ``inputs`` of the policy that format 1 implied for ``task``."""
    if is_minigrid(task):
        if task != strip_package_prefix(task):
            raise RunError(
                f"In version 0.2, {task!r} had other observations than it has now. Resume with "
                "torchrl-ec 0.2.1, or start a new run with another --out."
            )
        return {"observation": "grid"}
    keys = get_observation_keys(env)
    if keys == ["pixels"]:
        return {"pixels": "image"}
    keys = ["observation"] if {"observation", "pixels"} <= set(keys) else keys
    return dict.fromkeys(keys, "vector")


def migrate_policy_state(
    components: dict[str, Any], policy: ActorCritic, frames_per_batch: int
) -> None:
    """Converts a checkpoint's ``model`` and ``optimizer`` in place, if they have format 1."""
    if "body.0.weight" not in components["model"]:
        return
    entries = components["model"].items()
    state = {re.sub(r"^body\.", "encoders.0.layers.", key): x for key, x in entries}
    if "batches" in state:
        state["encoders.0.statistics.mean"] = state.pop("mean")
        state["encoders.0.statistics.var"] = state.pop("variance")
        state["encoders.0.statistics.count"] = state.pop("batches") * frames_per_batch
    if isinstance(policy.encoders[0], GridEncoder):
        # Format 1 flattened the convolutions' output with the channels first.
        name, channel_count = "encoders.0.layers.5.weight", len(state["encoders.0.layers.2.bias"])
        index = list(dict(policy.named_parameters())).index(name)
        moments = components["optimizer"]["state"].get(index, {})
        for container, key in [(state, name), (moments, "exp_avg"), (moments, "exp_avg_sq")]:
            if key in container:
                container[key] = container[key].unflatten(1, (channel_count, -1)).mT.flatten(1)
    components["model"] = state


def load_bonus_state(bonus: Any, components: Mapping[str, Any]) -> None:
    """Restores ``bonus`` from the state dicts of a checkpoint's components.

    Format 2 has one component, ``bonus``. Format 1 has ``network``, ``trainer``, ``icm`` and
    ``icm_optimizer`` where the bonus had them, and ``transform`` unless the run had workers.
    """
    if "bonus" in components:
        bonus.load_state_dict(components["bonus"])
        return
    # That is the env's whole Compose, in which only the bonus had state.
    entries = components.get("transform", {}).items()
    if state := {re.sub(r"^transforms\.\d+\.", "", key): value for key, value in entries}:
        bonus.load_state_dict(state)
    if "trainer" in components:
        bonus.trainer.load_state_dict(components["trainer"])
    elif "network" in components:
        bonus.network.load_state_dict(components["network"])
    elif "icm" in components:
        bonus.scorer.optimizer.load_state_dict(components["icm_optimizer"])
