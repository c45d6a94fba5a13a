"""The HTML report, in a real browser, on a model of 1,000 nodes."""

import shutil

import numpy as np
import onnx
import pytest
from inspect_models import chain_pair, mlp_pair, random, run, write_feeds

import qtool
from qtool.decisions import METADATA_KEY, Decision, Decisions

HOSTILE = '</td><script>window.hacked = 1</script><img src="x">'
QUIET = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update "
    "--disable-sync"
)
ROWS = "#items tbody tr:not([hidden])"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=QUIET.split())


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    reference, model = chain_pair(folder, 250, name=HOSTILE)
    feeds = write_feeds(folder / "feeds", t0=(8, 16))
    result = run(model, "--reference", reference, "--data", feeds, "--html", folder / "report.html", "--min-sqnr", 99)
    assert result.exit_code == 1  # the page is written even so
    return folder / "report.html"


@pytest.fixture
def visit(browser):
    """Opens a file, and checks afterwards that it fetched nothing else and logged no error."""
    page, seen, opened = browser.new_page(viewport={"width": 1280, "height": 900}), [], []
    page.on("request", lambda request: seen.append(request.url))
    page.on("console", lambda message: seen.append(message.text))
    page.on("pageerror", lambda error: seen.append(str(error)))

    def open_file(path):
        opened.append(path.as_uri())
        page.goto(path.as_uri())
        return page

    yield open_file
    page.close()
    assert seen == opened


def test_the_charts_are_drawn(visit, report):
    page = visit(report)
    assert page.locator("#errors .dot").count() == 251 and page.locator("#errors .worst").count() == 8
    assert page.locator("#times rect.model").count() > 1 and page.locator("#times rect.reference").count() > 0
    assert page.locator("#histograms figure").count() == page.locator("#histograms rect.band").count() == 8
    assert all(chart.bounding_box()["height"] > 40 for chart in page.locator("svg[role=img]").all())
    assert all(bar.bounding_box()["height"] > 5 for bar in page.locator("#times rect").all())
    assert "is below 99 dB" in page.inner_text(".missed")


def test_a_float_kernel_stands_beside_the_int8_one_that_replaced_it(visit, report):
    labels = visit(report).locator("#times text.strong").all_text_contents()
    assert labels[labels.index("MatMul") + 1] == "QLinearMatMul"


def test_names_stay_text(visit, report):
    page = visit(report)
    assert page.evaluate("[window.hacked ?? null, document.images.length, document.scripts.length]") == [None, 0, 1]
    assert page.locator(f"{ROWS} td.name").first.inner_text() == f"{HOSTILE}/0"


def test_the_node_table_searches_filters_and_sorts(visit, report):
    page = visit(report)
    assert page.inner_text("#count") == "250 of 1,000"
    page.fill("#search", "d249_ quantizelinear")
    assert page.locator(f"{ROWS} td.name").all_inner_texts() == ["d249_Q", "d249_DQ"]
    page.fill("#search", "")
    page.select_option("#view", "float")
    assert page.locator(f"{ROWS} td.name").all_inner_texts() == ["d0_Q"]
    page.select_option("#view", "")
    assert page.locator(ROWS).count() == 1000
    page.click("#items th:text-is('Work')")
    assert page.locator(f"{ROWS} td.name").nth(249).inner_text() == f"{HOSTILE}/249"


def test_changed_answers_and_fallbacks_are_shown(visit, tmp_path):
    reference, model = mlp_pair(tmp_path, middle_scale=1)
    proto, moved = onnx.load(model), Decision("float", "kept in float for the floor", False, "MatMul", "", 61.5, 12.0)
    proto.metadata_props.add(key=METADATA_KEY, value=Decisions("default", {"second": moved}).to_json())
    onnx.save(proto, model)
    np.save(tmp_path / "x.npy", random(40, 64))
    options = {"reference": reference, "data": tmp_path / "x.npy", "output_kinds": {"y": "classes"}, "threads": 1}
    changes = qtool.inspect(model, html=tmp_path / "report.html", **options).comparison.changes
    page = visit(tmp_path / "report.html")
    assert "of 40 answers unchanged (" in page.locator(".tile").first.inner_text()
    samples = page.locator(".card:has-text('Answers that changed') td:first-child").all_inner_texts()
    assert changes and samples == [str(change.sample) for change in changes]
    fallback = page.locator(".card:has-text('each fallback') td").all_inner_texts()
    assert fallback[:3] == ["second", "61.5%", "12.0% of the time"]


def test_a_finding_leads_to_its_nodes(visit, tmp_path):
    run(mlp_pair(tmp_path, limit=127)[1], "--html", tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    page.click(".finding:has-text('saturate') button")
    assert page.locator(f"{ROWS} td.name").all_inner_texts() == ["first", "second"]


@pytest.mark.parametrize("width", [1280, 390])
def test_the_page_stays_short_and_never_scrolls_sideways(visit, report, width):
    page = visit(report)
    page.set_viewport_size({"width": width, "height": 900})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("#items").bounding_box()["height"] < 900
