"""Outliers, the index of scans, and a scan's own page."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st

from mssmplus_app.cli import main
from mssmplus_app.cohort.outliers import find_outliers, list_outliers
from mssmplus_app.demo.cli import main as demo
from mssmplus_app.io.files import read_json, write_json
from mssmplus_app.io.scans import Scan
from mssmplus_app.io.selection import read_people
from mssmplus_app.reports import index
from mssmplus_app.reports.index import write_index

FAULT = "</script><img src=x onerror=alert(1)>"


def scans_at(sites, rng, **figures):
    """Each site has its own usual contrast, ten SD from the next one's."""
    table = pd.DataFrame({"session_id": None, "vendor": "A", "site": sites, **figures})
    contrast = 0.7 + 0.02 * pd.factorize(table["site"])[0] + rng.normal(0, 0.002, len(table))
    return table.assign(participant_id=[f"sub-{row}" for row in table.index], MedianContrast=contrast)


@pytest.mark.parametrize("spreads", [-17, 17])
def test_an_outlier_is_found_on_either_side_of_its_own_site(rng, spreads):
    table = scans_at(np.repeat(["x", "y", "z"], 20), rng, InvalidShare=0.0)
    table.loc[25, "MedianContrast"] += 0.002 * spreads
    table.loc[[5, 45], "InvalidShare"] = 0.0001, 0.08
    found = find_outliers(table)
    assert list(list_outliers(found)["participant_id"]) == ["sub-25", "sub-45"]
    assert found["outlier"][25].endswith("too low" if spreads < 0 else "too high")
    assert found["compared_with"][25] == "site y"


def test_a_small_site_is_compared_with_its_vendor_and_a_small_cohort_with_no_one(rng):
    table = scans_at(["x"] * 12 + ["y"] * 3 + ["z"] * 3, rng).assign(vendor=["A"] * 15 + ["B"] * 3)
    assert list(find_outliers(table)["compared_with"][[0, 12, 15]]) == ["site x", "vendor A", "all scans"]
    assert find_outliers(table[:9])[["compared_with", "outlier"]].isna().all(axis=None)
    assert find_outliers(table.drop(columns="MedianContrast"))["compared_with"].isna().all()


def test_small_sites_make_few_false_outliers(rng):
    assert find_outliers(scans_at(np.repeat(range(200), 10), rng))["outlier"].count() < 10


@given(st.permutations(range(30)))
def test_the_order_of_the_scans_changes_no_verdict(order):
    table = scans_at(np.repeat(["x", "y", "z"], [14, 11, 5]), np.random.default_rng(0))
    pd.testing.assert_frame_equal(find_outliers(table.loc[order]).sort_index(), find_outliers(table))


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """One scan that the participant level measured."""
    root = tmp_path_factory.mktemp("scans")
    assert demo([str(root / "bids"), "--people", "1"]) == 0
    assert main([str(root / "bids"), str(root / "out"), "participant", "--space", "fsaverage5", "--nprocs", "1"]) == 0
    return root / "out"


def add_scan(output, scan, reasons=(), **figures):
    """A further scan with the first one's pictures, and with these changes to its figures."""
    first, folder = output / "sub-001/anat", scan.anat_dir(output)
    folder.mkdir(parents=True)
    for path in first.glob("*_qc.*"):
        shutil.copy(path, folder / path.name.replace("sub-001", scan.name))
    sidecar = next(first.glob("*_hemi-L_*_thickness.json"))
    record = read_json(sidecar)
    record["Quality"] |= {"Passed": not reasons, "Reasons": reasons}
    for name, change in figures.items():
        record["Quality"]["Figures"][name] += change
    write_json(folder / sidecar.name.replace("sub-001", scan.name), record)
    (output / f"{scan.participant_id}.html").touch()
    return scan


