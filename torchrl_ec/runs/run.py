"""The life cycle of a training run: its directory, checkpoints, logs and final files."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from torchrl.checkpoint import Checkpoint, CheckpointError, CheckpointRotation, GlobalRNGState
from torchrl.envs import EnvBase
from torchrl.record.loggers import Logger, get_logger

from torchrl_ec.runs import files, migration, tasks
from torchrl_ec.runs.directory import claim_directory, validate_absent
from torchrl_ec.runs.files import RunError
from torchrl_ec.runs.log import RunLog
from torchrl_ec.runs.policy import ActorCritic
from torchrl_ec.runs.settings import resolve_settings

_SETUP_ERRORS = (ValueError, TypeError, KeyError, ImportError, OSError)


class StateReceiver(dict[str, Any]):
    """A checkpoint component that keeps the loaded state dict, so that it can be migrated."""

    def state_dict(self) -> dict[str, Any]:
        return dict(self)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.update(state_dict)


class Run(contextlib.ExitStack):
    """Validates the flags of ``examples/ppo.py``, and owns the run directory until exit.

    Nothing is written before the first batch is recorded, so a failed set-up leaves no files.
    Until :meth:`start` returns, errors that invalid input causes are raised as ``RunError``.

    Args:
        flags: the fields of the example's ``Args``.

    Attributes:
        settings: ``flags``, with the defaults of the task or of the resumed run.
        config: the content of ``config.json``: the settings and the policy's architecture.
        directory: the run directory.
        log: the frame count, the training time and the metrics.
    """

    def __init__(self, flags: Mapping[str, Any]) -> None:
        super().__init__()
        self.settings = resolve_settings(flags)
        self.log = RunLog()
        self._is_started = False
        self._logger: Logger | None = None

    def __enter__(self) -> Self:
        settings = self.settings
        name = f"{settings['task']}-{settings['bonus']}-{settings['seed']}"
        claim = claim_directory(settings["out"], name, resume=settings["resume"])
        self.directory = settings["out"] = self.enter_context(claim)
        self._rotation = CheckpointRotation(self.directory / "checkpoints", keep_last=2)
        self.config = {**settings, "curiosity": json.loads(settings["curiosity"])}
        self.config["policy"] = {"scale_actions": not settings["resume"]}
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        super().__exit__(error_type, error, traceback)
        is_setup_error = isinstance(error, _SETUP_ERRORS) and not self._is_started
        if is_setup_error and not isinstance(error, RunError):
            raise RunError(f"Cannot start the run: {error}") from error

    def create_policy(self) -> tuple[ActorCritic, EnvBase]:
        """Returns an untrained policy on the run's device, and a closed env with the specs."""
        config, is_resumed = self.config, self.settings["resume"]
        if is_resumed:
            config["policy"] |= files.read_json(self.directory / "config.json").get("policy", {})
        with contextlib.closing(tasks.create_env(config, 1, config["seed"])) as env:
            if not is_resumed:
                config["policy"]["inputs"] = tasks.choose_policy_inputs(config["task"], env)
            elif "inputs" not in config["policy"]:
                validate_absent(self.directory, ["policy.pt"], "Move it, then resume.")
                config["policy"]["inputs"] = migration.infer_policy_inputs(config["task"], env)
            self.log.reward_threshold = env.base_env.reward_threshold
            policy = ActorCritic(env, **config["policy"], log_std=config["log_std"])
        return policy.to(config["device"]), env

    def start(self, policy: ActorCritic, optimizer: torch.optim.Optimizer, bonus: Any) -> None:
        """Registers the training state and, for a resumed run, restores it.

        Args:
            policy: the result of :meth:`create_policy`.
            optimizer: the policy's optimiser.
            bonus: None, or an object with ``state_dict()`` and ``load_state_dict()``.
        """
        self._policy = policy
        self._checkpoint = Checkpoint(
            model=policy, optimizer=optimizer, log=self.log, rng=GlobalRNGState()
        )
        if bonus is not None:
            self._checkpoint.register("bonus", bonus)
        if self.settings["resume"]:
            self._restore_checkpoint(optimizer, bonus)
        self._saved_frames, self._saved_seconds = self.log.frames, self.log.seconds
        # Each process starts a new W&B run. The other loggers append to their files.
        self._logged_row_count = 0 if self.settings["logger"] == "wandb" else len(self.log.rows)
        self._is_started = True
        self.reset_timer()

    def _restore_checkpoint(self, optimizer: torch.optim.Optimizer, bonus: Any) -> None:
        if path := self._rotation.latest():
            names = set(Checkpoint.manifest(path)["components"])
            states: dict[str, Any] = {name: StateReceiver() for name in names}
            frames_per_batch = self.settings["envs"] * self.settings["steps"]
            try:
                Checkpoint(**states).load(path, components=names, map_location="cpu")
                migration.migrate_policy_state(states, self._policy, frames_per_batch)
                self._policy.load_state_dict(states.pop("model"))
                optimizer.load_state_dict(states.pop("optimizer"))
                self.log.load_state_dict(states.pop("log"))
                rng_state = states.pop("rng")
                if not torch.cuda.is_available():
                    rng_state.pop("torch_cuda", None)
                if bonus is not None:
                    migration.load_bonus_state(bonus, states)
                GlobalRNGState().load_state_dict(rng_state)
            except (CheckpointError, RuntimeError, OSError, ValueError) as error:
                raise RunError(
                    f"Cannot load {path}: {error} Move it away to resume from the previous one."
                ) from error
        # Results are written after their checkpoint, so later results imply a missing checkpoint.
        has_log = (self.directory / "log.csv").exists()
        rows = files.read_log(self.directory) if has_log else []
        if path is None or (rows and rows[-1]["frames"] > self.log.frames):
            validate_absent(
                self.directory,
                ["log.csv", "summary.json"],
                "Their checkpoint is missing. Restore checkpoints/, or move these files away to "
                f"continue from frame {self.log.frames:,}.",
            )

    @property
    def is_finished(self) -> bool:
        """Whether the frame budget is spent, or the task is solved under ``stop_when_solved``."""
        is_solved = self.settings["stop_when_solved"] and self.log.solved_at is not None
        return is_solved or self.log.frames >= self.settings["frames"]

    def reset_timer(self) -> None:
        """Excludes the time since the last batch from the training time."""
        self._timer_start = time.perf_counter()

    def add_pretraining_frames(self, frame_count: int) -> None:
        """Counts frames that have no row in the log, and the time since the last batch."""
        self.log.frames += frame_count
        self.log.seconds += time.perf_counter() - self._timer_start

    def record_batch(self, batch: TensorDictBase, metrics: dict[str, float]) -> dict[str, float]:
        """Logs a batch of shape ``[envs, time]``, saves if that is due, and returns its row."""
        self.log.seconds += time.perf_counter() - self._timer_start
        row = self.log.add_batch(batch, metrics)
        self._open_logger()
        if self.log.seconds >= self._saved_seconds + self.settings["checkpoint_seconds"]:
            self.save()
        self.reset_timer()
        return row

    def _open_logger(self) -> Logger:
        """On the first call, writes ``config.json`` and creates ``logs/``."""
        if self._logger is None:
            files.write_json(self.directory / "config.json", self.config)
            self._logger = get_logger(self.settings["logger"], str(self.directory), "logs")
        return self._logger

    def save(self) -> None:
        """Writes a checkpoint, then ``policy.pt`` and the logs."""
        logger = self._open_logger()
        if self.log.frames > self._saved_frames:
            self._rotation.save(self._checkpoint, step=self.log.frames)
        self._saved_frames, self._saved_seconds = self.log.frames, self.log.seconds
        tasks.save_policy(self.directory / "policy.pt", self._policy, self.config)
        self.log.write_files(self.directory)
        # The logger receives only checkpointed rows, so resuming never has to delete its files.
        for row in self.log.rows[self._logged_row_count :]:
            logger.log_metrics(row, step=row["frames"])
        self._logged_row_count = len(self.log.rows)

    def finish(self) -> None:
        """Evaluates the saved policy, and writes ``episode.pt`` and the final summary."""
        episode, scores = tasks.evaluate_policy(self.directory / "policy.pt", self.config)
        files.write_episode(self.directory, episode)
        self.log.write_files(self.directory, finished=True, **scores)
