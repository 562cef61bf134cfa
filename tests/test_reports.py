"""The pages, made by real runs on small simulated cohorts whose tables hold hostile text."""

import html
import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from PIL import Image
from sklearn.metrics import roc_curve

from mssmplus_app.cli import main
from mssmplus_app.demo.feature_files import write_cohort
from mssmplus_app.demo.simulation import Scenario, Simulation
from mssmplus_app.io.files import write_table
from mssmplus_app.io.scans import Scan
from mssmplus_app.io.selection import read_people
from mssmplus_app.reports.group import write_group_report
from mssmplus_app.reports.sections.quality import find_outliers
from mssmplus_app.stats.metrics import by_threshold

CASE = r"<b>$\bad{$</script>"
VENDOR = "_$x^$<i>&"
OTHER = "</script><img src=x onerror=alert(1)>{{7*7}}"
QUICK = ("--nprocs", "1", "--permutations", "99", "--folds", "2")


def read(path):
    return pd.read_csv(path, sep="\t")


def page_of(folder, name="report.html"):
    return BeautifulSoup((folder / name).read_text("utf-8"), "html.parser")


def findings(page):
    return " ".join(page.select_one(".findings").get_text().split())


def table_on(page, title):
    block = next(each.parent for each in page.select("summary") if each.get_text().startswith(title))
    rows = [[cell.get_text() for cell in row.select("td")] for row in block.select("tbody tr")]
    return pd.DataFrame(rows, columns=[cell.get_text() for cell in block.select("th")])


def run(root, name, *options):
    assert main([str(root / "bids"), str(root / "out"), "group", "--name", name, *map(str, options)]) == 0
    return root / "out/group" / name


def phenotype(root, name, change):
    write_table(root / f"{name}.tsv", change(read(root / "bids/participants.tsv")))
    return "--phenotype", root / f"{name}.tsv"


@pytest.fixture(scope="module")
def root(tmp_path_factory, template):
    root = tmp_path_factory.mktemp("reports")
    simulation = Simulation(template, Scenario(people=76, effect=2, case_share=0.5))
    write_cohort(simulation, root / "bids", root / "out", ("thickness", "curv"))
    people = simulation.people.replace({"diagnosis": {"AD": CASE}}).assign(site="here")
    people["vendor"] = np.where(people["vendor"] == "Siemens", "Siemens", VENDOR)
    people.loc[0, "diagnosis"], people.loc[64:, "site"] = OTHER, "there"
    write_table(root / "bids/participants.tsv", people)
    return root


@pytest.fixture(scope="module")
def full(root):
    """Every analysis."""
    return run(
        *(root, "full", *QUICK, "--groups", CASE, "CN", "--holdout", "site=there", "--harmonize", "vendor"),
        *("--analyses", "maps", "classify", "sweep", "ablation", "vendors"),
        *("--features", "thickness+curv", "thickness", "--models", "linear", "covariates"),
    )


@pytest.fixture(scope="module")
def checked(full, template):
    """The same with quality figures, in which one scan stands out."""
    folder = shutil.copytree(full, full.with_name("checked"))
    table = read(folder / "quality.tsv").assign(quality="passed")
    table["SurfaceHoles"] = np.where(table["participant_id"] == "sub-007", 400, 5 + table.index % 20)
    write_table(folder / "quality.tsv", table)
    write_group_report(folder, template)
    return folder


def test_every_analysis_has_its_section(full):
    assert [each.get_text() for each in page_of(full).select("h2")] == [
        *("Group differences", "Classification", "Held-out test", "Explanations", "Interactive brain", "Sweep"),
        *("Ablation", "Vendors", "Cohort", "Quality", "Supervertices", "Methods"),
    ]


