"""The report of two groups, made by real runs on a small simulated cohort whose tables hold hostile text."""

import base64
import io
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pypdf import PdfReader

from mssmplus_app.cohort.outliers import find_outliers, list_outliers
from mssmplus_app.demo.feature_files import write_cohort
from mssmplus_app.demo.simulation import Scenario, Simulation
from mssmplus_app.io.files import write_table
from mssmplus_app.io.surface_maps import read_surface_map, statistic_ending
from mssmplus_app.reports.group import write_group_report

CASE = r"<b>$\bad{$</script>"
VENDOR = "_$x^$<i>&"
OTHER = "</script><img src=x onerror=alert(1)>{{7*7}}"
GROUPS = "--groups", CASE, "CN"


@pytest.fixture(scope="module")
def root(tmp_path_factory, template):
    root = tmp_path_factory.mktemp("reports")
    simulation = Simulation(template, Scenario(people=76, effect=3, case_share=0.5))
    write_cohort(simulation, root / "bids", root / "out", ("thickness", "curv"), volumes=True)
    people = pd.read_csv(root / "bids/participants.tsv", sep="\t").replace({"diagnosis": {"AD": CASE}})
    people["vendor"], people["wave"] = np.where(people["vendor"] == "Siemens", "Siemens", VENDOR), "first"
    people.loc[0, "diagnosis"], people.loc[64:, "wave"] = OTHER, "second"
    write_table(root / "bids/participants.tsv", people)
    return root


@pytest.fixture(scope="module")
def full(root, run_group):
    """Every analysis."""
    return run_group(
        *(root, "full", *GROUPS, "--holdout", "wave=second", "--harmonize", "vendor", "--leave-out", "site"),
        *("--analyses", "maps", "classify", "regions", "sweep", "ablation", "vendors", "--prevalence", 0.1),
        *("--features", "thickness+curv", "thickness", "--models", "linear", "covariates"),
    )


def changed(run, folder, template, changes):
    """The run's report, made again after changes to its tables."""
    copy = run.copy(folder)
    slow = {"maps", "holdout", "vendors", "sweep", "ablation", "regions", "explanations"}
    for analysis in slow - {name.partition("/")[0] for name in changes}:
        shutil.rmtree(folder / analysis)
    for name, change in changes.items():
        write_table(folder / f"{name}.tsv", change(copy.read(name)))
    write_group_report(folder, template)
    return copy


def test_every_analysis_has_its_section_and_the_first_screen_has_few_findings(full):
    assert [each.get_text() for each in full.page.select("h2")] == [
        *("Maps", "Prediction", "Held-out test", "Left out in turn", "Explanations", "Interactive brain", "Regions"),
        *("Sweep", "Ablation", "Vendors", "Cohort", "Quality", "Supervertices", "Methods"),
    ]
    assert len(full.page.select(".opening li")) <= 5
    assert f"the {CASE} group shows thinner cortex" in full.findings
    assert "run full" in full.text("header")
    assert not re.search(r"\b(nan|None)\b", full.text())


def test_hostile_text_stays_text(full):
    assert full.text("h1") == f"{CASE} against CN"
    assert VENDOR in set(full.table("Demographics")["Vendor"])
    assert full.table("Who was left out").to_numpy().tolist() == [["sub-001", f"diagnosis {OTHER} is in neither group"]]
    assert not full.page.select("[onerror], h1 b, td b, td i, li b")
    texts = {
        path.stem: "".join(ElementTree.parse(path).getroot().itertext()) for path in full.folder.glob("figures/*.svg")
    }
    assert CASE in texts["ages"]
    assert VENDOR in texts["vendors_means"]
    assert "Linear model on thickness+curv with the baseline" in texts["classification_curves"]


