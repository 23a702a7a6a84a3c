"""The quickstart, the DQN example and the benchmarks."""

import math

import pytest


def test_quickstart_needs_curiosity(import_example):
    train = import_example("quickstart").train
    solved_at = train(seed=0)
    assert solved_at is not None
    assert train(seed=0, curiosity=False, total_frames=solved_at) is None


@pytest.mark.parametrize("method", ["learner", "step", "wrapper", "loss", "TorchRL RND"])
def test_the_speed_benchmark_runs(method, import_example):
    speed = import_example("speed")
    cost, _ = speed.measure_cost(method, speed.Case((3,), 256, 20), speed.Args(seconds=0))
    assert math.isfinite(cost)


@pytest.mark.parametrize("name", ["dqn_mountain_car", "sac_mountain_car", "sb3_mountain_car"])
def test_the_other_algorithms_run_and_have_not_solved_the_task_at_once(name, import_example):
    assert 0 <= import_example(name).train(1024, seed=0, curiosity=True) < 0.5
