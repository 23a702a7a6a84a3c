"""MuJoCo's Ant with a head camera, on a randomly tiled floor."""

from __future__ import annotations

import ctypes.util
import functools
import importlib
import math
import os
import sys
from pathlib import Path
from typing import Any, Literal

import gymnasium
import mujoco
import numpy as np

from torchrl_ec._checks import check_choice

_NO_OPENGL = (
    "MuJoCo found no OpenGL back end for the ant's camera. On Debian or Ubuntu, run "
    "`apt-get install libegl1 libegl-mesa0 libgl1-mesa-dri`, or install libosmesa6 and set "
    "MUJOCO_GL=osmesa."
)

# One texture of 32 by 32 tiles repeats over the floor, so that a reset uploads little data.
_TILE, _TILES, _TEXELS, _TEXTURE_REPEATS = 4.0, 32, 16, 4
_FLOOR_HALF_WIDTH = _TILE * _TILES * _TEXTURE_REPEATS / 2
_TILE_KIND_COUNT, _START_HALF_WIDTH = 189, 100
_CAMERA_PITCH, _CAMERA_FOVY = math.radians(32), 45
_VIDEO_RESOLUTION, _VIDEO_DISTANCE, _VIDEO_ELEVATION = (180, 240), 5, -35
_CELL = 5.0
_ESCAPE_RADIUS = 10.0
_PHYSICS_STEPS = 5


def _build_model() -> mujoco.MjModel:
    path = Path(gymnasium.__file__).parent / "envs" / "mujoco" / "assets" / "ant.xml"
    spec = mujoco.MjSpec.from_file(str(path))
    side = _TILES * _TEXELS
    texture = spec.add_texture(
        name="tiles", type=mujoco.mjtTexture.mjTEXTURE_2D, width=side, height=side, nchannel=3
    )
    texture.data = bytes(side * side * 3)
    material = spec.add_material(name="tiles", specular=0, shininess=0, emission=1)
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = "tiles"
    material.texrepeat = [_TEXTURE_REPEATS] * 2
    floor = spec.geom("floor")
    floor.material, floor.rgba = "tiles", [1, 1, 1, 1]
    floor.size = [_FLOOR_HALF_WIDTH] * 2 + [2 * _FLOOR_HALF_WIDTH]
    # At the torso's centre, looking along +x and down, so that a level ant sees no horizon.
    up = [math.sin(_CAMERA_PITCH), 0, math.cos(_CAMERA_PITCH)]
    spec.body("torso").add_camera(name="head", xyaxes=[0, -1, 0, *up], fovy=_CAMERA_FOVY)
    # The clipping planes are relative to this extent.
    spec.stat.extent = 2
    spec.visual.quality.offsamples = spec.visual.quality.shadowsize = 0
    spec.visual.headlight.active = 0
    for light in spec.lights:
        light.diffuse = light.specular = [0, 0, 0]
    return spec.compile()


@functools.cache
def _generate_tile_kinds() -> np.ndarray:
    """Textures ``[kinds, texels, texels, 3]``, each a wave pattern in two colours."""
    rng = np.random.default_rng(0)
    coordinates = np.stack(np.meshgrid(*[np.arange(_TEXELS) * 2 * np.pi / _TEXELS] * 2), -1)
    frequencies = rng.integers(-4, 5, (_TILE_KIND_COUNT, 1, 2, 3))
    phases = rng.uniform(0, 2 * np.pi, (_TILE_KIND_COUNT, 1, 1, 3))
    blend = 0.5 + 0.5 * np.sin(coordinates @ frequencies + phases).mean(-1, keepdims=True)
    first, second = rng.uniform(0, 255, (2, _TILE_KIND_COUNT, 1, 1, 3))
    return (first + blend * (second - first)).astype(np.uint8)


def _create_gl_context(width: int, height: int) -> Any:
    # MuJoCo picks its back end once, at import, and its default needs a screen.
    if sys.platform != "linux" or os.environ.get("MUJOCO_GL"):
        return mujoco.GLContext(width, height)
    backend = "egl" if ctypes.util.find_library("EGL") else "osmesa"
    return importlib.import_module(f"mujoco.{backend}").GLContext(width, height)


