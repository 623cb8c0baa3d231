"""The report in a real browser."""

import shutil
from pathlib import Path

import pytest

from tests.makers import BRIEF, affine_onnx
from tests.nights import night, worked

pytestmark = pytest.mark.slow
HOSTILE = "<img src=x onerror=alert(1)><b>&amp;.onnx"


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    # Without a Chromium on the PATH, this is the one that `playwright install chromium` fetches.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()


def test_the_page_draws_offline_and_names_stay_text(command, page, net):
    affine_onnx(HOSTILE)
    command("-m", "model=files", f"model.path={net},'{HOSTILE}'", "batch_size=1,64", *BRIEF, "tracking=none")
    (report,) = Path("outputs").absolute().glob("*/report.html")
    requests, trouble = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    for event in ("pageerror", "dialog"):
        page.on(event, lambda happened: trouble.append(happened.message))
    page.goto(report.as_uri())
    page.wait_for_selector("#chart-4 .bars .point")

    assert page.locator("#chart-0 .trace").count() >= 3
    assert "Pareto front" in page.locator("#chart-0 .legend").text_content()
    marks = {
        "#chart-1 .point": 4,
        "#chart-2 .scatterlayer .js-line": 2,
        "#chart-3 path.box": 4,
        "#chart-4 .bars .point": 12,
    }
    assert {selector: page.locator(selector).count() for selector in marks} == marks
    assert HOSTILE in page.locator("body").inner_text()
    assert HOSTILE in page.locator("#chart-0 .legend").text_content()
    assert page.locator("img, b").count() == 0
    assert (requests, trouble) == ([report.as_uri()], [])

    page.set_viewport_size({"width": 420, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")


def test_a_history_draws_and_labels_stay_text(command, page):
    for day, rate in enumerate([100, 101, 99, 100, 40]):
        night(day, {"metrics": worked(rate), "label_counts": {HOSTILE: 5, "other": 5}, "model.revision": HOSTILE * day})
    command("history", "--html", "history.html", expect=3)
    trouble = []
    for event in ("pageerror", "dialog"):
        page.on(event, lambda happened: trouble.append(happened.message))
    page.goto(Path("history.html").absolute().as_uri())
    page.wait_for_selector("#history-0-3 .point")

    # Five runs, one ring and four changes.
    assert page.locator("#history-0-0 .scatterlayer .point").count() == 10
    assert HOSTILE in page.locator("#history-0-1 .legend").text_content()
    assert "2.50x slower" in page.locator(".conclusion").inner_text()
    assert (page.locator("img, b").count(), trouble) == (0, [])
