"""Maps, clusters and regional tables, from a cohort's files to the files that users open."""

import shutil
import subprocess

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

import mssmplus_app as mp
from mssmplus_app.io.formats import write_labels
from mssmplus_app.maps.regions import tabulate_regions
from mssmplus_app.stats.enhancement import tfce
from mssmplus_app.stats.normative import z_scores

QUICK = {"permutations": 99, "fwhm": 0}


@pytest.fixture(scope="module")
def lab(make_lab):
    lab = make_lab(["thickness", "sulc"], people=80, effect=4, mci_share=0.2, sites=5, seed=3)
    people = lab.simulation.people
    lab.write_people(people.assign(centre=people["site"]))
    return lab


@pytest.fixture(scope="module")
def cohort(lab):
    return mp.load_cohort(lab.bids, lab.output, ["thickness", "thickness+sulc"], nprocs=1)


@pytest.fixture(scope="module")
def effect(cohort):
    return mp.map_effect(cohort, permutations=99)


@pytest.fixture(scope="module")
def areas(template):
    return np.concatenate([side.areas_mm2 * side.cortex for side in template])


def thickness_of(cohort, table):
    return cohort.get_map("thickness")[pd.Index(cohort.scans["participant_id"]).get_indexer(table["participant_id"])]


@pytest.mark.parametrize(
    ("asked", "terms"),
    [
        ({"outcome": "MMSE"}, "label"),
        ({"trend": ["CN", "MCI", "AD"]}, "label"),
        ({"interaction": "age"}, "label + label:age"),
    ],
)
def test_t_is_statsmodels_for_each_kind_of_question(cohort, asked, terms):
    effect = mp.map_effect(cohort, features="thickness", covariates=["age", "sex", "site"], **QUICK, **asked)
    people = effect.question.people
    for vertex in np.flatnonzero(cohort.template.hemispheres[0].cortex)[[0, 5000]]:
        data = people.assign(y=thickness_of(cohort, people)[:, vertex].astype(float))
        fit = smf.ols(f"y ~ age + sex + site + {terms}", data).fit()
        assert effect.get_map("t")[vertex] == pytest.approx(fit.tvalues[terms.split()[-1]], abs=1e-3)
    assert ("moderator" in effect.cluster_means) == ("interaction" in asked)


def test_the_config_file_is_checked_and_followed_from_python_too(cohort, tmp_path):
    (config := tmp_path / "config.toml").write_text("[maps]\nbalance_families = false")
    assert not mp.map_effect(cohort, config=config, **QUICK).facts["maps"]["balanced_families"]
    config.write_text("[maps]\nbalanced_families = false")
    with pytest.raises(mp.InputError, match="has no key balanced_families"):
        mp.map_effect(cohort, config=config, **QUICK)


def test_a_columns_name_changes_nothing(cohort):
    site, centre = (mp.map_effect(cohort, covariates=["age", name], **QUICK) for name in ("site", "centre"))
    for statistic in ("logp", "logpcorr"):
        assert_array_equal(site.get_map(statistic, "thickness+sulc"), centre.get_map(statistic, "thickness+sulc"))


def test_clusters_have_one_number_in_the_table_the_labels_and_the_means(cohort, effect, areas, tmp_path):
    effect.save(tmp_path)
    clusters, means = (pd.read_csv(tmp_path / f"maps/{name}.tsv", sep="\t") for name in ("clusters", "cluster_means"))
    files = [nib.load(tmp_path / f"maps/hemi-{hemi}_space-fsaverage5_desc-thickness_dseg.label.gii") for hemi in "LR"]
    labels, own = np.concatenate([each.agg_data() for each in files]), clusters.query("features == 'thickness'")

    assert own["cluster"].tolist() == list(range(1, labels.max() + 1))
    assert len(own) > 1 and own["area_mm2"].is_monotonic_decreasing
    assert_array_equal(labels > 0, effect.get_map("logpcorr") > 0)
    for row in own.itertuples():
        expected = np.average(thickness_of(cohort, means), axis=1, weights=areas * (labels == row.cluster))
        assert_allclose(means[f"thickness_cluster{row.cluster}_thickness"], expected, rtol=1e-5)
        assert areas[labels == row.cluster].sum() == pytest.approx(row.area_mm2)
        assert row.direction == "thickness lower"
        assert sum(int(part.split()[-1][:-1]) for part in row.regions.split(", ")) == pytest.approx(100, abs=4)
    assert means["chose_clusters"].all()
    assert clusters["direction"].iloc[-1].startswith("thickness lower, sulc ")