def test_mailed_alone_the_page_holds_all_that_it_links(full):
    page, saved = full.page, {}
    assert all(each["src"].startswith("data:") for each in page.select("[src]"))
    for link in page.select("a"):
        if link.has_attr("download"):
            saved[link["download"]] = base64.b64decode(link["href"].partition("base64,")[2])
        else:
            assert page.select_one(link["href"])
    assert saved["maps_clusters.tsv"] == (full.folder / "maps/clusters.tsv").read_bytes()
    assert saved["methods.txt"].decode() == full.methods
    assert not re.search(r"https?:|url\(|@import", str(page))
    assert str(full.folder.parents[2]) not in str(page)
    assert Image.open(full.folder / "figures/clusters.png").width >= 2400


def test_numbers_equal_the_tables(full):
    metrics = full.read("classification/metrics").query("model == 'linear'")
    columns = {"AUROC": "auroc", "Balanced AUROC": "auroc_balanced", "AUPRC": "auprc", "Brier score": "brier"}
    columns |= {"Sensitivity": "sensitivity", "Specificity": "specificity", "Positive predictive value": "ppv"}
    shown = full.table("Scores").merge(full.table("Decisions")).set_index("Model")
    shown = shown.loc[["Linear model on thickness+curv", "Linear model on thickness"]]
    for title, name in columns.items():
        values = shown[title].str.extract(r"(.+) \((.+) to (.+)\)").astype(float)
        np.testing.assert_allclose(values, metrics[[name, f"{name}_low", f"{name}_high"]], atol=5.1e-4)
    areas = full.table("Significant clusters")["Area, mm²"].str.replace(",", "").astype(float)
    np.testing.assert_allclose(areas, full.read("maps/clusters")["area_mm2"], atol=0.51)
    gaps = full.table("Ranking")["Δ AUROC from thickness"].str.split().str[0].replace("\N{EN DASH}", "0").astype(float)
    np.testing.assert_allclose(gaps, full.read("sweep/metrics")["delta_auroc"], atol=5.1e-4)
    assert set(full.table("The people analysed")["Column"]) >= {"Age", "Site", "Field strength"}


def test_thinner_cortex_is_red(full):
    pixels = np.asarray(Image.open(full.folder / "figures/overview.png"), int)[:-120]  # without the colour bar
    redness = pixels[..., 0] - pixels[..., 2]
    assert (redness > 60).sum() > 20 * (redness < -60).sum()
    assert "Red is as in Alzheimer's disease" in full.text(".opening figure")


def test_methods_follow_the_settings_and_cite_in_order(full):
    text, references = full.methods.split("\n\n[1] ")
    cases = full.read("cohort").query("role == 'analysis'")["label"].sum()
    for words in (f"{CASE} ({cases:.0f})", "99 randomisations", "2-fold", "one visit", "Siemens (", "quality control"):
        assert words in text
    assert "SV-ViT" not in text
    assert references.startswith("Baek G") and "doi:10.1002/hbm.70548" in references
    assert list(dict.fromkeys(re.findall(r"\[(\d+)\]", text))) == ["1", *re.findall(r"\[(\d+)\]", references)]
    assert re.search(r"ComBat (\[\d\])", text)[1] + " Johnson" in references


def test_scans_are_said_to_add_only_by_the_combined_model(full, template, tmp_path):
    def only_combined(adds):
        def change(table):
            is_combined = table["model"].str.endswith("+baseline") & (table["baseline_model"] == "baseline")
            return table.assign(delta_auroc_low=np.where(is_combined == adds, 0.1, -0.1))

        return changed(full, tmp_path / str(adds), template, {"classification/differences": change}).findings

    assert "The scans add to a baseline of relative hippocampal volume" in only_combined(True)
    assert "The scans did not clearly add to" in only_combined(False)


def test_the_first_screen_is_honest_about_nothing_found(full, template, tmp_path):
    assert "from CN better than chance (AUROC" in full.findings
    changes = {
        "classification/metrics": lambda table: table.assign(auroc_low=np.where(table["model"] == "linear", 0.45, 0.6)),
        "classification/differences": lambda table: table.assign(delta_auroc_low=-0.1, delta_auroc_high=0.1),
        "holdout/metrics": lambda table: table.assign(auroc_low=0.6, auroc_balanced=0.5, auroc_balanced_low=0.4),
        "maps/clusters": lambda table: table[:0],
    }
    run = changed(full, tmp_path / "nothing", template, changes)
    for words in ("did not tell", "no cluster", "but not clearly better than chance with age"):
        assert words in run.findings
    assert "did not clearly differ from thickness" in run.text("#prediction")
    assert "The covariates alone (age" in run.text("#prediction")


