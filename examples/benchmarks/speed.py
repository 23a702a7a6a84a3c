"""Times each interface of episodic curiosity beside its peers, in one run and on the same input."""

from __future__ import annotations

import copy
import math
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium
import torch
import tyro
from peers import RLeXplore
from tensordict import TensorDict, TensorDictBase
from torchrl.collectors import Collector
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase
from torchrl.envs.transforms import RNDTransform
from torchrl.modules import MLP
from torchrl.objectives import RNDLoss

from torchrl_ec import EpisodicCuriosityTransform, ReachabilityLoss, ReachabilityNetwork, runs
from torchrl_ec.wrappers.gymnasium import VectorEpisodicCuriosity

Work = Callable[[], Any]
_FRAME_COUNT, _MIN_BATCH_STEPS, _MIN_BATCH_FRAMES = 97, 32, 2048
_MAX_BATCH_ELEMENTS = 2**28
_METHODS = (
    *("learner", "step", "compiled step", "wrapper", "loss"),
    *("TorchRL RND", "RLeXplore RND", "RLeXplore E3B"),
)
_IMAGE_METHODS = tuple(x for x in _METHODS if x not in ("compiled step", "TorchRL RND"))
# These run within a collector, whose own time is subtracted.
_TRANSFORM_METHODS = ("step", "compiled step", "TorchRL RND")


