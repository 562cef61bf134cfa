"""Reruns, damaged features and wrong input at the group level."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mssmplus_app.io.derivatives import sidecar, sidecar_of
from mssmplus_app.io.files import write_json
from mssmplus_app.io.formats import read_maps, write_maps
from mssmplus_app.maps import testing as smoothed
from mssmplus_app.messages import Exit
from mssmplus_app.surface.tiles import plain_tiles, smooth_tiles

pytestmark = pytest.mark.usefixtures("no_report")
QUICK = ("--features", "thickness", "--models", "linear")


@pytest.fixture
def lab(make_lab):
    return make_lab(["thickness", "sulc"], people=40, effect=2)


def change(path, vertices, value):
    maps = read_maps(path)
    for values in maps.values():
        values[vertices] = value
    write_maps(path, "L", maps)


def describe(lab, subject, **content):
    write_json(sidecar_of(lab.file(subject)), sidecar(**content))


def test_the_same_seed_gives_the_same_tables_with_any_number_of_workers(lab, tmp_path, monkeypatch):
    options = "--features", "thickness+sulc", "--models", "sv-vit", "linear"
    first = lab.results(*options, name="a")
    monkeypatch.setattr("mssmplus_app.models.fitting.WORTH_WORKERS_S", 0)
    second, third = (
        lab.results(*options, "-w", tmp_path, "--nprocs", 2, name="b"),
        lab.results(*options, "--seed", 1, name="c"),
    )

    for table in ("classification/predictions", "classification/metrics", "maps/clusters"):
        assert first.table(table).equals(second.table(table))
    assert not first.table("classification/predictions").equals(third.table("classification/predictions"))


def test_a_second_analysis_reads_no_gifti_and_repeats_no_fit(lab, monkeypatch):
    first = lab.results(*QUICK).metrics()
    monkeypatch.setattr("mssmplus_app.io.feature_files.read_maps", None)
    assert len(lab.results(*QUICK, "--max-age", 85, name="younger").metrics()) == 1
    monkeypatch.setattr("mssmplus_app.models.fitting.fit_chain", None)
    assert lab.results(*QUICK, name="again").metrics().equals(first)


def test_a_run_that_failed_halfway_leaves_no_results_and_resumes(lab, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr("mssmplus_app.models.cross_validation.save_model", lambda *_: open("/dev/full", "w").truncate(1))  # noqa: PTH123, SIM115
        assert lab.run(*QUICK) == Exit.CANNOT_WRITE
    assert not (lab.output / "group/ADvsCN").exists()
    for path in (next(lab.output.glob(f"work/{part}")) for part in ("fits/*/result.pt", "store/*/values.f32")):
        path.write_bytes(b"")
    resumed, fresh = lab.results(*QUICK), lab.results(*QUICK, "-w", lab.output / "unbroken", name="fresh")
    assert resumed.table("classification/predictions").equals(fresh.table("classification/predictions"))


def test_other_settings_or_data_neither_mix_with_earlier_results_nor_lose_them(lab):
    before = lab.results(*QUICK).table("classification/predictions")
    lab.results(*QUICK)
    assert not list(lab.output.glob("group/*earlier*"))

    change(lab.file("001"), slice(None), 1.5)
    after = lab.results(*QUICK, "--analyses", "classify")
    assert not (after.folder / "maps").exists()
    assert not after.table("classification/predictions").equals(before)
    after.folder = after.folder.with_name("ADvsCN_earlier-1")
    assert after.table("classification/predictions").equals(before)


def test_missing_and_constant_vertices_are_masked_and_spread_nowhere(lab):
    side = lab.simulation.template.hemispheres[0]
    sound, (nan, zero, constant) = lab.results(*QUICK), [100, 3000, 6000]
    clean, probabilities = sound.map("thickness", "r2"), sound.table("classification/predictions").probability
    change(lab.file("001"), np.flatnonzero(side.cortex)[nan], np.nan)
    change(lab.file("002"), np.flatnonzero(side.cortex)[zero], 0)
    for label in lab.simulation.people.participant_id:
        change(lab.file(label[4:]), np.flatnonzero(side.cortex)[constant], 400)
    results = lab.results(*QUICK)
    reached = np.isin(np.arange(side.cortex.sum()), [nan, zero, constant])
    for _ in range(5):
        reached = reached | (side.cortex_adjacency @ reached)
    r2, far = results.map("thickness", "r2"), np.append(~reached, np.ones(len(clean) - len(reached), bool))

    assert results.table("maps/summary").n_masked_vertices.item() == 3
    assert_array_equal(r2[[nan, zero, constant]], 0)
    assert_allclose(r2[far], clean[far], atol=1e-5)
    assert_allclose(r2[r2 > 0], clean[r2 > 0], atol=0.1)
    assert_allclose(results.table("classification/predictions").probability, probabilities, atol=0.01)


def test_maps_from_coefficients_equal_those_from_vertices(make_lab, tmp_path, monkeypatch):
    lab = make_lab(["thickness", "sulc"], people=140)
    options = "--analyses maps --fwhm 45 --features sulc thickness+sulc"
    change(lab.file("001"), np.flatnonzero(lab.simulation.template.hemispheres[0].cortex)[500], np.nan)
    made = []
    monkeypatch.setattr(smoothed, "smooth_tiles", lambda *how: made.append(smooth_tiles(*how)) or made[-1])
    quick = lab.results(*options.split(), name="coefficients")
    monkeypatch.setattr(smoothed, "smooth_tiles", lambda _, points, __: plain_tiles(len(points)))
    plain = lab.results(*options.split(), "-w", tmp_path, name="vertices")

    assert [tiles[-1].rows.stop < 3000 for tiles in made] == [True, True]
    assert quick.table("maps/summary").n_masked_vertices.tolist() == [0, 1]
    for features in ("sulc", "thickness+sulc"):
        assert_allclose(quick.map(features, "r2"), plain.map(features, "r2"), atol=1e-4)


def test_unusable_scans_are_named_and_left_out(lab):
    for hemi in "LR":
        shutil.copy(lab.file("001", hemi=hemi), lab.file("002", hemi=hemi))
    lab.file("003").write_bytes(b"")
    lab.file("004", hemi="R").unlink()
    change(lab.file("005"), slice(0, 5000), np.nan)
    describe(lab, "006", Quality={"Passed": False, "Reasons": ["The contrast is inverted"]})
    write_maps(lab.file("007"), "L", {"thickness": np.ones(100)})
    results = lab.results(*QUICK)
    cohort = results.table("cohort").set_index("participant_id")

    causes = [
        "conflict: duplicates with different diagnoses",
        "conflict: duplicates with different diagnoses",
        "damaged",
        "no thickness",
        "no valid value",
        "contrast is inverted",
        "10,242 values",
    ]
    assert [cause in reason for cause, reason in zip(causes, cohort.reason.dropna(), strict=True)] == [True] * 7
    assert set(results.table("classification/predictions").participant_id) == set(
        cohort.query("role == 'analysis'").index
    )
    assert cohort.quality["sub-001"] == "unchecked"


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"Settings": {"Method": "FreeSurfer"}}, {"Settings": {"Method": "MSSM+"}}, "different settings"),
        ({"FreeSurferVersion": "5.3.0"}, {"FreeSurferVersion": "7.4.1"}, "version 5 or earlier: 1 (sub-001)"),
        ({"Template": {"Identity": "other"}}, {}, "another copy of fsaverage5"),
    ],
)
def test_features_that_were_made_differently_are_refused(lab, capsys, first, second, message):
    describe(lab, "001", **first)
    describe(lab, "002", **second)
    assert lab.run(*QUICK) == Exit.BAD_DATA
    assert message in capsys.readouterr().err


def test_software_that_differs_by_diagnosis_is_held_equal_and_a_warning(lab, capsys):
    cases = lab.simulation.people.query("diagnosis == 'AD'").participant_id.tolist()
    for label in lab.simulation.people.participant_id:
        describe(lab, label[4:], FreeSurferVersion="6.0.0" if label in cases else "7.4.1")
    assert lab.run(*QUICK) == Exit.BAD_DATA
    assert "software alone tells the two groups apart" in capsys.readouterr().err

    for label in cases[:6]:
        describe(lab, label[4:], FreeSurferVersion="7.4.1")
    facts = json.loads((lab.results(*QUICK).folder / "analysis.json").read_text())
    assert "6.0.0: 10 cases, 0 controls" in facts["warnings"][0] and "software" in facts["covariates"]


def test_sites_of_any_size_can_be_harmonised(make_lab):
    lab = make_lab(["thickness"], people=44, effect=2)
    lab.write_people(lab.simulation.people.assign(site=[2] * 40 + [11] * 3 + [941]))
    results = lab.results(*QUICK, "--harmonize", "site")
    assert results.table("classification/predictions").probability.between(0, 1).all()
    assert "in some or all folds: 11, 941" in (results.folder / "analysis.json").read_text()


def test_a_dry_run_writes_nothing(lab, capsys):
    assert lab.run(*QUICK, "--dry-run") == 0
    assert "GB of memory" in capsys.readouterr().err
    assert all(path.name.startswith("sub-") for path in lab.output.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "choose --features from thickness+sulc"),
        (["--features", "thick"], "not a feature set"),
        ([*QUICK, "--space", "fsaverage"], "only in fsaverage5 (40 scans)"),
        ([*QUICK, "--groups", "MCI", "CN"], "CN (24), AD (16)"),
        ([*QUICK, "--participant-label", "1"], "001"),
        ([*QUICK, "--folds", "10"], "at least 20 in each group"),
        ([*QUICK, "--analyses", "vendors"], "needs two vendors"),
        ([*QUICK, "--supervertices", "5"], "--supervertices 5"),
        ([*QUICK, "--device", "cuda:7"], "--device cpu"),
        ([*QUICK, "--mem-gb", "1", "--permutations", "200000"], "Raise --mem-gb"),
        ([*QUICK, "--adapt"], "--model"),
    ],
)
def test_wrong_input_ends_with_one_message(lab, capsys, options, message):
    assert lab.run(*options) != 0
    error = capsys.readouterr().err
    assert message in error
    assert (error.count("Error:"), "Traceback" in error) == (1, False)
