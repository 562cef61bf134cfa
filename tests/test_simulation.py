"""The simulator does what its scenario says, and its noise is like that of real people."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mssmplus_app.demo.people import draw_scans
from mssmplus_app.demo.simulation import Scenario, Simulation, draw_people
from mssmplus_app.demo.template import region_table
from mssmplus_app.features import FeatureSet
from mssmplus_app.io.template import load_template

THICKNESS = FeatureSet.parse("thickness")


def test_its_regions_vary_as_abides_do(real_data, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    monkeypatch.delitem(sys.modules, "timing", raising=False)
    from realism import compare

    figures = compare(real_data, people=400, worlds=1).drop("Share of variance in components 2 to 6", level="Figure")
    assert_allclose(figures["Simulated"], figures["Real"], rtol=0.25)


def test_the_demos_regions_are_nearly_freesurfers(real_data, template):
    real = load_template("fsaverage5", real_data / "real/derivatives/freesurfer/fsaverage5")
    for ours, theirs in zip(template, real, strict=True):
        names = [np.array(side.region_names)[side.regions] for side in (ours, theirs)]
        assert (names[0] == names[1])[ours.cortex & (theirs.regions >= 0)].mean() > 0.95


def disease_of(template, **scenario):
    """What the disease adds to one person's maps, for each unit of its strength."""
    ill, well = (Simulation(template, Scenario(1, effect, case_share=1, **scenario)) for effect in (1, 0))
    return {name: (values - well.maps(0)[name]) / ill.truth.disease[0] for name, values in ill.maps(0).items()}


def test_adnis_pattern_has_its_published_size(template):
    side, table = template.hemispheres[0], region_table().dropna()
    names = np.array(side.region_names)[side.regions[side.cortex]]
    change = pd.Series(disease_of(template, disease="adni")["thickness"][template.spans["L"], 0]).groupby(names).mean()
    assert_allclose(change[table.index] / table.thickness_sd, table.adni_d, atol=0.01)


def test_the_mixed_disease_changes_its_mix_between_places(template):
    change = disease_of(template, disease="mixed")
    signs = np.sign(np.column_stack([change["thickness"], change["gwc"][:, 3], change["sulc"]]).round(3))
    assert {(-1, 0, 0), (0, 1, 0), (-1, -1, 0), (0, 0, 1)} <= set(map(tuple, signs))


def test_cases_can_vary_more_and_no_map_depends_on_the_others(template):
    def thickness(spread):
        return Simulation(template, Scenario(4, effect=0, case_share=0.5, case_spread=spread)).features(THICKNESS)[:, 0]

    simulation = Simulation(template, Scenario(4, effect=0, case_share=0.5))
    mean, usual, wide, is_case = thickness(0), thickness(1), thickness(1.4), simulation.people.diagnosis == "AD"
    assert_allclose((wide - mean).std(axis=0)[is_case] / (usual - mean).std(axis=0)[is_case], 1.4, rtol=0.02)
    assert_array_equal(wide[:, ~is_case], usual[:, ~is_case])
    assert_array_equal(simulation.maps(2)["thickness"][:, 0], usual[:, 2])


def test_sites_and_field_strengths_can_differ_in_their_share_of_cases():
    fair, biased = (
        draw_people(Scenario(6000, sites=10, vendor_bias=0, site_bias=bias, field_bias=0.6 * bias)) for bias in (0, 1)
    )
    fair_shares, biased_shares = ((each.diagnosis == "AD").groupby(each.site).mean() for each in (fair, biased))
    assert len(fair_shares) == 10 and fair_shares.std() < 0.04 and biased_shares.std() > 0.12
    assert (biased.field_strength == 1.5).groupby(biased.diagnosis).mean().tolist() == pytest.approx([0.6, 0], abs=0.03)


def test_patients_drop_out_decline_and_convert():
    scenario = Scenario(3000, case_share=0.3, mci_share=0.3, visits=5)
    scans, truth = draw_scans(draw_people(scenario), scenario)
    visits = scans.join(truth).groupby("person")
    first, last, stage = visits.first(), visits.last(), visits.diagnosis.first()

    assert last.years.groupby(stage).mean()[["AD", "MCI", "CN"]].is_monotonic_increasing
    rates = ((last.disease - first.disease) / last.years).groupby(stage).median()
    assert rates["CN"] == 0 and rates["AD"] == pytest.approx(scenario.yearly_change, rel=0.15)
    assert (last.diagnosis == "AD")[(stage == "MCI") & (last.years > 3.5)].mean() == pytest.approx(0.4, abs=0.06)
    assert first.MMSE.groupby(stage).mean().tolist() == pytest.approx([21.7, 29, 25.6], abs=0.4)  # as in OASIS-1
    assert (first.MMSE[stage == "CN"] == 30).mean() > 0.3


def test_a_persons_visits_resemble_each_other(template):
    simulation = Simulation(template, Scenario(2, effect=0, sites=1, visits=2))
    first, again, other, _ = simulation.features(THICKNESS)[:, 0].T
    assert 0.2 < np.std(first - again) / np.std(first - other) < 0.5