def test_hostile_text_stays_text(full):
    page = page_of(full)
    assert page.h1.get_text() == f"{CASE} against CN"
    assert VENDOR in set(table_on(page, "Demographics")["Vendor"])
    assert any(OTHER in reason for reason in table_on(page, "From the dataset")["Who, or why"])
    assert not page.select("[onerror], h1 b, td b, td i, li b")
    assert len(page.select("script")) == 4
    texts = {
        path.stem: [text.strip() for text in ElementTree.parse(path).getroot().itertext()]
        for path in full.glob("figures/*.svg")
    }
    assert CASE in texts["ages"]
    assert VENDOR in texts["vendors_shares"]
    assert VENDOR in texts["vendors_means"]


def test_the_page_is_offline_and_links_every_figure(full):
    page = page_of(full)
    assert all(each["src"].startswith("data:") for each in page.select("[src]"))
    links = {unquote(each["href"]) for each in page.select("a")}
    assert all(page.find(id=link[1:]) if link[0] == "#" else (full / link).is_file() for link in links)
    assert {f"figures/{path.name}" for path in full.glob("figures/*")} <= links
    assert Image.open(full / "figures/clusters.png").width >= 2400
    assert "Copyright (c) 2021, Niivue" in page.get_text()
    page.find(id="niivue").decompose()  # its shaders' comments name web pages
    assert not re.search(r"https?:|url\(|@import", str(page))


def test_numbers_equal_the_tables(full):
    page, metrics = page_of(full), read(full / "classification/metrics.tsv").query("model == 'linear'")
    columns = {"AUROC": "auroc", "Balanced AUROC": "auroc_balanced", "AUPRC": "auprc"}
    columns |= {"Sensitivity": "sensitivity", "Specificity": "specificity", "Brier score": "brier"}
    shown = table_on(page, "Discrimination").merge(table_on(page, "Decisions"))[: len(metrics)]
    for title, name in columns.items():
        values = shown[title].str.extract(r"(.+) \((.+) to (.+)\)").astype(float)
        np.testing.assert_allclose(values, metrics[[name, f"{name}_low", f"{name}_high"]], atol=5.1e-4)
    areas = table_on(page, "Significant clusters")["Area, mm²"].str.replace(",", "").astype(float)
    assert len(areas)
    np.testing.assert_allclose(areas, read(full / "maps/clusters.tsv")["area_mm2"], atol=0.51)


def test_flow_and_demographics_account_for_everyone(full):
    cohort, flow = read(full / "cohort.tsv"), read(full / "flow.tsv")
    assert flow["n"][0] == flow["n"][1:].sum() == len(cohort)
    controls = cohort.query("role == 'analysis' and diagnosis == 'CN'")
    (row,) = read(full / "demographics.tsv").query("role == 'analysis' and vendor == 'all' and group == 'CN'").iloc
    assert (row["n"], row["n_female"]) == (len(controls), (controls["sex"] == "F").sum())
    assert row["age_sd"] == pytest.approx(controls["age"].std())


def test_methods_follow_the_settings_and_cite_in_order(full):
    text, references = (full / "methods.txt").read_text("utf-8").split("\n\n[1] ")
    assert "permuted 99 times within vendor" in text
    assert "2-fold" in text
    assert "SV-ViT" not in text
    cited = list(dict.fromkeys(re.findall(r"\[(\d)\]", text)))
    assert cited == ["1", *re.findall(r"\[(\d)\]", references)]
    assert re.search(r"ComBat (\[\d\])", text)[1] + " Johnson" in references


def test_curves_agree_with_scikit_learn(rng):
    labels, probabilities = rng.integers(0, 2, 200), rng.random(200).round(1)
    (cases,), (controls,) = by_threshold(labels, probabilities, np.ones((1, len(labels))))
    false, true, _ = roc_curve(labels, probabilities, drop_intermediate=False)
    np.testing.assert_allclose([controls / controls[-1], cases / cases[-1]], [false[1:], true[1:]])


