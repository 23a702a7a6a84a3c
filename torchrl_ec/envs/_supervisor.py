"""Runs one ViZDoom engine, and cleans up after it if its owner is killed.

Without it, an engine outlives a killed Python process, ignores SIGTERM and keeps its
shared memory. Usage: ``python _supervisor.py DIRECTORY ENGINE [ENGINE ARGUMENTS]``.
"""

from __future__ import annotations

import glob
import os
import shutil
import subprocess
import sys
import threading


def supervise_engine(directory: str, command: list[str]) -> None:
    owner = os.getppid()
    # Leave the terminal's process group, so that Ctrl-C is the owner's to handle.
    os.setsid()
    # The engine writes its settings into the working directory.
    engine = subprocess.Popen(command, cwd=directory)
    waiter = threading.Thread(target=engine.wait)
    waiter.start()
    while waiter.is_alive() and os.getppid() == owner:
        waiter.join(timeout=0.25)
    if os.getppid() != owner:
        engine.kill()
        instance = command[command.index("+viz_instance_id") + 1]
        for path in glob.glob(f"/dev/shm/ViZDoom*{instance}"):
            os.remove(path)
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    supervise_engine(sys.argv[1], sys.argv[2:])