def test_outliers_and_failed_scans_come_with_their_reasons(full, template, tmp_path):
    assert "No scan could be compared" in full.text("#quality") or "no outlier among" in full.text("#quality")
    quality = full.read("quality").assign(quality="passed", SurfaceHoles=lambda table: 5 + table.index % 20)
    quality.loc[[0, 6], "SurfaceHoles"], quality.loc[0, "quality"] = 400, "failed"
    quality = find_outliers(quality)
    changes = {
        "quality": lambda _: quality,
        "outliers": lambda _: list_outliers(quality),
        "cohort": lambda table: table.assign(software=np.where(table.index % 2, "FastSurfer 2", "FreeSurfer 7")),
    }
    run = changed(full, tmp_path / "checked", template, changes)
    outliers = run.table("Outliers").set_index("Scan")
    assert OTHER in outliers.loc["sub-001", "Used"] and outliers.loc["sub-007", "Used"] == "yes"
    assert "Surface holes" in outliers.loc["sub-007", "What is unusual"]
    assert "The results include 1 scan with unusual" in run.findings
    assert re.search(r"FastSurfer 2 \(\d+\) and FreeSurfer 7 \(\d+\).*76 scans checked, 1 failed", run.methods)
    assert "Henschel" in run.methods


def test_a_bare_cohort_without_disease(root, run_group):
    (bids := root / "bare/bids").mkdir(parents=True)
    for name in ("derivatives", "dataset_description.json"):
        (bids / name).symlink_to(root / "bids" / name)
    (root / "bare/out").symlink_to(root / "out")
    people = pd.read_csv(root / "bids/participants.tsv", sep="\t")[["participant_id"]]
    write_table(bids / "participants.tsv", people.assign(diagnosis=np.where(people.index % 2, "AD", "CN")))
    (config := root / "quick.toml").write_text("[networks]\nepochs = 2\n")
    run = run_group(root / "bare", "bare", "--features", "curv", "--config", config)
    assert "no cluster" in run.findings and "did not tell AD from CN" in run.findings
    for words in ("did not clearly differ from a linear model", "attention starts", "only noise", "Training curves"):
        assert words in run.text()
    assert not re.search(r"\b(nan|None)\b", run.text())


def test_the_published_protocol_warns_first(root, run_group):
    run = run_group(
        root, "published", *GROUPS, "--features", "thickness+curv", "--analyses", "maps", "--protocol", "published"
    )
    assert "Optimistic" in run.text("main > *")
    assert "not refitted in the permutations" in run.methods


def test_a_saved_model_is_evaluated_on_unseen_people_only(root, full, template, run_group):
    run = run_group(root, "external", "--model", full.folder / "models/thickness_linear", *GROUPS)
    predictions = run.read("classification/predictions")
    assert "for 12 people" in run.text()
    shown = run.table("Each person's result").iloc[:, -1].str.split().str[0].astype(float)
    np.testing.assert_allclose(shown, predictions["probability"], atol=5.1e-4)

    (run.folder / "classification/metrics.tsv").unlink()
    predictions.loc[0, ["probability", "warnings"]] = np.nan, OTHER
    write_table(run.folder / "classification/predictions.tsv", predictions.assign(label=np.nan))
    write_group_report(run.folder, template)
    assert "Accuracy was not measured" in run.findings
    assert "no score for 1 scan" in run.findings
    assert run.table("Each person's result")["Cautions"][0] == OTHER


