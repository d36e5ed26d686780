"""The HTML report, in a real browser."""

import os
import shutil

import pytest

import npufit

from graphs import of, shuffled
from networks import Builder, small_face_net

pytestmark = pytest.mark.slow
HOSTILE = "</script><b>"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    page, errors = browser.new_page(viewport={"width": 1280, "height": 720}), []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.on("request", lambda r: r.is_navigation_request() or errors.append(r.url))

    def visit(path):
        page.goto(path.as_uri())
        return page

    yield visit
    page.close()
    assert errors == []


def long_chain():
    net, x = Builder(), "x"
    for place in range(2000):
        x = net.op({300: "Sin", 1700: "Cos"}.get(place, "Relu"), x)
    net.nodes[1700].name = HOSTILE
    return net.model([1, 8, 4, 4], 17)


def test_a_click_on_a_finding_shows_its_node_among_2000(save, tmp_path, visit):
    from playwright.sync_api import expect

    npufit.check(save(long_chain()), "rk3588", report=tmp_path / "check.html")
    page = visit(tmp_path / "check.html")
    row = page.locator(".row", has_text=HOSTILE)
    expect(row).not_to_be_in_viewport()
    page.locator(".finding", has_text="Cos").locator("p").first.click()
    expect(row).to_be_in_viewport()
    assert page.locator(".row.selected .name").inner_text() == HOSTILE
    assert page.locator("script").count() == 1
    assert page.locator(".row").count() == page.locator("b").count() == 2001
    assert page.locator(".row.cpu").count() == 2


def test_a_bundles_report(save, tmp_path, visit):
    page = visit(npufit.build(save(small_face_net()), "cpu", tmp_path / "bundle").report)
    assert page.locator("h1").inner_text().startswith("Built")
    assert page.locator("#plot circle").count() > 10


def test_rewrites_lead_to_their_nodes(save, tmp_path, visit):
    page = visit(npufit.build(save(shuffled()), "rk3588", tmp_path / "b", compiler=False).report)
    page.locator("article", has_text="NF501").click()
    assert page.locator(".row.selected .name").inner_text() == "swap"


def test_a_diff_opens_at_its_fault(save, tmp_path, visit):
    models = [of("a = Relu(x) b = Mul(a, k) y = Tanh(b)", k=k) for k in (1.0, 2.0)]
    models[0].graph.node[1].name = HOSTILE
    page = visit(npufit.diff(*map(save, models), report=tmp_path / "diff.html").report)
    assert HOSTILE in page.locator("h1").inner_text()
    assert page.locator(".row.selected.fault .name").inner_text() == HOSTILE
    page.locator("#plot a.inherits").click()
    assert page.locator(".row.selected b").inner_text() == "Tanh"
