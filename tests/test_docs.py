"""Each page's Python blocks run, in order."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCKS = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S))
}


@pytest.mark.parametrize("page", BLOCKS)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in BLOCKS[page]:
        if "__main__" in block:  # A whole program, which starts workers.
            Path("program.py").write_text(block, encoding="utf-8")
            subprocess.run([sys.executable, "program.py"], check=True, timeout=240)
        else:
            exec(compile(block, page, "exec"), names)