def test_an_adapted_model(root, full, run_group):
    people = pd.read_csv(root / "bids/participants.tsv", sep="\t")
    write_table(table := root / "elsewhere.tsv", people.assign(vendor="Elsewhere"))
    run = run_group(
        root, "adapted", "--model", full.folder / "models/thickness_linear", "--adapt", "--phenotype", table
    )
    assert re.search(r"adapted to Elsewhere \(\d+ controls\)", run.findings)


def test_a_laptop_shows_a_picture_at_once_and_a_phone_needs_no_sideways_scrolling(full, visit):
    picture = visit(full.folder / "report.html").locator(".opening img").bounding_box()
    assert picture["y"] + picture["height"] < 680
    assert visit(full.folder / "report.html", 390).evaluate("document.documentElement.scrollWidth") == 390


def test_a_table_sorts_and_a_figure_is_saved(full, visit, tmp_path):
    page = visit(shutil.copy(full.folder / "report.html", tmp_path / "mailed.html"))
    table, areas = page.locator("table:has-text('Area, mm²')"), sorted(full.read("maps/clusters")["area_mm2"])
    for expected in (areas, areas[::-1]):
        table.get_by_text("Area, mm²").click()
        shown = [float(text.replace(",", "")) for text in table.locator("td:nth-child(7)").all_inner_texts()]
        assert shown == pytest.approx(expected, abs=0.51)
    with page.expect_download() as saved:
        page.click("[data-name='ages.svg']")
    assert saved.value.path().read_bytes() == (full.folder / "figures/ages.svg").read_bytes()


def test_the_interactive_brain(full, visit, template):
    page = visit(full.folder / "report.html", height=900)
    brain = page.locator("#brain")

    def coloured_pixels():
        page.wait_for_selector("#brain[aria-busy=false]")
        return (np.ptp(np.asarray(Image.open(io.BytesIO(brain.screenshot()))), axis=2) > 20).sum()

    def pointed(view):
        page.get_by_role("button", name=view, exact=True).click()
        coloured_pixels()
        brain.hover(position={"x": brain.bounding_box()["width"] / 2, "y": 130})
        return re.fullmatch(r"(\w+) (\w+), vertex (\d+): .* = (.+)", page.inner_text("#reading")).groups()

    brain.scroll_into_view_if_needed()
    coloured_pixels()
    page.select_option("#map", "Effect: Thickness")
    effect = read_surface_map(
        full.folder / "maps", template, statistic_ending("thickness+curv", "d", feature="thickness")
    )
    for view, side in zip(("Left", "Right", "Left medial", "Right medial"), template.hemispheres * 2, strict=True):
        name, region, vertex, value = pointed(view)
        assert (name[0], region) == (side.hemi, side.region_names[side.regions[int(vertex)]])
        assert float(value) == pytest.approx(effect[side.hemi][int(vertex)], abs=0.03, rel=0.05)
        assert (abs(side.pial.coordinates[int(vertex), 0]) < 25) == ("medial" in view)
    everything = coloured_pixels()
    page.fill("#threshold", "0.5")
    assert coloured_pixels() < everything / 2
    page.fill("#threshold", "0")
    page.select_option("#surface", "Inflated")
    assert coloured_pixels() not in (0, everything)
    brain.hover()
    top = page.evaluate("scrollY")
    page.mouse.wheel(0, 200)
    page.wait_for_function("top => scrollY > top", arg=top)


def test_printed_tables_keep_their_headings(full, visit):
    page = visit(full.folder / "report.html")
    table = page.locator("table:has-text('Who, or why')")
    table.evaluate(
        "({tBodies: [body]}) => { for (let n = 0; n < 150; n++) body.append(body.rows[0].cloneNode(true)); }"
    )
    sheets = [sheet.extract_text() for sheet in PdfReader(io.BytesIO(page.pdf())).pages]
    with_rows = [text for text in sheets if "and listed people without one" in text]
    assert len(with_rows) > 1 and all("Who, or why" in text for text in with_rows)
    assert all(re.search(r"Printed \d{4}-\d\d-\d\d", text) and "full:" in text for text in sheets)
