"""PPO with episodic curiosity. With no flags, it solves ViZDoom's very sparse maze."""

from __future__ import annotations

import functools
import json
import math
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.checkpoint import StopOnSignal
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import EnvBase
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from torchrl.weight_update import SharedMemWeightSyncScheme

from torchrl_ec import (
    EpisodicCuriosityTransform,
    IntrinsicRewardTransform,
    ReachabilityNetwork,
    ReachabilityTrainer,
    baselines,
    runs,
)

try:
    import tyro
    from tqdm import tqdm

    from torchrl_ec.plots import learning_curves
except ImportError as error:
    sys.exit(f'{error}\nThe example needs its extra. In a checkout: pip install ".[examples]"')

BASELINES = {
    "etd": baselines.ETDBonus,
    "e3b": baselines.E3BBonus,
    "icm": baselines.ICMTransform,
    "rnd": baselines.RNDBonus,
    "oracle": baselines.GridOracle,
    "survival": baselines.SurvivalBonus,
}


@dataclass
class Args:
    """PPO with episodic curiosity. With no flags, it solves ViZDoom's very sparse maze."""

    task: str = "doom-very-sparse"
    """One of torchrl_ec.envs.TASKS, or any Gymnasium id."""
    bonus: Literal["ec", "ec-paper", "none", "etd", "e3b", "icm", "rnd", "oracle", "survival"] = (
        "ec"
    )
    """The exploration bonus."""
    seed: int = 0
    frames: int = 400_000
    """The budget of agent steps, pre-training included. The last batch may overshoot it."""
    out: Path | None = None
    """The run directory, which must not hold a run yet. By default, a new one under runs/."""
    device: str = "cpu"
    """Where the networks run."""
    stop_when_solved: bool = False
    """Stop once the last 50 episodes reach the task's reward threshold, or else have 45 wins."""
    resume: bool = False
    """Continue the run in --out with its own settings, and optionally a new --frames."""
    checkpoint_seconds: float = 30
    """The time between checkpoints. One is also made on Ctrl-C and SIGTERM."""
    tv: Literal["noise", "noise-action", "image-action"] | None = None
    """Add a noisy TV to the screen."""
    maze_size: int = 5
    """Junctions along each side of a maze-* task."""
    held_out_episodes: int = 128
    """Episodes on unseen mazes that score a maze-* task at the end."""
    episode_steps: int | None = None
    """The most steps in an episode. By default, the task's own limit."""
    alpha: float | None = None
    """The scale of the bonus. By default, the bonus's own."""
    curiosity: str = "{}"
    """Further options of the bonus's transform, as JSON, such as '{"lifelong": false}'."""
    pretrain_frames: int = 65_536
    """For ec-paper: random frames to pre-train on, up to a quarter of the budget. 0 is online."""
    full_network: bool = False
    """For ec-paper: the paper's ResNet-18 and MLP comparator, on 120x160 pixels. Use a GPU."""
    network: Path | None = None
    """A saved reachability network to use as it is, with no training."""
    workers: int = 0
    """Processes that share the envs among them. With 0, the envs step in the learner's."""
    collector: Literal["local", "ray"] = "local"
    """Run the workers on this machine, or on Ray."""
    logger: Literal["csv", "tensorboard", "wandb"] = "csv"
    envs: int | None = None
    """Parallel envs. Where this or a later setting is None, the task determines its default."""
    steps: int | None = None
    """Steps of each env in a batch."""
    epochs: int | None = None
    minibatch: int | None = None
    lr: float | None = None
    gamma: float = 0.99
    gae_lambda: float | None = None
    entropy: float | None = None
    """The entropy bonus for discrete actions."""
    log_std: float | None = None
    """The initial log standard deviation of continuous actions, in half-widths of their range."""


