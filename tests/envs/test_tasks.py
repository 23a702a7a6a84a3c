"""The tasks, on their real simulators."""

import math
import subprocess
import sys
import time

import psutil
import pytest
import torch
from helpers import ReplayEnv
from torchrl.envs import check_env_specs

from torchrl_ec.envs import TASKS, NoisyTV, make_env
from torchrl_ec.envs._wad import get_tile_center
from torchrl_ec.envs.doom import MyWayHome
from torchrl_ec.envs.maze import Maze

IDLE, FORWARD, FIRE = 0, 1, 4


def always(action):
    return lambda td: td.set("action", torch.full(td.shape, action))


@pytest.mark.parametrize(
    "task", [*TASKS, "MiniGrid-DoorKey-8x8-v0", "Pendulum-v1", "Blackjack-v1", "Ant-v5"]
)
def test_specs_hold_and_the_seed_fixes_the_run(task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env, runs = make_env(task, 2), []
    check_env_specs(env, break_when_any_done=False)
    for seed in (1, 1, 2):
        env.set_seed(seed)
        torch.manual_seed(0)
        runs.append(env.rollout(12, break_when_any_done=False).exclude("action"))
    env.close()
    assert (runs[0] == runs[1]).all() and (runs[0] != runs[2]).any()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("task", "start"), [("doom-sparse", (240, -176)), ("doom-very-sparse", (544, -672))]
)
def test_doom_starts_in_place_and_truncates_on_a_real_frame(task, start):
    env = make_env(task)
    data = env.rollout(600, always(IDLE))[0]
    env.close()
    last = data[-1]["next"]
    assert (32 * data["info", "position"][0]).tolist() == list(start)
    assert len(data) == 525 and last["truncated"] and not last["terminated"]
    assert last["pixels"].equal(data["pixels"][-1]) and not data["next", "reward"].any()


def test_every_doom_win_ends_the_episode_on_its_reward():
    simulator = MyWayHome()
    for offset in range(0, 24, 3):  # The goal is reached on each of a step's four tics.
        simulator.reset(seed=offset)
        simulator.move_player(1040, -290 + offset, 270)
        outcomes = []
        while len(outcomes) < 30 and not (outcomes and outcomes[-1][1]):
            outcomes.append(simulator.step(FORWARD)[1:4])
        assert outcomes[-1] == (1, True, False)
        assert sum(reward for reward, *_ in outcomes) == 1
    simulator.close()


def test_no_engine_or_file_outlives_a_killed_program(tmp_path):
    code = (
        "import time; from torchrl_ec.envs import make_env\n"
        "env = make_env('doom-dense', 2); env.rollout(2); print('up', flush=True); time.sleep(99)"
    )
    command = ["env", f"TMPDIR={tmp_path}", sys.executable, "-c", code]
    with psutil.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path) as program:
        assert b"up\n" in program.stdout
        children = program.children(recursive=True)
        assert sum(child.name() == "vizdoom" for child in children) == 2
        program.kill()

    def alive(child):
        try:
            return child.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(alive, children)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(alive, children))
    assert not list(tmp_path.glob("*doom*")) and not list(tmp_path.glob("torchrl_ec*"))


def walk_to_goal(maze):
    """Follows the shortest path, turning by decree. Returns the reward at its end."""
    distance = maze.layout.compute_distances(maze.goal)
    for _ in range(maze.max_steps):
        here = min(distance, key=lambda tile: math.dist(get_tile_center(tile), maze.position))
        beside = (tile for tile in distance if math.dist(tile, here) <= 1)
        (x, y), (to_x, to_y) = maze.position, get_tile_center(min(beside, key=distance.get))
        maze.move_player(x, y, math.degrees(math.atan2(to_y - y, to_x - x)))
        if reward := maze.step(FORWARD)[1] or maze.step(FORWARD)[1] or maze.step(FORWARD)[1]:
            return reward
    return 0


@pytest.mark.parametrize("variant", ["sparse", "very-sparse", "doors"])
def test_maze_goals_can_be_reached_and_respawn_the_player(variant):
    maze = Maze(variant, size=4)
    for seed in range(3):
        maze.reset(seed=seed)
        assert walk_to_goal(maze) == 1
        assert math.dist(maze.position, get_tile_center(maze.goal)) > 150
    maze.close()


