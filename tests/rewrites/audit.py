"""A pytest plug-in that counts what the tests really put through each rewrite.

A property test that obliges no rewrite to fire always fails. With `--audit` the run also fails unless every rewrite
had a property test over shapes and over opsets, and a near miss. `python dev.py test` runs the whole suite that way.
"""

from collections import Counter

import pytest

from npufit.rewrites.registry import all_rewrites

# What was seen, as (rewrite id, sort, example): the sorts are "shapes", "opsets" and "near miss".
SEEN = set()
HAD_TO_FIRE = []  # in the running test: for each graph that was offered to a family, whether a rewrite had to take it
_NEEDED = {
    "shapes": (2, "property test over shapes"),
    "opsets": (2, "property test over opsets"),
    "near miss": (1, "near miss"),
}


def gaps(seen):
    examples = Counter((rewrite_id, sort) for rewrite_id, sort, _ in seen)
    for rewrite_id in all_rewrites():
        yield from (
            f"{rewrite_id}: no {what}" for sort, (least, what) in _NEEDED.items() if examples[rewrite_id, sort] < least
        )


def pytest_addoption(parser):
    parser.addoption("--audit", action="store_true", help="fail if a rewrite lacks a property test or a near miss")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    HAD_TO_FIRE.clear()
    result = yield
    assert any(HAD_TO_FIRE) or not HAD_TO_FIRE, "no rewrite had to take any example, so nothing may have been tested"
    return result


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    SEEN.update(map(tuple, getattr(node, "workeroutput", {}).get("audit", ())))


def pytest_sessionfinish(session):
    config = session.config
    if hasattr(config, "workeroutput"):
        config.workeroutput["audit"] = list(SEEN)
    elif config.getoption("audit") and any(gaps(SEEN)):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("audit"):
        terminalreporter.section("audit of the rewrites")
        terminalreporter.line(
            "\n".join(gaps(SEEN)) or f"All {len(all_rewrites())} have property tests and a near miss."
        )
