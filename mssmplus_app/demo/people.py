"""Who is in a simulated cohort: diagnoses, sites, visits, cognitive scores and brain volumes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from mssmplus_app.demo import DISEASES

VENDORS = ("Siemens", "GE", "Philips")
STAGES = {"CN": 0.0, "MCI": 0.5, "AD": 1.0}  # the mean severity of each diagnosis
APOE4_SHARES = {"CN": 0.25, "MCI": 0.45, "AD": 0.6}
FIRST_DAY = pd.Timestamp("2010-01-01 10:00")


@dataclass(frozen=True)
class Scenario:
    """How a simulated cohort is made up. ``docs/demo.md`` describes the diseases and the noise.

    Parameters
    ----------
    people : int
    effect : float
        The strength of the disease, at every visit. With 0 there is no disease in any map or volume. Above 1 only the
        cortex changes more, because the volumes then have the loss that real patients have.
    disease : {"focal", "diffuse", "one-sided", "adni", "mixed"}
    case_share, mci_share : float
        The shares of people who have AD and MCI at their first visit. The rest are CN.
    age_gap : float
        How many years older the people with AD are than the controls.
    case_spread : float
        The SD of the people with AD, as a multiple of the controls' SD.
    apoe_effect : float
        How much stronger the disease is in carriers of APOE4. With 0.5 it is half as strong again.
    sites : int
        The number of sites. Each has one scanner, and the vendors take turns.
    site_effect : float
        The size of the differences between scanners. With 1 they are as large as in real data.
    site_bias : float
        The SD, between sites, of the log odds of being a patient.
    vendor_bias, vendor_noise : float
        How much likelier a patient is to be scanned by the second vendor, and how much noisier that vendor is.
    low_field_share, field_bias : float
        The share of controls who are scanned at 1.5 T and not at 3 T, and how much larger that share is in patients.
    visits : int
        The most visits of one person, about a year apart. Patients drop out sooner than controls.
    yearly_change : float
        How much the disease of a person with AD grows in a year, as a share of ``effect``.
    converters : float
        The share of people with MCI who get AD within 3.5 years. A fifth as many controls then get MCI.
    scanner_change : float
        The share of people whose later visits are on another vendor's 3 T scanner.
    seed, world : int
        ``seed`` draws the people. Cohorts of one ``world`` share their scanners and their disease.
    """

    people: int = 120
    effect: float = 1.0
    disease: str = "focal"
    case_share: float = 0.4
    mci_share: float = 0.0
    age_gap: float = 6.0
    case_spread: float = 1.0
    apoe_effect: float = 0.0
    sites: int = 3
    site_effect: float = 1.0
    site_bias: float = 0.0
    vendor_bias: float = 0.1
    vendor_noise: float = 1.2
    low_field_share: float = 0.0
    field_bias: float = 0.0
    visits: int = 1
    yearly_change: float = 0.15
    converters: float = 0.4
    scanner_change: float = 0.0
    seed: int = 0
    world: int = 0

    def __post_init__(self) -> None:
        if self.disease not in DISEASES:
            raise ValueError(f"disease is {self.disease!r}, but it must be one of {', '.join(DISEASES)}.")
        if self.case_share + self.mci_share > 1:
            raise ValueError(f"The shares of AD and MCI, {self.case_share} and {self.mci_share}, add up to over 1.")
        if self.sites < 1 or self.visits < 1:
            raise ValueError("A cohort needs at least one site and one visit.")


def draw_people(scenario: Scenario) -> pd.DataFrame:
    """One row a person, as they are at their first visit."""
    rng, n = np.random.default_rng([scenario.seed, 0]), scenario.people
    limits = [round(share * n) for share in (scenario.case_share, scenario.case_share + scenario.mci_share)]
    diagnosis = pd.Series(np.array(["AD", "MCI", "CN"])[np.searchsorted(limits, rng.permutation(n), "right")])
    stage = diagnosis.map(STAGES).to_numpy(float)
    site = _draw_sites(scenario, stage > 0, rng)
    return pd.DataFrame(
        {
            "participant_id": [f"sub-{number:0{max(3, len(str(n)))}}" for number in range(1, n + 1)],
            "diagnosis": diagnosis,
            "age": rng.normal(70 + scenario.age_gap * stage, 7.5).clip(45, 99).round(1),
            "sex": np.where(rng.random(n) < 0.6 - 0.13 * stage, "F", "M"),
            "vendor": np.array(VENDORS)[site % len(VENDORS)],
            "site": [f"site{number + 1:02}" for number in site],
            "field_strength": np.where(
                rng.random(n) < scenario.low_field_share + scenario.field_bias * (stage > 0), 1.5, 3.0
            ),
            "APOE4": (rng.random(n) < diagnosis.map(APOE4_SHARES).to_numpy(float)).astype(int),
        }
    )


def _draw_sites(scenario: Scenario, is_patient: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    vendor = np.arange(scenario.sites) % len(VENDORS)
    leaning = scenario.site_bias / 2 * np.random.default_rng([scenario.world, 5]).standard_normal(scenario.sites)
    bias = scenario.vendor_bias
    controls = np.array([0.5, 0.25, 0.25])[vendor] * np.exp(-leaning)
    patients = np.array([0.5 - bias, 0.25 + bias, 0.25])[vendor] * np.exp(leaning)
    limits = np.cumsum([controls, patients] / np.bincount(vendor)[vendor], axis=1)[is_patient.astype(int)]
    return (rng.random((len(is_patient), 1)) * limits[:, -1:] > limits).sum(axis=1)


def draw_scans(people: pd.DataFrame, scenario: Scenario) -> tuple[pd.DataFrame, pd.DataFrame]:
    """One row a scan, in two tables: what a study would record, and the truth behind it.

    The truth has ``person`` (the row in ``people``), ``visit``, ``years`` since the first visit, ``severity``
    (about 1 in AD), ``disease`` (its strength in the brain) and the volumes of ``aseg.stats``.
    """
    rng = np.random.default_rng([scenario.seed, 4])
    stage = people["diagnosis"].map(STAGES).fillna(0).to_numpy(float)
    start, pace, converts_after = _draw_courses(stage, scenario, rng)
    person, visit, years = _draw_visits(stage, scenario.visits, rng)
    scans = people.iloc[person].reset_index(drop=True)
    severity = start[person] + scenario.yearly_change * pace[person] * years
    disease = scenario.effect * severity * (1 + scenario.apoe_effect * np.asarray(scans.get("APOE4", 0)))
    if scenario.visits > 1:
        days = rng.integers(0, 3 * 365, len(people))[person] + (365.25 * years).round()
        scans.insert(1, "session_id", [f"ses-M{12 * number:03}" for number in visit])
        scans["acq_time"] = (FIRST_DAY + pd.to_timedelta(days, "D")).strftime("%Y-%m-%dT%H:%M:%S")
        scans["age"] = (scans["age"] + years).round(2)
        scans.loc[years >= converts_after[person], "diagnosis"] = scans["diagnosis"].map({"CN": "MCI", "MCI": "AD"})
        _change_scanners(scans, person, visit, scenario.scanner_change, rng)
    # In OASIS-1 the mean and SD are 29.0 and 1.2 without dementia, 25.6 and 3.5 at CDR 0.5, and 21.7 and 3.8 at CDR 1.
    ability = 0.8 * rng.standard_normal(len(people))[person] + 0.6 * rng.standard_normal(len(scans))
    scans["MMSE"] = (29.2 - 7.4 * severity + (1.5 + 1.5 * severity) * ability).round().clip(0, 30).astype(int)
    truth = pd.DataFrame({"person": person, "visit": visit, "years": years, "severity": severity, "disease": disease})
    return scans, truth.join(_draw_volumes(scans, person, disease / max(scenario.effect, 1), rng))


def _draw_courses(stage: np.ndarray, scenario: Scenario, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Each person's first severity, how fast it grows (1 in AD), and the years until their next diagnosis."""
    n, is_mci = len(stage), stage == STAGES["MCI"]
    luck, speed, draw, wait = rng.gamma(9, 1 / 9, n), rng.gamma(4, 1 / 4, n), rng.random(n), rng.uniform(0.5, 3.5, n)
    converts = draw < scenario.converters * np.where(is_mci, 1, (stage == 0) * is_mci.any() / 5)
    start = luck * np.where(is_mci, np.where(converts, 0.7, 0.35), stage)
    return start, speed * np.where(converts, 1, stage**2), np.where(converts, wait, np.inf)