def test_each_episode_has_a_new_maze_and_held_out_ones_differ():
    layouts = []
    for held_out in (False, True):
        maze = Maze(held_out=held_out)
        for seed in (0, None, None):
            maze.reset(seed=seed)
            layouts.append(frozenset(maze.layout.passages))
        maze.close()
    assert len(set(layouts)) == 6


def test_dense_maze_gives_rewards_and_each_task_has_its_own_score():
    for task, score in (("maze-dense", "task_return"), ("maze-no-reward", "cells")):
        env = make_env(task, 2, max_steps=200)
        after = env.rollout(200)["next"]
        env.close()
        info = after["info"][:, -1]
        assert info["score"].equal(info[score]) and info["score"].any()
        assert info["task_return"].equal(after["reward"].sum((1, 2)))


def test_firing_changes_only_the_screen():
    env = make_env("maze-no-reward-fire")
    data = env.rollout(20, always(FIRE))[0, 10:]
    env.close()
    assert len(data["pixels"].unique(dim=0)) > 1
    assert len(data["info", "position"].unique(dim=0)) == 1


def test_the_ants_floor_is_new_in_each_episode_and_escaping_is_rewarded_once():
    env = make_env("ant-escape")
    first, second = env.reset(), env.reset()
    assert first["observation"].shape == (1, 27)
    assert (first["pixels"].float() - second["pixels"].float()).abs().mean() > 10
    env.simulators[0].unwrapped.data.qpos[0] += 11
    data = env.rollout(3, auto_reset=False, tensordict=second)
    env.close()
    assert data["next", "reward"].flatten().tolist() == [1, 0, 0]


def test_the_ant_sees_the_floor_everywhere_and_stops_at_its_edge():
    env = make_env("ant-no-reward", seed=0)
    state, results = env.reset(), []
    assert abs(env.simulators[0].unwrapped.data.qpos[:2]).max() > 1
    for x in (100, -240, 300):
        env.simulators[0].unwrapped.data.qpos[0] = x
        step = env.step(state.set("action", env.action_spec.zero()))["next"]
        results.append((bool(step["pixels"].any(1).all()), bool(step["truncated"])))
    env.close()
    assert results == [(True, False), (True, False), (False, True)]


def test_rendering_shows_the_ant_and_leaves_its_camera_unchanged():
    observations = []
    for renders in (False, True):
        env = make_env("ant-no-reward", seed=0)
        state, ant = env.reset(), env.simulators[0].unwrapped
        if renders:
            first = ant.render()
        step = env.step(state.set("action", env.action_spec.zero() + 1))
        observations.append(step["next", "pixels"])
        second = ant.render()
        env.close()
    assert first.shape == (180, 240, 3) and (first != second).any()
    assert observations[0].equal(observations[1])


def test_without_opengl_the_ant_names_the_missing_packages():
    code = "from torchrl_ec.envs import make_env; make_env('ant-escape')"
    result = subprocess.run(
        ["env", "MUJOCO_GL=disable", sys.executable, "-c", code], capture_output=True, text=True
    )
    assert "apt-get install libegl1" in result.stderr


@pytest.mark.parametrize("kind", ["noise", "noise-action", "image-action"])
@pytest.mark.parametrize("shape", [(3, 20, 24), (20, 24, 3)])
def test_the_tv_covers_a_quarter_and_changes_when_it_should(kind, shape):
    env = ReplayEnv(pixels=torch.full((1, *shape), 7, dtype=torch.uint8))
    env = env.append_transform(NoisyTV(kind, channels=3))
    check_env_specs(env)
    assert env.action_spec.n == (2 if kind == "noise" else 3)
    idle, pressed = (env.rollout(30, always(a))["pixels"] for a in (0, env.action_spec.n - 1))
    assert len(idle.unique(dim=0)) == (30 if kind == "noise" else 1)
    assert len(pressed.unique(dim=0)) == (3 if kind == "image-action" else 30)
    covered = (pressed != 7).any(0).any(shape.index(3))
    assert covered[10:, 12:].all() and covered.sum() == 10 * 12


def test_bad_tasks_are_refused():
    with pytest.raises(ValueError, match=r"Unknown task.*doom-dense"):
        make_env("doom-spares")
    with pytest.raises(ValueError, match="size"):
        make_env("maze-sparse", size=33)
    with pytest.raises(KeyError, match=r"needs pixels.*observation"):
        make_env("CartPole-v1", tv="noise").reset()
