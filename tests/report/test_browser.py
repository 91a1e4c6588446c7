"""The pages in a real browser."""

import shutil

import numpy as np
import onnx
import pytest
from playwright.sync_api import sync_playwright

import npufit
from tests.report.cases import GATE, GATE_RULE, example, faulty_node, saved, traced
from tests.support import model, run_cli

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium on PATH")
HOSTILE = [
    "</script><script>window.hacked=1</script>",
    "<img src=x onerror=window.hacked=1>",
    "'\"><svg onload=window.hacked=1>",
    "<!--<script>",
    "{{ 7 * 7 }} &amp; `x` ${y}",
    "__proto__",
]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens a file. It must raise no error and ask for nothing else."""
    page, troubles = browser.new_page(), []
    page.on("pageerror", troubles.append)
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or troubles.append(request.url))

    def visit(path):
        page.goto(path.as_uri())
        return page

    yield visit
    page.close()
    assert troubles == []


def test_a_click_shows_the_details_and_the_search_filters(visit, tmp_path):
    run_cli("check", saved(tmp_path), *GATE, "--html", tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    assert "Not whole: 2 NPU partitions" in page.inner_text("#answer")
    page.locator(".box.npu").first.click()
    assert GATE_RULE not in page.inner_text("#details")
    page.click(".box.cpu")
    for expected in ("1\u00d764\u00d724\u00d740", GATE_RULE, "reported", "broadcast-by-resize"):
        assert expected in page.inner_text("#details")
    page.click('.filter[data-kind="fallback"]')
    assert page.locator(".card:visible").count() == 1
    page.fill("#search", "no such thing")
    assert page.locator(".card:visible").count() == 0 and page.is_visible("#nothing")
    page.fill("#search", "CHANNEL-GATE")
    assert page.locator(".card:visible").count() == 1


def test_hostile_names_stay_text(visit, tmp_path):
    proto = example()
    others = [node for node in proto.graph.node if node != faulty_node(proto)]
    for node, name in zip([faulty_node(proto), *others], HOSTILE):
        node.name = name
    onnx.save(proto, path := tmp_path / "<b>&.onnx")
    run_cli("fix", path, *GATE, "-o", tmp_path / "out.onnx", "--html", tmp_path / "fix.html")
    run_cli("check", path, *GATE, "--html", tmp_path / "check.html")
    for name in ("fix.html", "check.html"):
        page = visit(tmp_path / name)
        assert page.inner_text("h1 b") == "<b>&.onnx"
        for hostile in HOSTILE:
            page.fill("#search", hostile)
            page.locator("#matches button").first.click()
            assert page.locator("#details h2").first.inner_text().startswith(hostile)
        assert page.evaluate("[window.hacked, document.scripts.length, document.images.length]") == [None, 2, 0]


def test_fix_shows_before_beside_after(visit, tmp_path):
    run_cli("fix", saved(tmp_path), *GATE, "-o", tmp_path / "out.onnx", "--html", tmp_path / "r.html")
    before, after = visit(tmp_path / "r.html").locator(".view").all()
    assert before.bounding_box()["y"] == after.bounding_box()["y"]
    assert (before.locator(".box.cpu").count(), after.locator(".box.cpu").count()) == (1, 0)
    assert after.locator(".box.new.selected").count() > 1


def test_compare_plots_the_error_and_holds_the_heat_maps(visit, tmp_path):
    run_cli("compare", *traced(tmp_path), "--html", tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    assert "depthwise (Conv)" in page.inner_text("#answer")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
    heights = {
        dot.get_attribute("data-node"): float(dot.get_attribute("cy")) for dot in page.locator("#plot circle").all()
    }
    assert min(heights, key=heights.get) == "depthwise"
    page.locator("#plot circle").first.click()
    assert "stem (Conv)" in page.inner_text("#details")


def test_compare_draws_an_unsure_layer_and_links_a_repeated_culprit(visit, tmp_path):
    text = "(float[1,4,8,8] x) => (a, b, y) { [first] a = Relu(x) [middle] b = Cos(x) [second] y = Relu(b) }"
    x = np.random.default_rng(0).normal(size=(1, 4, 8, 8)).astype(np.float32)
    traces = {"a": np.zeros_like(x), "b": np.cos(x), "y": np.zeros_like(x)}
    result = npufit.compare(model(text), inputs={"x": x}, traces=traces)
    assert [one.same_as for one in result.culprits] == [None, "first"]
    result.layers[1].status = "unsure"
    (tmp_path / "r.html").write_text(result.to_html(), "utf-8")
    page = visit(tmp_path / "r.html")
    assert page.locator("#plot circle.unsure").count() == page.locator(".box.unsure").count() == 1
    (card,) = page.locator('.card[data-kind="wrong-result"]').all()
    card.get_by_role("button", name="second").click()
    assert "second (Relu)" in page.inner_text("#details")


def test_a_large_graph_is_collapsed_and_any_node_can_be_reached(visit, tmp_path):
    steps = " ".join(f"[n{at}] t{at + 1} = {'Relu' if at % 3 else 'Celu'}(t{at})" for at in range(1500))
    npufit.check(model(f"(float[1,4,8,8] t0) => (t1500) {{ {steps} }}"), "tda4vh", html=tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    assert (drawn := page.locator(".box").count()) < 200
    page.locator(".box.group").last.click()
    assert page.locator(".box").count() > drawn
    page.fill("#search", "n1499")
    page.click("#matches button")
    assert page.text_content(".box.selected title") == "n1499"


def test_the_page_runs_inside_a_notebook_frame(visit, tmp_path):
    (tmp_path / "n.html").write_text(
        f"<meta charset=utf-8>{npufit.check(example(), 'tda4vh@9.2')._repr_html_()}", "utf-8"
    )
    assert GATE_RULE in visit(tmp_path / "n.html").frame_locator("iframe").locator("#details").inner_text()
