"""A person's page under ``participant --model``, from reconstructions with several visits."""

import shutil

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from numpy.testing import assert_allclose

import mssmplus_app as mp
from mssmplus_app.app.arguments import parse
from mssmplus_app.app.patient import score_scans
from mssmplus_app.cli import main
from mssmplus_app.demo.dataset import write_dataset
from mssmplus_app.demo.feature_files import write_cohort
from mssmplus_app.demo.simulation import Scenario, Simulation
from mssmplus_app.io.bids import list_scans
from mssmplus_app.io.derivatives import read_record
from mssmplus_app.io.files import read_result, write_json
from mssmplus_app.io.template import find_template
from mssmplus_app.messages import Exit


@pytest.fixture(scope="module")
def clinic(template, tmp_path_factory):
    """Two people's reconstructions, and models of groups and of a number from other people."""
    root = tmp_path_factory.mktemp("clinic")
    write_cohort(
        Simulation(template, Scenario(people=60, effect=2, seed=31)),
        root / "lab",
        root / "features",
        ["thickness", "sulc", "gwcflair"],
    )
    cohort = mp.load_cohort(root / "lab", root / "features", "thickness+sulc", nprocs=1)
    for name, question in (("groups", {}), ("number", {"outcome": "MMSE"}), ("flair", {"features": "gwcflair"})):
        mp.cross_validate(cohort, models="linear", baseline="none", **question).save(root / name)
    write_dataset(root / "bids", Scenario(people=2, case_share=0.5, effect=2, visits=3, seed=32), ["FLAIR"])
    assert score(root, "groups") == Exit.OK
    return root


def score(root, model, *options, output="out"):
    (model,) = root.glob(f"{model}/models/*_linear")
    return main(
        [str(word) for word in (root / "bids", root / output, "participant", "--model", model, "--nprocs", 1, *options)]
    )


def predictions(folder):
    return pd.concat(map(read_result, sorted(folder.glob("sub-*/*/anat/*[0-9]_prediction.tsv"))), ignore_index=True)


def read_page(path):
    return BeautifulSoup(path.read_text("utf-8"), "html.parser")


def test_both_levels_give_each_visit_the_same_score(clinic):
    model = mp.load_model(clinic / "groups/models/thickness+sulc_linear")
    own, batch = predictions(clinic / "out"), model.predict(mp.load_cohort(clinic / "bids", clinic / "out"))

    assert len(own) == len(batch) > 2
    for column in ("probability", "probability_low", "probability_high", "years"):
        assert_allclose(own[column], batch[column], atol=1e-5)
    assert own.conclusion.tolist() == batch.conclusion.tolist()
    assert own.warnings.fillna("").tolist() == batch.warnings.fillna("").tolist()


def test_the_way_leads_from_the_same_start_to_each_persons_probability(clinic):
    sections = [each for path in sorted(clinic.glob("out/sub-*.html")) for each in read_page(path).select(".patient")]
    ways = [[cell.get_text() for cell in each.select(".way .number")] for each in sections]

    assert len({way[0] for way in ways}) == len({str(each.select_one(".way .ticks")) for each in sections}) == 1
    assert [way[-1] for way in ways] == [each.select_one(".tile b").get_text() for each in sections]
    text = " ".join(sections[0].get_text().split())
    assert all(words in text for words in ("other regions", "How much age matters", "How often the model is wrong"))
    assert "Red means thinner" in text and "Purple means shallower" in text


def test_the_listed_regions_are_the_tables_furthest(clinic):
    for path in clinic.glob("out/sub-*/*/anat/*_desc-regions_prediction.tsv"):
        scan, z = path.name.partition("_desc")[0], read_result(path).z_thickness
        listed = (
            read_page(clinic / f"out/{scan[:7]}.html").select_one(f"#{scan}_prediction .deviation").select(".number")
        )
        furthest = z[z.abs() > 1.96].sort_values(key=abs, ascending=False)[:6]
        assert [each.get_text().partition(",")[0] for each in listed] == [f"z = {value:+.1f}" for value in furthest]


def test_the_page_has_a_trajectory_fits_a_phone_and_labels_its_sheets(clinic, visit, tmp_path):
    pypdf, scans = pytest.importorskip("pypdf"), predictions(clinic / "out").participant_id.value_counts()
    page = visit(clinic / f"out/{scans.idxmax()}.html", width=390)

    assert page.locator(".trajectory circle").count() == page.locator(".trajectory tbody tr").count() == scans.max()
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.pdf(path=tmp_path / "page.pdf")
    sheets = [sheet.extract_text() for sheet in pypdf.PdfReader(tmp_path / "page.pdf").pages]
    assert len(sheets) > 2 and all(scans.idxmax() in sheet and "Printed 20" in sheet for sheet in sheets)


@pytest.mark.parametrize(
    ("model", "present", "absent"),
    [("number", "The model puts MMSE between", "probability"), ("flair", "Red means less contrast", "Thickness")],
)
def test_another_kind_of_model_has_its_own_words_and_replaces_the_earlier_score(clinic, model, present, absent):
    shutil.copytree(clinic / "out", clinic / f"{model}-out")
    assert score(clinic, model, "--participant-label", "001", output=f"{model}-out") == Exit.OK
    text = " ".join(read_page(clinic / f"{model}-out/sub-001.html").select_one(".patient").get_text().split())

    assert present in text and absent not in text


def test_a_failed_scan_gets_a_reason_and_no_score(clinic):
    shutil.copytree(clinic / "out", clinic / "failed")
    for sidecar in clinic.glob("failed/sub-001/*/anat/*_space-*.json"):
        write_json(sidecar, read_record(sidecar) | {"Quality": {"Passed": False, "Reasons": ["blank"]}})
    settings = parse(
        [
            str(clinic / "bids"),
            str(clinic / "failed"),
            "participant",
            "--model",
            str(clinic / "groups/models/thickness+sulc_linear"),
        ]
    )
    scans = list_scans(clinic / "failed", ["001"])

    assert (
        score_scans(scans, settings, find_template("fsaverage5", [clinic / "bids/derivatives/freesurfer"])) == Exit.OK
    )
    section = read_page(clinic / "failed/sub-001.html").select_one(".patient")
    assert (
        "No probability is given" in section.get_text() and "blank" in section.get_text() and not section.select("img")
    )
    assert not list(clinic.glob("failed/sub-001/*/anat/*desc-*_prediction*"))
