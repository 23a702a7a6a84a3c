"""The ``torchrl-ec`` command, which works on the run directories of ``examples/ppo.py``."""

from __future__ import annotations

import sys

from torchrl_ec._checks import require_module


def main() -> None:
    try:
        for module in ("tyro", "tqdm", "scipy", "matplotlib"):
            require_module(module, "examples")
        import tyro

        from torchrl_ec.cli.commands import COMMANDS

        message = tyro.extras.subcommand_cli_from_dict(
            COMMANDS, prog="torchrl-ec", description=__doc__
        )
    except (ValueError, ImportError, OSError) as error:
        sys.exit(str(error))
    sys.stdout.write(f"{message}\n")