def create_bonus(args: Args, env: EnvBase) -> IntrinsicRewardTransform | None:
    """Returns the bonus. Calling it on a batch adds it to the reward, and trains it."""
    if args.bonus == "none":
        return None
    options = json.loads(args.curiosity) | ({} if args.alpha is None else {"alpha": args.alpha})
    if args.bonus != "oracle":
        options.setdefault("in_keys", runs.get_bonus_keys(env))
    if args.bonus in BASELINES:
        return BASELINES[args.bonus](device=args.device, **options).build(env)

    network = None
    if args.network is not None:
        network = ReachabilityNetwork.load(args.network).requires_grad_(False).to(args.device)
        options["in_keys"] = network.in_keys or options["in_keys"]
    else:
        options["device"] = args.device
    if args.bonus == "ec":
        return EpisodicCuriosityTransform(network, **options).build(env)
    options = runs.get_task_settings(args.task).get_paper_options(network is None) | options
    curiosity = EpisodicCuriosityTransform.paper(network, full_network=args.full_network, **options)
    if curiosity.build(env).trainer is not None:
        curiosity.trainer.loss.continuity = 0
    return curiosity


def pretrain_network(args: Args, run: runs.Run, trainer: ReachabilityTrainer) -> int:
    """Trains the paper's network on a random policy, and returns the number of frames used."""
    frames_per_batch = args.envs * args.steps
    batch_count = math.ceil(min(args.pretrain_frames, args.frames / 4) / frames_per_batch)
    task = runs.get_task_settings(args.task).pretrain_task or args.task
    env = runs.create_env(run.config | {"task": task}, args.envs, args.seed + 10**6)
    frame_count = batch_count * frames_per_batch
    collector = Collector(env, frames_per_batch=frames_per_batch, total_frames=frame_count)
    for batch in collector:
        trainer.update(batch)
    collector.shutdown()
    trainer.train(frame_count // 64)
    return frame_count


class PPO:
    """TorchRL's GAE and ClipPPOLoss on an actor-critic with shared features."""

    def __init__(self, args: Args, policy: runs.ActorCritic) -> None:
        self.args, self.policy = args, policy
        self.gae = GAE(gamma=args.gamma, lmbda=args.gae_lambda, value_network=None, vectorized=True)
        self.loss = ClipPPOLoss(
            policy,
            # The policy's forward pass has already written the value.
            TensorDictModule(nn.Identity(), ["state_value"], ["state_value"]),
            entropy_coeff=args.entropy if policy.is_discrete else 0.0,
            critic_coeff=0.5,
            loss_critic_type="l2",
            normalize_advantage=True,
            functional=False,
            log_explained_variance=False,
        )
        self.gae.to(args.device)
        self.loss.to(args.device)
        self.parameters = list(policy.parameters())
        self.optimizer = torch.optim.Adam(self.parameters, args.lr, eps=1e-5, fused=True)

    def update(self, batch: TensorDictBase) -> dict[str, float]:
        """Trains on a batch of shape [envs, time], and returns metrics."""
        policy = self.policy
        batch = batch.copy().set(("next", "state_value"), policy.compute_next_values(batch))
        keys = [*policy.in_keys, "action", "action_log_prob", "advantage", "value_target"]
        samples = policy.shrink_images(self.gae(batch).select(*keys).reshape(-1))
        policy.update_value_scale(samples["value_target"])
        for _ in range(self.args.epochs):
            for minibatch in samples[torch.randperm(len(samples))].split(self.args.minibatch):
                losses = self.loss(minibatch)
                critic_loss = losses["loss_critic"] / policy.value_scale**2
                (losses["loss_objective"] + losses.get("loss_entropy", 0) + critic_loss).backward()
                nn.utils.clip_grad_norm_(self.parameters, 0.5, foreach=True)
                self.optimizer.step()
                self.optimizer.zero_grad()
        policy.update_input_statistics(samples)
        return {"entropy": float(losses["entropy"])} if "entropy" in losses else {}


def create_collector(args: Args, run: runs.Run, policy: runs.ActorCritic) -> Any:
    """Steps the envs on the CPU: in this process, in worker processes or on Ray."""
    worker_count, seed = max(1, args.workers), 1000 * args.seed + run.log.frames
    create_env = functools.partial(runs.create_env, run.config, args.envs // worker_count)
    factories = [functools.partial(create_env, seed + index) for index in range(worker_count)]
    options = {"frames_per_batch": args.envs * args.steps}
    if (device := policy.value_scale.device).type != "cpu":
        options |= {"policy_device": device, "env_device": "cpu", "storing_device": "cpu"}
    env_options = {"auto_register_policy_transforms": False}
    if args.collector == "ray":
        from torchrl.collectors.distributed import RayCollector

        options |= {"total_frames": 2**62, "collector_kwargs": env_options, "sync": True}
        options["ray_init_config"] = {"include_dashboard": False}
        options["remote_configs"] = {"num_cpus": 0}
        if device.type == "cuda":
            options["remote_configs"]["num_gpus"] = 1 / worker_count
        collector = RayCollector(factories, policy, **options)
        collector.update_policy_weights_(policy)
        return collector
    if args.workers:
        # The workers inherit this handler, so only the learner handles Ctrl-C.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        options["weight_sync_schemes"] = {"policy": SharedMemWeightSyncScheme(atomic=True)}
        collector = MultiSyncCollector(factories, policy, cat_results=0, **env_options, **options)
        signal.signal(signal.SIGINT, handler)
        return collector
    return Collector(factories[0](), policy, **env_options, **options)


def train(args: Args, bonus_factory: Callable[[Args, EnvBase], Any] = create_bonus) -> None:
    with runs.Run(asdict(args)) as run:
        args = Args(**run.settings)
        torch.manual_seed(args.seed)
        torch.set_num_threads(1)  # The networks are small, and the simulators use the other cores.
        policy, env = run.create_policy()
        ppo, bonus = PPO(args, policy), bonus_factory(args, env)
        run.start(policy, ppo.optimizer, bonus)
        if args.bonus == "ec-paper" and args.network is None and args.pretrain_frames:
            if not run.log.frames:
                run.add_pretraining_frames(pretrain_network(args, run, bonus.trainer))
            bonus.requires_grad_(False)
        collector = create_collector(args, run, policy)
        run.callback(collector.shutdown)

        batches = iter(collector)
        progress = tqdm(total=args.frames, initial=run.log.frames, unit="frame", unit_scale=True)
        run.reset_timer()
        with StopOnSignal() as stop, progress:
            while not (stop.requested or run.is_finished):
                batch, metrics = next(batches).reshape(args.envs, -1).to(args.device), {}
                if bonus is not None:
                    batch = bonus(batch)
                    metrics = bonus.health()
                metrics |= ppo.update(batch)
                if metrics.get("bonus") and run.log.rows and "scale" in run.log.rows[-1]:
                    ratio = metrics["scale"] / run.log.rows[-1]["scale"]
                    policy.rescale_values(batch["next", "reward"], metrics["bonus"], ratio)
                if args.workers or args.collector == "ray":
                    collector.update_policy_weights_(policy)
                row = run.record_batch(batch, metrics)
                postfix = {name: row.get(name, 0) for name in ("task_return", "success_rate")}
                progress.set_postfix(postfix, refresh=False)
                progress.update(batch.numel())
            run.save()

        if args.bonus in ("ec", "ec-paper"):
            bonus.network.save(args.out / "network.pt")
        columns = ["success_rate", "task_return", *(["cells"] if run.log.coverage else [])]
        curves = {args.bonus: [args.out]}
        learning_curves(curves, args.out / "curve.png", figures=columns, title=args.task)
        if not run.is_finished:
            sys.exit(f"Stopped at {run.log.frames:,} frames. Continue: --resume --out {args.out}")
        run.finish()
    outcome = f"Solved at {run.log.solved_at:,} frames" if run.log.solved_at else "Not solved"
    print(f"{outcome}. {run.log.seconds:.0f} s of training. The results are in {args.out}.")


def main() -> None:
    try:
        args = tyro.cli(Args)
        if args.resume:  # The saved settings become the defaults, so a changed flag is detected.
            args = tyro.cli(Args, default=Args(**runs.read_settings(args.out)))
        train(args)
    except runs.RunError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