class Case(NamedTuple):
    shape: tuple[int, ...]
    env_count: int
    episode_length: int = 500
    methods: tuple[str, ...] = ("learner", "step", "RLeXplore RND")

    @property
    def batch_frames(self) -> int:
        frame_count = min(_MIN_BATCH_FRAMES, _MAX_BATCH_ELEMENTS // math.prod(self.shape))
        return max(_MIN_BATCH_STEPS, frame_count // self.env_count) * self.env_count


_CASES = {
    "small": [
        Case((27,), 16, methods=_METHODS),
        Case((3, 42, 42), 16, methods=_IMAGE_METHODS),
        Case((7, 7, 3), 16),
        Case((4,), 1),
        Case((1000,), 16),
        Case((27,), 16, 20_000),
        Case((27,), 1024),
    ],
    "large": [
        Case((27,), 4096),
        Case((27,), 32_768),
        Case((3, 42, 42), 512),
        Case((3, 120, 160), 16),
        Case((210, 160, 3), 16, methods=("learner",)),
        Case((3, 480, 640), 8, methods=("learner",)),
    ],
}


@dataclass
class Args:
    """Times each interface of episodic curiosity beside its peers, in one run."""

    parts: tuple[Literal["small", "large", "example"], ...] = ("small", "large", "example")
    device: str = "cpu"
    seconds: float = 1.5
    """How long to repeat each measurement. The mean counts."""
    example_frames: int = 61_440
    example_pairs: int = 2
    """How often to alternate between the runs with and without the bonus."""


class WaveEnv(EnvBase):
    """A natively batched env that shows smoothly changing frames at next to no cost."""

    def __init__(self, case: Case, device: str) -> None:
        super().__init__(batch_size=[case.env_count], device=device)
        phases = torch.arange(_FRAME_COUNT).view(-1, *[1] * len(case.shape)) * 0.1
        frames = (phases * torch.rand(case.shape)).add_(6.3 * torch.rand(case.shape)).sin_()
        self.frames = (frames.add_(1).mul_(127).byte() if len(case.shape) > 1 else frames).to(
            device
        )
        spec = Unbounded((case.env_count, *case.shape), dtype=self.frames.dtype)
        self.observation_spec = Composite(observation=spec, shape=self.batch_size)
        self.action_spec = Categorical(4, self.batch_size)
        self.reward_spec = Unbounded((case.env_count, 1))
        self.episode_length, self.time = case.episode_length, 0
        self.index = 37 * torch.arange(case.env_count, device=device)

    def _set_seed(self, seed: int | None) -> None:
        pass

    def _create_output(self, is_done: bool) -> TensorDictBase:
        done = torch.full((*self.batch_size, 1), is_done, device=self.device)
        entries = {"observation": self.frames[self.index % _FRAME_COUNT], "done": done}
        return TensorDict(entries | {"terminated": done}, self.batch_size, device=self.device)

    def _reset(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        return self._create_output(False)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.time, self.index = self.time + 1, self.index + tensordict["action"]
        output = self._create_output(self.time % self.episode_length == 0)
        return output.set("reward", self.reward_spec.zero())


class VectorWaveEnv(gymnasium.vector.VectorEnv):
    """The same frames, as a Gymnasium vector env."""

    def __init__(self, env: WaveEnv) -> None:
        self.env, self.frames, self.num_envs = env, env.frames.cpu().numpy(), len(env.index)
        self.single_observation_space = gymnasium.spaces.Box(
            0, 255, self.frames.shape[1:], self.frames.dtype
        )
        self.single_action_space = gymnasium.spaces.Discrete(4)
        self.index, self.time = env.index.cpu().numpy(), 0

    def step(self, actions: Any) -> tuple[Any, ...]:
        self.time, self.index = self.time + 1, self.index + actions
        is_done = 0 * actions + self.time % self.env.episode_length == 0
        return self.frames[self.index % _FRAME_COUNT], 0.0 * actions, is_done, is_done, {}


def create_work(method: str, case: Case, device: str) -> tuple[Work, Work]:
    """Returns a function that produces a batch, and another whose time the bonus adds to that."""
    env, frame_count = WaveEnv(case, device), case.batch_frames
    options = {"frames_per_batch": frame_count, "auto_register_policy_transforms": False}
    plain = Collector(copy.deepcopy(env), **options).iterator().__next__
    if method == "wrapper":
        wrapper = VectorEpisodicCuriosity(VectorWaveEnv(env), warmup=0, device=device)
        actions = torch.randint(4, (frame_count // case.env_count, case.env_count)).numpy()
        return lambda: None, lambda: [wrapper.step(row) for row in actions]
    if method in ("step", "compiled step"):
        curiosity = EpisodicCuriosityTransform(warmup=0)
        env = env.append_transform(curiosity if method == "step" else curiosity.compile())
        return plain, Collector(env, **options).iterator().__next__
    if method == "TorchRL RND":
        target, predictor = (
            MLP(*case.shape, 64, num_cells=[128, 128], device=device) for _ in "ab"
        )
        transform = RNDTransform(target, predictor)
        batches, loss = (
            Collector(env.append_transform(transform), **options).iterator(),
            RNDLoss(predictor, target),
        )
        optimizer = torch.optim.Adam(predictor.parameters(), fused=True)

        def collect_and_train() -> None:
            loss(next(batches).reshape(-1))["loss_predictor"].backward()
            optimizer.step()
            optimizer.zero_grad()

        return plain, collect_and_train
    process: Callable[[TensorDictBase], Any] = EpisodicCuriosityTransform(warmup=0)
    if method == "loss":
        loss = ReachabilityLoss(ReachabilityNetwork.from_spec(env.observation_spec))
        process = lambda batch: loss(batch)["loss_reachability"].backward()  # noqa: E731
    elif method != "learner":
        process = RLeXplore(method.split()[1], case.shape, 4, case.env_count, device=device)
    batches = []
    return lambda: batches.append(plain()), lambda: process(batches.pop())


def get_peak_mib(device: str) -> float:
    if device != "cpu":
        return torch.accelerator.max_memory_allocated() / 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def measure_seconds(work: Work, device: str) -> float:
    start = time.perf_counter()
    work()
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def measure_cost(method: str, case: Case, args: Args) -> tuple[float, float]:
    """The added microseconds per frame, and the growth of the peak memory in MiB."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    produce, work = create_work(method, case, args.device)
    produce()
    initial_peak, samples, total = get_peak_mib(args.device), [], 0.0
    work()
    # With many envs, the network trains on every second batch.
    while total < args.seconds or len(samples) < 2 or len(samples) % 2:
        baseline, seconds = (measure_seconds(x, args.device) for x in (produce, work))
        samples.append(seconds - baseline if method in _TRANSFORM_METHODS else seconds)
        total += seconds
    cost = 1e6 * statistics.fmean(samples) / case.batch_frames
    return cost, get_peak_mib(args.device) - initial_peak


def print_row(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_costs(cases: list[Case], args: Args) -> None:
    print_row("Observation", "Envs", "Episode", *_METHODS)
    print_row(*["---"] * (3 + len(_METHODS)))
    for case in cases:
        cells = dict.fromkeys(_METHODS, "")
        for method in case.methods:
            # A new process gives each method its own peak memory.
            with multiprocessing.get_context("fork").Pool(1) as pool:
                cost, peak = pool.apply(measure_cost, (method, case, args))
            cells[method] = f"{cost:,.{0 if cost >= 100 else 1}f} ({peak:,.0f})"
        shape = "x".join(map(str, case.shape))
        print_row(shape, f"{case.env_count:,}", f"{case.episode_length:,}", *cells.values())


def measure_example_speed(task: str, bonus: str, args: Args) -> float:
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, Path(__file__).parents[1] / "ppo.py", "--out", directory]
        command += ["--task", task, "--bonus", bonus, "--frames", str(args.example_frames)]
        subprocess.run([*command, "--device", args.device], check=True, capture_output=True)
        summary = runs.read_json(Path(directory, "summary.json"))
    return summary["frames"] / summary["seconds"]


def print_example_speeds(args: Args) -> None:
    print_row("Task", "Frames/s with `none`", "With `ec`", "Time ratio")
    print_row(*["---"] * 4)
    for task in ("doom-very-sparse", "MiniGrid-MultiRoom-N6-v0"):
        for _ in range(args.example_pairs):
            plain, curious = (measure_example_speed(task, bonus, args) for bonus in ("none", "ec"))
            print_row(task, f"{plain:,.0f}", f"{curious:,.0f}", f"{plain / curious:.2f}")


if __name__ == "__main__":
    arguments = tyro.cli(Args)
    if selected := [case for part in arguments.parts for case in _CASES.get(part, [])]:
        print("Microseconds per frame, training included, and the growth of peak memory in MiB.\n")
        print_costs(selected, arguments)
    if "example" in arguments.parts:
        print()
        print_example_speeds(arguments)
