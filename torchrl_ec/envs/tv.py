"""The paper's noisy TV, for any env with pixels."""

from __future__ import annotations

import math
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch.nn import functional as F
from torchrl.data import Categorical, Composite
from torchrl.envs import Transform

from torchrl_ec._checks import check_choice, check_count
from torchrl_ec._torch import resolve_seed
from torchrl_ec.data.keys import broadcast_mask
from torchrl_ec.data.segment import select_rows
from torchrl_ec.networks.encoders import find_height_dim

Kind = Literal["noise", "noise-action", "image-action"]
KINDS = ("noise", "noise-action", "image-action")
_PRESSED = "_tv_pressed"


class NoisyTV(Transform):
    """Covers the lower right quarter of the screen with a TV.

    The two action kinds add a last action, which works the TV while the env does ``idle_action``.

    Args:
        kind: ``"noise"`` shows new noise at each step, and ``"noise-action"`` at each press.
            ``"image-action"`` switches to a random one of ``channels`` pictures at each press.
        key: the pixels: ``uint8`` or floats in [0, 1], with channels first or last.
        channels: the number of pictures.
        idle_action: what the env does during a press.
        seed: seeds the TV. Defaults to torch's initial seed.
    """

    def __init__(
        self,
        kind: Kind = "noise",
        *,
        key: NestedKey = "pixels",
        channels: int = 30,
        idle_action: int = 0,
        seed: int | None = None,
    ) -> None:
        check_choice("kind", kind, KINDS)
        check_count("channels", channels)
        super().__init__(in_keys=[key], out_keys=[key])
        self.kind, self.channels, self.idle_action = kind, channels, idle_action
        self.generator = torch.Generator().manual_seed(resolve_seed(seed))
        self._screen: torch.Tensor | None = None
        self._pictures: torch.Tensor | None = None

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        key = self.in_keys[0]
        if key not in observation_spec.keys(True, True):
            available = list(observation_spec.keys(True, True))
            raise KeyError(f"The TV needs pixels at {key!r}. Choose its key among {available}.")
        return observation_spec

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        if self.kind != "noise":
            spec = action_spec.get("action", None)
            if type(spec) is not Categorical:
                raise TypeError(f"{self.kind!r} needs one Categorical action. Use 'noise' here.")
            self._tv_action = spec.n
            action_spec["action"] = Categorical(spec.n + 1, spec.shape, spec.device, spec.dtype)
        return action_spec

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self.kind != "noise":
            action = tensordict.get("action")
            pressed = action == self._tv_action
            tensordict.set("action", action.masked_fill(pressed, self.idle_action))
            tensordict.set(_PRESSED, pressed)
        return tensordict

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._overlay_screen(next_tensordict, tensordict.get(_PRESSED, None))

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        self.container.specs  # noqa: B018 (computing them checks the env)
        return self._overlay_screen(reset, tensordict.get("_reset", None))

    def _overlay_screen(self, data: TensorDictBase, change: torch.Tensor | None) -> TensorDictBase:
        pixels = data.get(self.in_keys[0]).clone()
        height = data.ndim + find_height_dim(pixels.shape[data.ndim :])
        view = pixels.movedim((height, height + 1), (-2, -1))
        quarter = view[..., view.shape[-2] // 2 :, view.shape[-1] // 2 :]
        screen = self._sample_screen(data.shape, quarter.shape[data.ndim :]).to(pixels.device)
        if change is not None and self._screen is not None:
            screen = select_rows(broadcast_mask(change, data.shape), screen, self._screen)
        self._screen = screen
        quarter.copy_(screen / 255 if pixels.is_floating_point() else screen)
        return data.set(self.in_keys[0], pixels)

    def _sample_screen(self, batch: torch.Size, shape: torch.Size) -> torch.Tensor:
        random: dict[str, Any] = {"generator": self.generator}
        if self.kind != "image-action":
            return torch.randint(256, (*batch, *shape), dtype=torch.uint8, **random)
        if self._pictures is None:
            # Smooth blobs of colour, the same in every run.
            size = (self.channels, math.prod(shape[:-2]), 3, 4)
            blobs = 255 * torch.rand(size, generator=torch.Generator().manual_seed(0))
            pictures = F.interpolate(blobs, shape[-2:], mode="bilinear")
            self._pictures = pictures.byte().view(self.channels, *shape)
        return self._pictures[torch.randint(self.channels, batch, **random)]
