"""The page as a user meets it. `make test-browser` installs what these tests need."""

import shutil

import pytest

from dryrank.report.page import render_page
from dryrank.report.reading import from_dict
from tests.report import samples

OFF_THE_NETWORK = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        path = shutil.which("chromium") or pytest.fail("chromium is not on the PATH")
        yield driver.chromium.launch(executable_path=path, args=OFF_THE_NETWORK)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a result's page. An error, a refusal by the policy or a request fails the test."""
    context, troubles = browser.new_context(has_touch=True), []
    file = tmp_path / "page.html"

    def open_page(data, width=1280, height=1000):
        data = samples.data(data) if isinstance(data, str) else data
        file.write_bytes(render_page(from_dict(data) if isinstance(data, dict) else data))
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": height})
        for event in ("pageerror", "dialog"):
            page.on(event, lambda it: troubles.append(str(it)))
        page.on("console", lambda it: it.type != "error" or troubles.append(it.text))
        page.on("request", lambda it: it.url == file.as_uri() or troubles.append(it.url))
        page.goto(file.as_uri())
        return page

    yield open_page
    context.close()
    assert troubles == []