@pytest.mark.skipif(not shutil.which("wb_command"), reason="Connectome Workbench is not installed")
def test_workbench_reads_the_spec_and_its_surfaces(effect, tmp_path):
    effect.save(tmp_path)
    subprocess.run(["wb_command", "-zip-spec-file", "maps.spec", "all", "all.zip"], cwd=tmp_path / "maps", check=True)
    shutil.unpack_archive(tmp_path / "maps/all.zip", tmp_path)
    surface = tmp_path / "all/hemi-R_space-fsaverage5_inflated.surf.gii"
    said = subprocess.run(["wb_command", "-file-information", surface], capture_output=True, text=True).stdout

    assert {path.name for path in tmp_path.glob("all/*.gii")} == {path.name for path in tmp_path.glob("maps/*.gii")}
    assert "CortexRight" in said and "Inflated" in said


def test_a_map_that_does_not_exist_is_answered_with_the_choices(effect):
    with pytest.raises(ValueError, match="logp, logpcorr"):
        effect.get_map("t", "thickness+sulc")
    with pytest.raises(ValueError, match="thickness, sulc"):
        effect.get_map("d", "sulc+thickness")
    assert_array_equal(effect.get_map("d", "sulc+thickness", "thickness"), effect.get_map("d"))


def test_tfce_follows_that_of_the_t_map_with_the_templates_areas(cohort, template):
    effect = mp.map_effect(cohort, correction="tfce", permutations=39)
    side, left = template.hemispheres[0], slice(0, template.hemispheres[0].n_vertices)
    unscaled = tfce(effect.get_map("t")[left], side.white.adjacency, side.areas_mm2)

    assert np.corrcoef(effect.get_map("tfce")[left], unscaled)[0, 1] > 0.95
    assert effect.get_map("tfce")[left].min() == pytest.approx(unscaled.min(), rel=0.5)
    assert_array_equal(effect.get_map("cluster") > 0, effect.get_map("logpcorr") > 0)
    assert set(effect.clusters["features"]) == {"thickness", "thickness+sulc"}


def test_change_gives_each_groups_mean_and_a_row_for_each_visit(make_lab):
    lab = make_lab(["thickness"], people=30, effect=4, yearly_change=0.5, visits=3, sites=1)
    cohort = mp.load_cohort(lab.bids, lab.output, "thickness", nprocs=1)
    effect = mp.map_effect(cohort, change=True, covariates="none", **QUICK)
    question, vertex = effect.question, np.abs(effect.get_map("t")).argmax()
    scans = question.scans.merge(
        cohort.scans[["participant_id", "session_id"]].assign(y=cohort.get_map("thickness")[:, vertex])
    )
    slopes = [np.polyfit(own["years"], own["y"], 1)[0] for _, own in scans.groupby("participant_id", sort=False)]
    fit = smf.wls("slope ~ label", question.people.assign(slope=slopes), weights=question.weights).fit()

    assert effect.get_map("t")[vertex] == pytest.approx(fit.tvalues["label"], rel=1e-3)
    assert effect.get_map("controlchange")[vertex] == pytest.approx(fit.params["Intercept"], abs=1e-4)
    assert effect.get_map("casechange")[vertex] == pytest.approx(fit.params.sum(), abs=1e-4)
    assert_array_equal(effect.cluster_means["years"], scans["years"])


def test_regional_means_are_of_every_scan_and_weighted_by_area(cohort, template, areas):
    regions = tabulate_regions(mp.ask(cohort))
    labels, _, names = nib.freesurfer.read_annot(template.folder / "label/rh.aparc.annot")
    inside = np.append(np.zeros(len(labels)), labels == names.index(b"precuneus"))
    expected = np.average(thickness_of(cohort, regions.means), axis=1, weights=areas * inside)
    by_group = regions.deviations.groupby("diagnosis")["thickness_L_entorhinal"]

    assert len(regions.means) == 80 and regions.means.columns.equals(regions.deviations.columns)
    assert_allclose(regions.means["thickness_R_precuneus"], expected, rtol=1e-5)
    assert by_group.mean()["AD"] < by_group.mean()["MCI"] < -0.3 < by_group.mean()["CN"] < 0.3


