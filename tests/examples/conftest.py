import importlib
import shlex
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL_RUN = "--envs 2 --steps 32 --frames 128 --episode-steps 20 --held-out-episodes 2"


@pytest.fixture
def import_example(monkeypatch):
    for directory in (EXAMPLES, EXAMPLES / "benchmarks"):
        monkeypatch.syspath_prepend(directory)
    return importlib.import_module


@pytest.fixture
def run_ppo(import_example, monkeypatch, tmp_path):
    """Runs examples/ppo.py in this process, and returns the run directory.

    The run is small unless ``flags`` has --frames or --resume.
    """

    def run_with_flags(flags, out=tmp_path / "run"):
        defaults = "" if "--frames" in flags or "--resume" in flags else SMALL_RUN
        out_flags = ["--out", str(out)] if out else []
        monkeypatch.setattr(sys, "argv", ["ppo", *shlex.split(f"{defaults} {flags}"), *out_flags])
        import_example("ppo").main()
        return out

    return run_with_flags