def test_outliers_are_judged_within_vendor_and_on_the_bad_side():
    table = pd.DataFrame({"vendor": ["A"] * 20 + ["B"] * 20 + ["C"] * 3, "InvalidShare": 0.0})
    table["ContrastToNoise"] = np.r_[np.linspace(3.9, 4.1, 20), np.linspace(1.9, 2.1, 20), 4, 4.01, 1]
    table.loc[[0, 1], "ContrastToNoise"] = 2, 9
    table.loc[[5, 25], "InvalidShare"] = 0.0001, 0.08
    marks = find_outliers(table)
    assert {name: list(table.index[marks[name]]) for name in marks} == {"ContrastToNoise": [0], "InvalidShare": [25]}


def test_outliers_are_marked_linked_and_can_be_excluded(full, checked):
    assert [link["href"] for link in page_of(checked).select(".marked a")] == ["../../sub-007.html"]
    assert list(read_people(checked / "outliers.tsv")) == [Scan("007")]
    assert not read_people(full / "outliers.tsv")


def test_the_first_screen_is_honest_about_nothing_found(full, template, tmp_path):
    folder = shutil.copytree(full, tmp_path / "nothing")
    assert "from CN better than chance (AUROC" in findings(page_of(full))
    for name, change in {
        "classification/metrics": lambda table: table.assign(auroc_low=np.where(table["model"] == "linear", 0.45, 0.6)),
        "classification/differences": lambda table: table.assign(delta_auroc_low=-0.1, delta_auroc_high=0.1),
        "holdout/metrics": lambda table: table.assign(auroc_low=0.6, auroc_balanced_low=0.4),
        "maps/clusters": lambda table: table[:0],
    }.items():
        write_table(folder / f"{name}.tsv", change(read(folder / f"{name}.tsv")))
    for analysis in ("vendors", "sweep", "ablation"):
        shutil.rmtree(folder / analysis)
    write_group_report(folder, template)
    text = findings(page_of(folder))
    for words in (
        "did not tell",
        "no cluster",
        "did not clearly differ from thickness",
        "once the groups are balanced",
    ):
        assert words in text
    assert re.search("Covariates alone .* go by the balanced AUROC. The scans did not clearly improve", text)


def test_a_bare_cohort_without_disease(root):
    def bare(people):
        return people[["participant_id"]].assign(diagnosis=np.where(people.index % 2, "AD", "CN"))

    (bids := root / "bare/bids").mkdir(parents=True)
    for name in ("derivatives", "dataset_description.json"):
        (bids / name).symlink_to(root / "bids" / name)
    (root / "bare/out").symlink_to(root / "out")
    write_table(bids / "participants.tsv", bare(read(root / "bids/participants.tsv")))
    (config := root / "quick.toml").write_text("[networks]\nepochs = 2\n")
    page = page_of(run(root / "bare", "bare", *QUICK, "--features", "curv", "--config", config))
    assert "no cluster" in findings(page)
    assert "did not tell AD from CN" in findings(page)
    assert "The network did not clearly differ from a linear model" in findings(page)
    assert "attention starts from the differences between the training groups" in page.get_text()
    assert "may show only noise" in page.get_text()
    assert "Training curves" in page.get_text()
    assert not re.search(r"\b(nan|None)\b", page.main.get_text())


def test_the_published_protocol_warns_first(root):
    options = "--groups", CASE, "CN", "--features", "thickness+curv", "--analyses", "maps"
    page = page_of(run(root, "published", *QUICK, *options, "--protocol", "published"))
    assert "Optimistic" in page.main.find().get_text()
    assert "not refitted in the permutations" in page.get_text()


def test_a_saved_model_is_evaluated_on_unseen_people_only(root, full, template):
    folder = run(root, "external", "--model", full / "models/thickness_linear", "--groups", CASE, "CN")
    page, predictions = page_of(folder), read(folder / "classification/predictions.tsv")
    assert "on 12 people" in page.get_text()
    assert "AUROC 1.00, 95% interval 0.66 to 1.00" in findings(page), "4 cases and 8 controls prove no more"
    shown = table_on(page, "Each person's")["Probability"].astype(float)
    np.testing.assert_allclose(shown, predictions["probability"], atol=5.1e-4)

    (folder / "classification/metrics.tsv").unlink()
    predictions.loc[0, ["probability", "warnings"]] = np.nan, OTHER
    write_table(folder / "classification/predictions.tsv", predictions.assign(label=np.nan))
    write_group_report(folder, template)
    page = page_of(folder)
    assert "Accuracy was not measured" in findings(page)
    assert "No probability is given for 1 person." in findings(page)
    assert table_on(page, "Each person's")["Cautions"][0] == OTHER


