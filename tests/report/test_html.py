"""The HTML page. The slow tests open it in Chromium, which needs `chromium` and `chromedriver` on the PATH."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from replay_trainer.evaluate import Report, Slice, compare
from tests import bytewise
from tests.bytewise import END, says

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"><!-- REPORT_DATA ${1}"


@pytest.fixture(scope="module")
def report():
    tokenizer = bytewise.tokenizer(words=["teal", "pink", HOSTILE])
    base = says("?", "teal", END) | says("!", "teal")
    models = [bytewise.scripted(tokenizer, script) for script in (base, base | says("!", HOSTILE, END))]
    rows = [{"prompt": f"Flag {number} {'?!'[number % 4 == 0]}", "answer": "teal"} for number in range(120)]
    data = {"<b>flags</b>": Slice(rows, chat=False), "logs": Slice(rows[:8], metric="drift", chat=False)}
    found = compare(*models, data, tokenizer, "accuracy=5", progress=False)
    history = [{"step": step, "drops": {"<b>flags</b>": step / 4, "logs": None}} for step in (0, 50, 100)]
    return replace(found, history=history)


def test_items_stay_out_of_a_models_folder_unless_asked_for(report):
    Path("model/_replay").mkdir(parents=True)
    for name, options in {"model/a": {}, "model/_replay/b": {}, "model/c": {"include_examples": True}}.items():
        report.save_html(f"{name}.html", **options)
    quotes = ["Flag 4" in Path(f"model/{name}.html").read_text() for name in ("a", "_replay/b", "c")]
    assert quotes == [False, True, True]
    with pytest.raises(ValueError, match="could be uploaded"):
        report.save_jsonl("model/items.jsonl")


def test_a_loaded_report_has_a_page_of_its_examples_and_no_items(report):
    report.save("report.json")
    loaded = Report.load("report.json")
    loaded.save_html("page.html")
    assert "Flag 4" in Path("page.html").read_text() and "<img" not in Path("page.html").read_text()
    with pytest.raises(ValueError, match="no items"):
        loaded.save_jsonl("items.jsonl")


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    if not shutil.which("chromedriver"):
        pytest.skip("Chromium's driver is not installed.")
    options = webdriver.ChromeOptions()
    options.add_argument("--headless=new")
    options.add_argument("--disable-background-networking")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root without this.
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def open_page(browser, report):
    report.save_html("page.html")
    browser.get(Path("page.html").resolve().as_uri())
    return lambda selector: browser.find_elements("css selector", selector)


@pytest.mark.slow
def test_the_page_shows_text_as_text_and_loads_nothing(browser, report):
    find = open_page(browser, report)
    assert find("#verdict")[0].text.startswith("Verdict: fail")
    assert HOSTILE in find("#items article")[0].text and "<b>flags</b>" in find("table")[0].text
    assert not find("img") and browser.title != "run"
    assert len(find("#tables svg circle")) == 2 and len(find("#curves polyline")) == 2
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


@pytest.mark.slow
def test_search_filters_paging_and_drift_colours(browser, report):
    find = open_page(browser, report)
    assert len(find("#items article")) == 50
    find("#more")[0].click()
    assert len(find("#items article")) == 100
    find("#regressions")[0].click()
    assert find("#count")[0].text == "32 of 128 items"
    find("#search")[0].send_keys("FLAG 4 ")
    assert find("#count")[0].text == "2 of 128 items"
    find("#slice option")[2].click()
    tokens = find("#items pre span")
    assert [token.text for token in tokens] == ["teal", "∎"]
    assert [token.value_of_css_property("background-color").endswith(", 0)") for token in tokens] == [False, True]


@pytest.mark.slow
def test_many_items_fit_a_phone_and_only_a_page_of_them_is_drawn(browser, report):
    metrics = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    find = open_page(browser, replace(report, items=report.items[:100] * 200))
    assert find("#count")[0].text == "20,000 of 20,000 items" and len(find("#items article")) == 50
    assert browser.execute_script("return document.documentElement.scrollWidth") == 360
