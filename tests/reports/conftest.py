"""Real runs on small simulated cohorts, their pages as a script reads them, and a browser."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
from bs4 import BeautifulSoup

from mssmplus_app.cli import main

QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


@dataclass
class Run:
    """A group run's folder."""

    folder: Path

    def read(self, name):
        return pd.read_csv(self.folder / f"{name}.tsv", sep="\t")

    @property
    def page(self):
        return BeautifulSoup((self.folder / "report.html").read_text("utf-8"), "html.parser")

    def text(self, selector="main"):
        return " ".join(self.page.select_one(selector).get_text().split())

    @property
    def findings(self):
        """Those of the first screen."""
        return self.text(".opening .findings")

    @property
    def methods(self):
        return (self.folder / "methods.txt").read_text("utf-8")

    def table(self, title):
        block = next(each.parent for each in self.page.select("summary") if each.get_text().startswith(title))
        rows = [[cell.get_text() for cell in row.select("td")] for row in block.select("tbody tr")]
        return pd.DataFrame(rows, columns=[cell.get_text() for cell in block.select("th")])

    def copy(self, folder):
        return Run(shutil.copytree(self.folder, folder))


@pytest.fixture(scope="session")
def run_group():
    def run(root, name, *options):
        quick = "--nprocs", 1, "--permutations", 99, "--folds", 2
        assert (
            main([str(each) for each in (root / "bids", root / "out", "group", "--name", name, *quick, *options)]) == 0
        )
        return Run(root / "out/group" / name)

    return run


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET.split())


@pytest.fixture
def visit(browser):
    """Open a file. The test fails if a script does, or if the page asks the network for anything."""
    context, faults = browser.new_context(), []
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("request", lambda request: request.url.startswith("http") and faults.append(request.url))

    def open_page(path, width=1366, height=680):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": height})
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert not faults
