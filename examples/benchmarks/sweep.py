"""Runs the benchmark's missing runs, and appends each result to one file."""

from __future__ import annotations

import contextlib
import io
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Literal
from unittest import mock

import tyro
from records import (
    RESULTS_PATH,
    Key,
    Record,
    append_record,
    compute_curve,
    get_tasks,
    get_tuning_task,
    read_records,
    select_scale,
)
from suite import (
    ALL_TASKS,
    COMPARED_METHODS,
    METHODS,
    QUICK_TASKS,
    REPORT_SEEDS,
    TASKS,
    TUNING_SEEDS,
)

from torchrl_ec import runs

sys.path.insert(0, str(Path(__file__).parents[1]))
import ppo


@dataclass
class Args:
    """Runs the benchmark's missing runs, and appends each result to one file."""

    stage: Literal["tune", "report"] = "tune"
    """tune runs every scale on the tuning seeds, and report the selected ones on other seeds."""
    tasks: tuple[str, ...] = tuple(TASKS)
    """Names from suite.py, or quick for its quick subset."""
    methods: tuple[str, ...] = COMPARED_METHODS
    seeds: tuple[int, ...] = ()
    """A subset of the stage's seeds. By default, all of them."""
    jobs: int = 2
    """Runs at a time, each on one core."""
    results: Path = RESULTS_PATH


def list_missing_runs(args: Args) -> list[Key]:
    records, keys = read_records(args.results), []
    tasks = QUICK_TASKS if args.tasks == ("quick",) else args.tasks
    seeds = TUNING_SEEDS if args.stage == "tune" else REPORT_SEEDS
    for given, known in ((tasks, ALL_TASKS), (args.methods, METHODS), (args.seeds, seeds)):
        if unknown := set(given) - set(known):
            raise LookupError(f"{sorted(unknown)} is not among {list(known)}.")
    for seed in args.seeds or seeds:
        for method in args.methods:
            for task in get_tasks(method, tasks):
                tuning_task = get_tuning_task(task)
                if args.stage == "tune":
                    keys += [(tuning_task, method, x, seed) for x in METHODS[method].scales]
                    continue
                scales = [select_scale(records, method, [tuning_task])]
                if task in TASKS:
                    # The one scale for the suite is known only once all its tasks are tuned.
                    with contextlib.suppress(LookupError):
                        scales.append(select_scale(records, method, TASKS))
                keys += [(task, method, scale, seed) for scale in scales]
    return [key for key in dict.fromkeys(keys) if key not in records]


def execute_run(key: Key, results: Path, commit: str, job_index: int) -> None:
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[job_index % len(cores)]])
    task_name, method_name, alpha, seed = key
    task, method = ALL_TASKS[task_name], METHODS[method_name]
    options = task.oracle_options if method.bonus == "oracle" else method.options
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        for name, value in method.constants.items():
            stack.enter_context(mock.patch(name, value))
        flags = {"bonus": method.bonus, "alpha": alpha, "curiosity": json.dumps(options)}
        flags |= {"seed": seed, "frames": task.frames, "out": Path(directory)}
        flags |= {"stop_when_solved": task.stops_when_solved, **task.flags, **method.flags}
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            ppo.train(ppo.Args(**flags, checkpoint_seconds=10**6))
        summary = runs.read_json(Path(directory, "summary.json"))
        curve = compute_curve(task_name, runs.read_log(Path(directory)))
    record = Record(*key, commit, round(summary["seconds"]), summary["solved_at"], curve)
    append_record(results, record)
    print(*key, f"score={record.score:.2f} solved_at={record.solved_at} {record.seconds} s")


def run_sweep(args: Args) -> None:
    keys = list_missing_runs(args)
    command = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.check_output(command, cwd=Path(__file__).parent, text=True).strip()
    # The fork server imports torch once, for all runs.
    context = multiprocessing.get_context("forkserver")
    processes: dict[int, multiprocessing.process.BaseProcess] = {}
    for key in keys:
        if len(processes) == args.jobs:
            ended = wait([process.sentinel for process in processes.values()])
            processes = {index: p for index, p in processes.items() if p.sentinel not in ended}
        index = min(set(range(args.jobs)) - set(processes))
        processes[index] = context.Process(
            target=execute_run, args=(key, args.results, commit, index)
        )
        processes[index].start()
    for process in processes.values():
        process.join()
    if failed := list_missing_runs(args):
        sys.exit(f"These runs did not finish: {failed}")


if __name__ == "__main__":
    try:
        run_sweep(tyro.cli(Args))
    except LookupError as error:
        sys.exit(str(error))