class Ant(gymnasium.Env):
    """The policy's ``"observation"`` is 27 body values. Curiosity's ``"pixels"`` is the camera.

    An episode starts anywhere within 100 units of the centre. It ends when the torso's height
    leaves [0.2, 1.0], and is truncated at the floor's edge. Coverage counts cells of size 5.

    Args:
        variant: ``"escape"`` gives 1, once, at a distance of 10 from the start.
        resolution: height and width of the camera's image.
        max_steps: steps before truncation.
    """

    render_mode = "rgb_array"

    def __init__(
        self,
        variant: Literal["no-reward", "escape"] = "no-reward",
        *,
        resolution: tuple[int, int] = (32, 32),
        max_steps: int = 1000,
    ) -> None:
        check_choice("variant", variant, ("no-reward", "escape"))
        self.variant, self.max_steps = variant, max_steps
        self.metadata = {"score": "cells" if variant == "no-reward" else "return"}
        self.model = _build_model()
        self.data = mujoco.MjData(self.model)
        self.action_space = gymnasium.spaces.Box(-1, 1, (8,), np.float32)
        self.observation_space = gymnasium.spaces.Dict(
            observation=gymnasium.spaces.Box(-np.inf, np.inf, (27,), np.float32),
            pixels=gymnasium.spaces.Box(0, 255, (3, *resolution), np.uint8),
        )
        try:
            self._gl = _create_gl_context(*resolution[::-1])
            self._gl.make_current()
            self._context = mujoco.MjrContext(self.model, mujoco.mjtFontScale.mjFONTSCALE_50)
        except (AttributeError, ImportError, RuntimeError, mujoco.FatalError) as error:
            raise RuntimeError(_NO_OPENGL) from error
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._resolution = resolution
        self._scene = mujoco.MjvScene(self.model, maxgeom=32)
        for flag in ("SHADOW", "REFLECTION", "SKYBOX", "HAZE"):
            self._scene.flags[getattr(mujoco.mjtRndFlag, f"mjRND_{flag}")] = False
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self._camera.fixedcamid = self.model.camera("head").id
        self._options = mujoco.MjvOption()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos += self.np_random.uniform(-0.1, 0.1, self.model.nq)
        self.data.qpos[:2] = self._start = self.np_random.uniform(-1, 1, 2) * _START_HALF_WIDTH
        self.data.qvel = self.np_random.normal(0, 0.1, self.model.nv)
        mujoco.mj_forward(self.model, self.data)
        self._upload_tiles()
        self.steps, self._escaped = 0, False
        return self._observe(), {"position": self._get_position()}

    def step(
        self, action: np.ndarray
    ) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        self.data.ctrl = action
        mujoco.mj_step(self.model, self.data, _PHYSICS_STEPS)
        self.steps += 1
        x, y, height = self.data.qpos[:3]
        escapes = not self._escaped and math.dist((x, y), self._start) > _ESCAPE_RADIUS
        self._escaped |= escapes
        fell = not 0.2 <= height <= 1.0
        info = {"position": self._get_position(), "success": self._escaped}
        reward = float(escapes and self.variant == "escape")
        is_truncated = self.steps >= self.max_steps or max(abs(x), abs(y)) > _FLOOR_HALF_WIDTH
        return self._observe(), reward, fell, is_truncated and not fell, info

    def _get_position(self) -> np.ndarray:
        # The start is the middle of a cell: on a corner, trembling would count as four.
        return (self.data.qpos[:2] - self._start) / _CELL + 0.5

    def _upload_tiles(self) -> None:
        kinds = self.np_random.integers(_TILE_KIND_COUNT, size=(_TILES, _TILES))
        index = self.model.texture("tiles").id
        start, texels = (
            self.model.tex_adr[index],
            _generate_tile_kinds()[kinds].swapaxes(1, 2).ravel(),
        )
        self.model.tex_data[start : start + len(texels)] = texels
        self._gl.make_current()
        mujoco.mjr_uploadTexture(self.model, self._context, index)

    def _observe(self) -> dict[str, np.ndarray]:
        # Only the floor is drawn. The ant's own legs would cost most of the time.
        pixels = self._render_view(self._camera, mujoco.mjtCatBit.mjCAT_STATIC, self._resolution)
        body = np.concatenate([self.data.qpos[2:], self.data.qvel], dtype=np.float32)
        return {"observation": body, "pixels": pixels.transpose(2, 0, 1)}

    def render(self) -> Any:
        """Returns an image ``[height, width, 3]`` from a camera that follows the ant."""
        camera = mujoco.MjvCamera()
        camera.lookat[:2] = self.data.qpos[:2]
        camera.distance, camera.elevation = _VIDEO_DISTANCE, _VIDEO_ELEVATION
        # The floor emits light, but the ant needs a light source.
        self.model.vis.headlight.active = 1
        image = self._render_view(camera, mujoco.mjtCatBit.mjCAT_ALL, _VIDEO_RESOLUTION)
        self.model.vis.headlight.active = 0
        return image

    def _render_view(self, camera: Any, categories: Any, resolution: tuple[int, int]) -> np.ndarray:
        pixels = np.empty((*resolution, 3), np.uint8)
        viewport = mujoco.MjrRect(0, 0, *resolution[::-1])
        mujoco.mjv_updateScene(
            self.model, self.data, self._options, None, camera, categories, self._scene
        )
        self._gl.make_current()
        mujoco.mjr_render(viewport, self._scene, self._context)
        mujoco.mjr_readPixels(pixels, None, viewport, self._context)
        return pixels[::-1]

    def close(self) -> None:
        self._gl.make_current()
        self._context.free()
        self._gl.free()