def test_one_scan_without_a_diagnosis_has_means_and_no_z_scores(lab, tmp_path):
    regions = tabulate_regions(mp.load_cohort(lab.bids, lab.output, "sulc", participant_label="001", nprocs=1))
    regions.save(tmp_path)

    assert [path.name for path in tmp_path.glob("regions/*")] == ["means.tsv"]
    assert "10 or more controls" in regions.facts["regions"]["notes"][0]


@pytest.mark.parametrize("name", ["{}h.mine.annot", "hemi-{}_mine.label.gii", "mine.{}.label.gii"])
def test_a_users_atlas_is_found_from_one_of_its_files(cohort, areas, tmp_path, name):
    labels = np.arange(10242) % 3
    paths = [tmp_path / name.format(hemi) for hemi in ("lr" if "annot" in name else "LR")]
    for hemi, path in zip("LR", paths, strict=True):
        if "annot" in name:
            colours = np.array([[1, 1, 1, 0], [9, 0, 0, 0], [0, 9, 0, 0]])
            nib.freesurfer.write_annot(path, labels, colours, ["Unknown", "a b", "insula"])
        else:
            write_labels(path, hemi, labels, ["a b", "insula"])
    alone = tabulate_regions(cohort, features="thickness", atlas=paths[1]).means
    both = tabulate_regions(cohort, features="thickness", atlas=["aparc", *paths]).means
    expected = np.average(cohort.get_map("thickness")[:, :10242], axis=1, weights=areas[:10242] * (labels == 2))

    assert alone.filter(regex="^thickness_").columns.tolist() == [
        f"thickness_{hemi}_{region}" for hemi in "LR" for region in ("a b", "insula")
    ]
    assert_allclose(alone["thickness_L_insula"], expected, rtol=1e-5)
    assert_allclose(both["thickness_L_mine_insula"], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "vertices", "cause"),
    [("x.label.gii", 10242, "which hemisphere"), ("lh.x.label.gii", 32492, "32,492 vertices"), ("", 0, "It has aparc")],
)
def test_a_wrong_atlas_is_refused_with_its_cause(cohort, tmp_path, name, vertices, cause):
    if name:
        write_labels(tmp_path / name, "L", np.ones(vertices, int), ["all"])
    with pytest.raises(mp.InputError, match=cause):
        tabulate_regions(cohort, atlas=tmp_path / name if name else "desikan")


def test_no_scan_of_a_control_shapes_their_own_z_score(rng):
    person, values = np.arange(60) % 40, rng.normal(size=(60, 1, 5))
    design = np.column_stack([np.ones(60), rng.normal(size=60)]), (person % 5)[:, None], person, np.arange(40)
    before = z_scores(values, *design)
    values[3] += 50
    after = z_scores(values, *design)

    assert after[3].min() > 20
    assert_allclose(after[43], before[43])


@pytest.mark.parametrize("table", ["thickness", "contrast"])
def test_five_percent_of_abides_held_out_controls_lie_beyond_196(real_data, rng, table):
    people, values = (
        pd.read_csv(real_data / f"cohorts/abide-contrast/{name}.tsv", sep="\t", index_col=0).dropna(subset=needed)
        for name, needed in (("participants", ["age", "sex"]), (table, None))
    )
    people = people[(people["group"] != "autism") & people.index.isin(values.index)]
    fixed = np.column_stack([np.ones(len(people)), people["age"], people["sex"] == "M"])
    given = values.loc[people.index].to_numpy()[:, None], fixed, pd.factorize(people["site"])[0][:, None]
    everyone, half = np.arange(len(people)), rng.permutation(len(people)) % 2
    halves = [z_scores(*given, everyone, everyone[half != each])[half == each] for each in (0, 1)]

    assert 0.04 <= (np.abs(z_scores(*given, everyone, everyone)) > 1.96).mean() <= 0.06
    assert 0.04 <= (np.abs(np.concatenate(halves)) > 1.96).mean() <= 0.06
