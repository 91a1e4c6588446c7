"""The manual's commands and code run as they are written."""

import re
import shlex
from pathlib import Path

import pytest

from npufit.rewrites import registry
from tests.support import run_cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/cases.md"])
def test_commands_print_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = [command for block in blocks(page, "console") for command in block.split("$ npufit ")[1:]]
    assert commands
    for command in commands:
        line, *shown = command.splitlines()
        result = run_cli(*shlex.split(line))
        assert result.exit_code == 0 or (line.startswith("check") and result.exit_code == 1), line
        printed = " ".join(result.stdout.split())
        for expected in shown:
            assert expected.strip() == "..." or " ".join(expected.split()) in printed, line


def test_the_worked_rewrite_works(monkeypatch):
    monkeypatch.setattr(registry, "_REWRITES", registry.all_rewrites().copy())
    registry.all_rewrites.cache_clear()
    try:
        for block in blocks("docs/architecture.md", "python"):
            exec(block, {})
        assert "double-to-add" in registry.all_rewrites()
    finally:
        registry.all_rewrites.cache_clear()


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
