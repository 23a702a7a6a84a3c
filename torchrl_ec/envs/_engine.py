"""The base class of the ViZDoom tasks, whose engine leaves no files or processes."""

from __future__ import annotations

import shlex
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import vizdoom
from PIL import Image

ACTION_REPEAT = 4
COVERAGE_CELL = 32
_BUTTONS = [
    vizdoom.Button.MOVE_FORWARD,
    vizdoom.Button.TURN_LEFT,
    vizdoom.Button.TURN_RIGHT,
    vizdoom.Button.ATTACK,
    vizdoom.Button.TURN_LEFT_RIGHT_DELTA,
]
# Action 0 presses nothing, and action i presses button i - 1.
_PRESSES = np.eye(len(_BUTTONS), k=-1).tolist()


class DoomSimulator(gymnasium.Env):
    """A first-person view, with the actions no-op, forward, left, right and maybe fire."""

    runs_in_subprocess = True

    def __init__(self, resolution: tuple[int, int], *, fire: bool = False) -> None:
        self.resolution = resolution
        self.observation_space = gymnasium.spaces.Box(0, 255, (3, *resolution), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(5 if fire else 4)
        self._temporary = tempfile.TemporaryDirectory(prefix="torchrl_ec_")
        self.directory = Path(self._temporary.name)
        self.game = game = vizdoom.DoomGame()
        # At exit, the engine must end before its directory is deleted.
        weakref.finalize(self, game.close)
        game.set_vizdoom_path(str(self._write_launcher()))
        game.set_doom_game_path(str(Path(vizdoom.root_path) / "freedoom2.wad"))
        game.set_doom_config_path(str(self.directory / "settings.ini"))
        game.set_window_visible(False)
        game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
        game.set_screen_format(vizdoom.ScreenFormat.RGB24)
        game.set_render_hud(False)
        game.set_render_messages(False)
        game.set_render_weapon(fire)
        game.set_available_buttons(_BUTTONS)
        game.set_available_game_variables(
            [
                vizdoom.GameVariable.POSITION_X,
                vizdoom.GameVariable.POSITION_Y,
            ]
        )
        # With a smaller value, the engine ignores the turn at reset.
        game.set_episode_start_time(10)
        # Without cheats, `warp` is silently ignored.
        game.add_game_args("+sv_cheats 1 +sv_infiniteammo 1")

    def _write_launcher(self) -> Path:
        supervisor = Path(__file__).with_name("_supervisor.py")
        engine = Path(vizdoom.root_path) / "vizdoom"
        command = [sys.executable, "-IS", supervisor, self.directory, engine]
        launcher = self.directory / "launch"
        launcher.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
        launcher.chmod(0o700)
        return launcher

    def start_episode(self) -> None:
        if not self.game.is_running():
            self.game.init()
        self.game.set_seed(int(self.np_random.integers(2**31)))
        self.game.new_episode()

    def move_player(self, x: float, y: float, angle: float) -> None:
        """Moves the player; ``angle`` is in degrees, anticlockwise from east."""
        self.game.send_game_command(f"warp {x:.0f} {y:.0f}")
        turn = self.game.get_game_variable(vizdoom.GameVariable.ANGLE) - angle
        self.game.make_action([0, 0, 0, 0, (turn + 180) % 360 - 180], 1)
        self.game.make_action(_PRESSES[0], 1)

    def apply_action(self, action: int) -> float:
        return self.game.make_action(_PRESSES[action], ACTION_REPEAT)

    def update_observation(self) -> None:
        """Refreshes ``pixels`` and ``position``, unless the engine has ended."""
        state = self.game.get_state()
        if state is not None:
            image = Image.fromarray(state.screen_buffer)
            image = image.resize(self.resolution[::-1], Image.Resampling.BOX, reducing_gap=1)
            self.pixels = np.asarray(image).transpose(2, 0, 1)
            self.position = np.array(state.game_variables)

    def get_info(self, **extra: bool) -> dict[str, Any]:
        return {"position": self.position / COVERAGE_CELL, **extra}

    def close(self) -> None:
        self.game.close()
        self._temporary.cleanup()
