"""Each kind of question from the files to the maps, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import mssmplus_app as mp
from mssmplus_app.cohort.change import likeliest_ratio

pytestmark = pytest.mark.usefixtures("no_report")
UNSMOOTHED = ("--features", "thickness", "--analyses", "maps", "--fwhm", 0)
VERTICES = [10, 5000, 15000]


@pytest.fixture(scope="module")
def lab(make_lab):
    return make_lab(["thickness"], people=60, mci_share=0.25, visits=4, effect=2, yearly_change=0.5, sites=4)


@pytest.fixture(scope="module")
def cohort(lab):
    return mp.load_cohort(lab.bids, lab.output, "thickness", nprocs=1)


def scans_with_values(cohort):
    cortex = np.flatnonzero(np.concatenate([side.cortex for side in cohort.template]))
    values = cohort.get_map("thickness")[:, cortex[VERTICES]].astype(float)
    scans = cohort.scans.assign(**{f"v{vertex}": own for vertex, own in zip(VERTICES, values.T, strict=True)})
    return scans.assign(case=scans["diagnosis"].map({"AD": 1, "CN": 0}))


@pytest.mark.parametrize(
    ("options", "effects", "term"),
    [
        ("--outcome MMSE", "MMSE", "MMSE"),
        ("--trend CN MCI AD", "stage", "stage"),
        ("--interaction APOE4", "case * APOE4", "case:APOE4"),
        ("--outcome MMSE --interaction sex", "MMSE * sex", "MMSE:sex[T.M]"),
    ],
)
def test_t_is_that_of_the_linear_model(lab, cohort, options, effects, term):
    t = lab.results(*UNSMOOTHED, *options.split(), name=term[:4] + str(len(options))).map("thickness", "t")
    people = scans_with_values(cohort).drop_duplicates("participant_id")
    people["stage"] = people["diagnosis"].map({"CN": 0, "MCI": 1, "AD": 2})
    if "case" in effects:  # a converter takes part with their first scan as a case
        people = scans_with_values(cohort).dropna(subset="case").drop_duplicates("participant_id")
    fits = [smf.ols(f"v{vertex} ~ {effects} + age + sex + C(site)", people).fit() for vertex in VERTICES]
    assert_allclose(t[VERTICES], [fit.tvalues[term] for fit in fits], atol=2e-3)


def test_change_is_the_weighted_model_of_each_persons_slope(lab, cohort):
    results = lab.results(*UNSMOOTHED, "--change", name="change")
    question, scans = mp.ask(cohort, change=True).read(), scans_with_values(cohort)
    people = scans.drop_duplicates("participant_id").set_index("participant_id").loc[question.people["participant_id"]]
    expected = []
    for name in (f"v{vertex}" for vertex in VERTICES):
        slopes = {
            person: np.polyfit(own["years"], own[name], 1)[0]
            for person, own in scans.groupby("participant_id")
            if len(own) > 1
        }
        data = people.assign(slope=pd.Series(slopes))
        expected.append(
            smf.wls("slope ~ case + age + sex + C(site)", data, weights=question.weights).fit().tvalues["case"]
        )

    t = results.map("thickness", "t")
    assert_allclose(t[VERTICES], expected, atol=2e-3)
    assert t[lab.simulation.planted > 0.9].mean() < -3 < t[lab.simulation.planted == 0].mean()


@pytest.mark.parametrize("ratio", [0.03, 0.3, 3])
def test_the_ratio_of_variances_is_recovered(rng, ratio):
    visits = rng.integers(2, 5, 150)
    person = np.repeat(np.arange(150), visits)
    years = pd.Series(np.concatenate([np.cumsum(rng.uniform(0.5, 2, count)) for count in visits]))
    times = (years - years.groupby(person).transform("mean")).to_numpy()
    levels, slopes = rng.normal(size=(2, 40, 150))[..., person]
    values = (5 * levels + (1 + ratio**0.5 * slopes) * times + rng.normal(size=slopes.shape)) * rng.uniform(
        1, 9, (40, 1)
    )
    assert likeliest_ratio(values, person, times) == pytest.approx(ratio, rel=0.3)


def test_change_is_predicted_from_one_row_for_each_person(cohort):
    scores = mp.cross_validate(cohort, change=True, models="linear")
    assert scores.predictions.query("model == 'linear'")["participant_id"].is_unique
    assert scores.metrics.set_index("model")["auroc"]["linear"] > 0.85


def test_longitudinal_features_are_used_for_change_alone_and_never_pooled(make_lab):
    lab = make_lab(["thickness"], people=12, visits=2, case_share=0.5, sites=1)
    (folder := lab.output / "longitudinal").mkdir()
    for person in sorted(lab.output.glob("sub-*"))[2:]:
        (folder / person.name).symlink_to(person)
    cohort = mp.load_cohort(lab.bids, lab.output, "thickness")
    change, once = mp.ask(cohort, change=True), mp.ask(cohort)

    def folders(question):
        return {each.paths["thickness"][0].parents[3] for each in question.cohort.files_of(question.scans["scan"])}

    assert (folders(change), folders(once)) == ({folder}, {lab.output})
    assert len(once.people) == 12 and not {"sub-001", "sub-002"} & set(change.people["participant_id"])