def test_an_adapted_model(root, full):
    elsewhere = phenotype(root, "elsewhere", lambda people: people.assign(vendor="Elsewhere"))
    page = page_of(run(root, "adapted", "--model", full / "models/thickness_linear", "--adapt", *elsewhere))
    assert re.search(r"adapted to Elsewhere \(\d+ controls\)", findings(page))


def test_a_patients_page(root, full, template):
    from mssmplus_app.io.feature_files import ScanFiles, read_family
    from mssmplus_app.models.saving import load_model
    from mssmplus_app.reports.participant import write_report
    from mssmplus_app.reports.patient import write_patient_section

    scan, output, model = Scan("002"), root / "out", load_model(full / "models/thickness_linear", template)
    person = {"age": 70.0, "sex": np.nan, "vendor": VENDOR}
    maps = np.empty((1, template.n_cortex), np.float32)
    read_family(ScanFiles.of(scan, output, template.space).paths["thickness"], "thickness", template, maps)
    scores = model.score(maps.T[..., None], pd.DataFrame([person]))
    regions = pd.DataFrame({"hemi": "L", "region": ["weak", "strong"], "attribution": [0.1, -2]})

    def section(scores, regions):
        write_patient_section(scan.anat_dir(output), scan, model, "mine", person, scores, regions, [OTHER])
        return page_of(output, write_report(output, scan).name).section

    scored = section(scores, regions)
    assert float(scored.select_one(".tile b").get_text().strip("<> ")) == pytest.approx(
        scores.probabilities[0], abs=0.01
    )
    assert OTHER in scored.select_one(".score .warning").get_text()
    assert f"{model.card['Population']['CaseShare']:.0%} of people" in scored.get_text()
    assert [cell.get_text() for cell in scored.select("td")[:3]] == ["L strong", "-2.00", "CN"]
    assert [each["src"][:11] for each in scored.select("img")] == ["data:image/"] * 2
    refused = section(None, None)
    assert OTHER in refused.select_one(".failed").get_text()
    assert not refused.select(".tile, img")


PROBE = """<script>
const table = document.querySelector("#quality table"), seen = {};
for (const order of ["up", "down"]) {
  table.querySelector("th:last-child button").click();
  seen[order] = [...table.tBodies[0].rows].map(row => +row.lastChild.textContent);
}
document.body.dataset.seen = JSON.stringify(seen);
</script><style>header, main > :not(#interactive-brain) { display: none }</style>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_the_table_sorts_and_the_brain_is_drawn(checked, tmp_path):
    (path := tmp_path / "probe.html").write_text((checked / "report.html").read_text("utf-8") + PROBE, "utf-8")
    flags = "--headless --disable-gpu --disable-background-networking --no-first-run --enable-logging=stderr"
    flags += " --use-angle=swiftshader --enable-unsafe-swiftshader --virtual-time-budget=5000 --dump-dom"
    flags += " --no-sandbox" * (os.getuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}", f"--screenshot={tmp_path}/page.png"]
    browser = subprocess.run([*command, path.as_uri()], capture_output=True, text=True, timeout=120, check=True)
    # The page's security policy makes any attempt on the network a message here.
    assert not [line for line in browser.stderr.splitlines() if "CONSOLE" in line and "GL Driver" not in line]
    holes = sorted(read(checked / "quality.tsv")["SurfaceHoles"])
    seen = json.loads(html.unescape(re.search(r'data-seen="(.*?)"', browser.stdout)[1]))
    assert seen == {"up": holes, "down": holes[::-1]}
    assert 'data-drawn="2"' in browser.stdout
