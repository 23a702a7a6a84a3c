"""The HTML page of a run's report."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from torchrl_ec.transforms.diagnosis import Diagnosis

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; max-width: 60rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }
img { max-width: 100% }
th { text-align: left; font-weight: normal; color: #555; padding-right: 2rem; white-space: nowrap }
li.problem { color: #a11; font-weight: 600 }
"""


def _add_element(
    parent: ElementTree.Element, tag: str, text: object = "", **attributes: str
) -> ElementTree.Element:
    """The serialiser escapes every text and attribute."""
    element = ElementTree.SubElement(parent, tag, attributes)
    element.text = str(text)
    return element


def _add_table(parent: ElementTree.Element, entries: Mapping[str, object]) -> None:
    table = _add_element(parent, "table")
    for name, value in entries.items():
        row = _add_element(table, "tr")
        _add_element(row, "th", name)
        _add_element(row, "td", value)


def render_page(
    config: Mapping[str, Any],
    summary: Mapping[str, Any],
    diagnosis: Diagnosis | None,
    images: Mapping[str, Path],
) -> str:
    root, title = (
        ElementTree.Element("html", lang="en"),
        f"{config['task']}, bonus {config['bonus']}",
    )
    head, body = _add_element(root, "head"), _add_element(root, "body")
    _add_element(head, "meta", charset="utf-8")
    _add_element(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add_element(head, "title", title)
    _add_element(head, "style", _STYLE)
    _add_element(body, "h1", title)
    solved_at = summary["solved_at"]
    results = {
        "Run directory": config["out"],
        "Training": f"{summary['frames']:,} frames in {summary['seconds']:.0f} s",
        "Solved": f"At {solved_at:,} frames" if solved_at else "No",
        "Success rate of the last 50 episodes": f"{summary['success_rate']:.0%}",
    }
    _add_table(body, results)
    _add_element(body, "h2", "Diagnosis")
    findings = _add_element(body, "ul")
    if diagnosis is None:
        _add_element(findings, "li", "The log has no metrics of a bonus to diagnose.")
    for finding in diagnosis or ():
        text = f"Problem: {finding.text} {finding.remedy}" if finding.remedy else finding.text
        _add_element(findings, "li", text).set("class", "problem" if finding.remedy else "ok")
    for heading, path in images.items():
        _add_element(body, "h2", heading)
        source = (
            f"data:image/{path.suffix[1:]};base64,{base64.b64encode(path.read_bytes()).decode()}"
        )
        _add_element(body, "img", src=source, alt=heading)
    _add_element(body, "h2", "Settings")
    _add_table(
        body, {k: v for k, v in config.items() if v is not None and k not in ("policy", "out")}
    )
    return "<!DOCTYPE html>\n" + ElementTree.tostring(root, "unicode", method="html")