def _draw_visits(stage: np.ndarray, most: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Each scan's person, the number of its visit, and its years since the first. Everyone has a second visit."""
    counts = np.minimum(most, 1 + rng.geometric(0.1 + 0.3 * stage))
    person, visit = np.nonzero(np.arange(most) < counts[:, None])
    days = (365.25 * visit + (visit > 0) * rng.uniform(-60, 120, len(visit))).round()
    return person, visit, days / 365.25


def _change_scanners(
    scans: pd.DataFrame, person: np.ndarray, visit: np.ndarray, share: float, rng: np.random.Generator
) -> None:
    counts = np.bincount(person)
    changes_at = np.where(rng.random(len(counts)) < share, rng.integers(1, counts), np.inf)
    if (later := visit >= changes_at[person]).any():
        scans.loc[later, "vendor"] = scans["vendor"].map(dict(zip(VENDORS, np.roll(VENDORS, -1), strict=True)))
        scans.loc[later, "field_strength"] = 3.0


def _draw_volumes(
    scans: pd.DataFrame, person: np.ndarray, disease: np.ndarray, rng: np.random.Generator
) -> pd.DataFrame:
    """Both sides together. The hippocampus follows age, head size and dementia as it does in OASIS-1."""
    head, hippocampus, amygdala, ventricles = rng.standard_normal((4, person.max(initial=-1) + 1))[:, person]
    decades = (scans["age"].to_numpy(float) - 70) / 10
    etiv = np.where(scans["sex"] == "M", 1.56e6, 1.40e6) + 1.3e5 * head
    hippocampus = 7560 - 580 * decades + 0.002 * (etiv - 1.48e6) - 1200 * disease + 700 * hippocampus
    volumes = {
        "hippocampus_mm3": hippocampus.clip(2000),
        "amygdala_mm3": (0.38 * hippocampus + 250 * amygdala).clip(700),
        "ventricles_mm3": 0.018 * etiv * np.exp(0.3 * decades + 0.35 * disease.clip(max=4) + 0.4 * ventricles),
    }
    measured = {name: values * rng.normal(1, 0.015, len(scans)) for name, values in volumes.items()}
    return pd.DataFrame({"etiv_mm3": etiv, **measured}).round(1)
