"""Each kind of question has its own wording, figures and methods text."""

import re
import shutil

import pytest

from mssmplus_app.demo.feature_files import write_cohort
from mssmplus_app.demo.simulation import Scenario, Simulation

THICKNESS = "--features", "thickness"
MAPS, LINEAR = (*THICKNESS, "--analyses", "maps"), (*THICKNESS, "--models", "linear", "covariates")


@pytest.fixture(scope="module")
def root(tmp_path_factory, template):
    root = tmp_path_factory.mktemp("questions")
    scenario = Scenario(
        people=110,
        effect=3,
        case_share=0.3,
        mci_share=0.35,
        visits=4,
        yearly_change=0.4,
        apoe_effect=1.5,
        converters=0.85,
    )
    write_cohort(Simulation(template, scenario), root / "bids", root / "out", ["thickness"])
    return root


@pytest.mark.parametrize(
    ("options", "title", "finding", "figures", "methods"),
    [
        (
            ("--outcome", "MMSE", *LINEAR),
            "MMSE and the cortex",
            "higher MMSE goes with thicker cortex.*predicted MMSE better than chance",
            {"classification_predicted", "cluster_means"},
            "The outcome was MMSE.*We predicted MMSE.*partial r",
        ),
        (
            ("--trend", "CN", "MCI", "AD", *MAPS, "--correction", "tfce"),
            "Trend over CN, MCI and AD",
            "a later stage goes with thinner cortex",
            {"cluster_means"},
            "coded 0 to 2.*earliest with a usable scan.*Threshold-free",
        ),
        (
            ("--interaction", "APOE4", *MAPS),
            "AD against CN, by APOE4",
            "between AD and CN depends on APOE4.*the effect of AD shifts towards thinner cortex",
            {"cluster_means"},
            "both main effects",
        ),
        (
            ("--change", *MAPS),
            "AD against CN: yearly change",
            "the AD group shows more change towards thinner cortex",
            {"cluster_means", "yearly_change"},
            "usable visits.*least-squares slope",
        ),
        (
            ("--converts", "MCI", "AD", "--within", 2, *LINEAR, "--analyses", "classify"),
            "Conversion from MCI to AD within 2 years",
            "MCI converters from stable MCI",
            {"classification_curves"},
            "diagnosed AD within 2 years",
        ),
    ],
    ids=["outcome", "trend", "interaction", "change", "conversion"],
)
def test_a_question_is_reported_in_its_own_words(root, run_group, options, title, finding, figures, methods):
    run = run_group(root, options[0][2:], *options)
    assert run.text("h1") == title
    assert re.search(finding, run.findings)
    assert figures <= {path.stem for path in run.folder.glob("figures/*")}
    assert re.search(methods, run.methods, re.DOTALL)
    assert not re.search(r"\b(nan|None)\b", run.text())


@pytest.mark.parametrize("question", [(), ("--outcome", "MMSE")], ids=["groups", "number"])
def test_a_saved_model_draws_each_persons_trajectory(root, run_group, question):
    name = f"model{len(question)}"
    trained = run_group(root, name, *question, *LINEAR, "--analyses", "classify", "--where", "site=site01,site02")
    run = run_group(root, f"{name}scores", "--model", trained.folder / "models/thickness_linear")
    assert len(run.table("Each person's result")) == len(run.read("classification/predictions")) > 300
    assert "of 110 people" in run.findings
    assert (run.folder / "figures/classification_trajectories.svg").exists()
    assert not re.search(r"\b(nan|None)\b", run.text())


def test_regions_need_no_diagnosis(root, run_group, tmp_path):
    shutil.copytree(root / "bids", tmp_path / "bids", symlinks=True, ignore=shutil.ignore_patterns("sub-*"))
    (tmp_path / "out").symlink_to(root / "out")
    run = run_group(tmp_path, "regions", *THICKNESS, "--analyses", "regions")
    assert run.text("h1") == "Regional measures"
    assert "regions/means.tsv" in run.findings
    assert "precuneus" in (run.folder / "figures/regions.svg").read_text()
    assert not re.search(r"\b(nan|None|AD|CN)\b", run.text())