@pytest.fixture
def output(measured, tmp_path, rng):
    """Fifteen scans, of which one failed and one is odd."""
    output = shutil.copytree(measured, tmp_path / "out")
    scans = [add_scan(output, Scan(f"1{n:02}"), MedianThickness=rng.uniform(0.01, 0.1)) for n in range(12)]
    scans += [add_scan(output, Scan("odd", "B"), MedianContrast=-0.1), add_scan(output, Scan("broken"), [FAULT])]
    write_index(output, scans)
    return output


def listed(output):
    return [
        each.get_text() for each in BeautifulSoup((output / "index.html").read_text(), "html.parser").select("ol a")
    ]


def test_the_index_lists_the_worst_first_and_follows_the_folder(output):
    assert listed(output)[:2] == ["sub-broken", "sub-odd_ses-B"] and len(listed(output)) == 15
    before = (output / "index.html").read_bytes()
    (output / "index.js").write_text("const COH")
    assert write_index(output, []).read_bytes() == before
    shutil.rmtree(output / "sub-broken")
    write_index(output, [])
    assert listed(output)[0] == "sub-odd_ses-B"
    assert not any(str(output.parent.parent) in path.read_text() for path in output.glob("*.*[ls]"))


def test_jobs_side_by_side_lose_no_scan_and_read_no_finished_one(output, monkeypatch):
    read, real = [], index.read_record
    monkeypatch.setattr(index, "read_record", lambda path: read.append(path.name) or real(path))
    scans = [add_scan(output, Scan("001", f"later{n}")) for n in range(2)] + [add_scan(output, Scan("new"))]
    with ThreadPoolExecutor(3) as jobs:
        list(jobs.map(lambda scan: write_index(output, [scan]), scans))
    assert {scan.name for scan in scans} < set(listed(output))
    assert {name.partition("_")[0] for name in read} == {"sub-001", "sub-new"}


def test_a_person_steps_through_the_scans_and_saves_a_list_for_exclude(output, visit):
    page = visit(output / "index.html")
    assert FAULT in page.inner_text("#verdict")
    page.keyboard.press("ArrowDown")
    assert "sub-odd_ses-B passed, but is unusual. Median gray/white ratio is" in page.inner_text("#verdict")
    page.wait_for_function("() => [...document.images].every(each => each.naturalWidth > 500)")
    for key in ("x", "j", "x", "j", "x", "x", "o", "z"):
        page.keyboard.press(key)
    assert not page.is_visible(".outlines")
    assert page.locator(".pictures").bounding_box()["width"] > 2 * page.locator(".frame").bounding_box()["width"]
    page.reload()
    assert page.inner_text("[aria-current]") == listed(output)[3]
    with page.expect_download() as saved:
        page.keyboard.press("s")
    saved.value.save_as(path := output / saved.value.suggested_filename)
    assert {scan.name for scan in read_people(path)} == set(listed(output)[1:3])


def test_a_page_shows_where_its_scan_stands_in_a_cohort_that_grew_later(output, visit, tmp_path):
    page = visit(output / "sub-001.html")
    assert "of 15, counted from the worst" in page.inner_text(".standing")
    assert "lower than 85%" in page.inner_text("[data-figure=MedianThickness]")  # 12 of the 14 others
    assert page.locator(".marks p").first.inner_text().split() == ["L", "R"]
    page.click(".frame")
    assert page.locator(".pictures").bounding_box()["width"] > 2 * page.locator(".frame").bounding_box()["width"]
    page.uncheck(".slices input")
    assert not page.is_visible(".outlines")
    alone = visit(shutil.copy(output / "sub-001.html", tmp_path / "mailed.html"))
    assert not alone.locator("a").count()
    assert alone.evaluate("[...document.images].every(each => each.naturalWidth)")


@pytest.mark.parametrize("name", ["index.html", "sub-001.html"])
def test_the_pages_fit_a_phone(output, visit, name):
    assert visit(output / name, 390).evaluate("document.documentElement.scrollWidth") == 390
