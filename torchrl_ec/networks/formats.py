"""Migrates the state dicts of earlier formats.

Formats 1 and 2 nest the state of a transform in dictionaries. Up to format 3, the largest task
reward limits the scale. The networks adapt to the layers of earlier formats as they load them.
"""

from __future__ import annotations

from typing import Any

import torch

from torchrl_ec._torch import decode_json, encode_json

# Formats 1 and 2 do not record the scale, so it is the default of the releases that wrote them.
_DEFAULT_SCALES = {1: 0.003, 2: 0.01}
_MODULES_SINCE_FORMAT_4 = ("pipeline.auto_scale", "pipeline.scorer.distance_rule")


def flatten_optimizer_state(prefix: str, state_dict: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {
        f"{prefix}.{index}.{name}": value
        for index, entries in state_dict["state"].items()
        for name, value in entries.items()
        if isinstance(value, torch.Tensor)
    }


def migrate_transform_state(state: dict[str, Any], prefix: str, transform: torch.nn.Module) -> None:
    """Converts the entries of a transform in an earlier format to the present one, in place."""
    if f"{prefix}mix.best_reward" in state:
        _convert_to_format_3(state, prefix)
    if (best_reward := state.pop(f"{prefix}pipeline.best_reward", None)) is not None:
        header = decode_json(state[f"{prefix}_extra_state"])
        if scale := header.pop("scale", None):
            is_limited = scale["fade"] is not None and best_reward > 0
            limit = scale["fade"] * float(best_reward) if is_limited else scale["alpha"]
            header["alpha"] = min(scale["alpha"], limit)
        state[f"{prefix}_extra_state"] = encode_json(header)
        for name, module in transform.named_modules():
            if name in _MODULES_SINCE_FORMAT_4:
                state.update(module.state_dict(prefix=f"{prefix}{name}."))


def _convert_to_format_3(state: dict[str, Any], prefix: str) -> None:
    old = {key.removeprefix(prefix): state.pop(key) for key in [*state] if key.startswith(prefix)}
    header: dict[str, Any] = {"format_version": 3}
    scorer = {
        key.replace("learner.given.", "network.", 1): value
        for key, value in old.items()
        if key.startswith(("learner.given.", "network."))
    }
    if learner := old.get("learner._extra_state"):
        header["scale"] = dict.fromkeys(
            ("alpha", "fade"), _DEFAULT_SCALES[learner["format_version"]]
        )
        description = {}
        if trainer := learner.get("trainer"):
            header["in_keys"] = learner["architecture"]["in_keys"]
            scorer |= {f"network.{key}": value for key, value in trainer["network"].items()}
            scorer |= flatten_optimizer_state("optimizer", trainer["optimizer"])
            description = {
                "architecture": learner["architecture"],
                "frame_count": trainer["frames"],
                "generator": trainer["generator"].tolist(),
            }
        scorer["_extra_state"] = encode_json(description)
    if distillation := old.get("distillation._extra_state"):
        entries = flatten_optimizer_state("optimizer", distillation["optimizer"])
        for key, value in distillation["rnd"].items():
            entries[key.replace("_network.1.", ".").replace("_obs_rms", "statistics")] = value
        # The saved mean is that of the error's square root, which only `lifelong` still uses.
        entries["mean_error"] = torch.tensor(distillation["mean"] ** (1 if learner else 2))
        entries["_extra_state"] = encode_json({"shape": distillation["shape"]})
        scorer |= {("lifelong." if learner else "") + key: x for key, x in entries.items()}
    state[f"{prefix}_extra_state"] = encode_json(header)
    state[f"{prefix}pipeline.best_reward"] = old["mix.best_reward"]
    state.update({f"{prefix}pipeline.scorer.{key}": value for key, value in scorer.items()})
