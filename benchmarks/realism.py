"""How the simulator's regional values vary, beside ABIDE's real contrast and thickness from 21 sites.

    python benchmarks/realism.py DATA_DIR

Both cohorts have 859 people. Every figure but the sites' share is taken within sites, with age and sex held equal.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from timing import markdown

from mssmplus_app.demo.simulation import Scenario, Simulation
from mssmplus_app.demo.template import region_table
from mssmplus_app.features import FAMILIES
from mssmplus_app.io.template import Template, load_template

Tables = tuple[pd.DataFrame, dict[str, np.ndarray]]  # the people, and each family's (n_people, 68) regional means


def real(data_dir: Path) -> Tables:
    people, percent, thickness = (
        pd.read_csv(data_dir / f"cohorts/abide-contrast/{name}.tsv", sep="\t", index_col=0)
        for name in ("participants", "contrast", "thickness")
    )
    columns = [f"{hemi}_{region}" for hemi in ("lh", "rh") for region in region_table().index]
    tables = {"gwc": (200 - percent) / (200 + percent), "thickness": thickness}
    return people, {family: table.loc[people.index, columns].to_numpy() for family, table in tables.items()}


def simulated(template: Template, scenario: Scenario) -> Tables:
    simulation = Simulation(template, scenario)
    names = template.to_cortex(
        np.array([f"{side.hemi}{name}" for name in side.region_names])[side.regions] for side in template
    )
    members = np.array([names == f"{hemi}{region}" for hemi in "LR" for region in region_table().index], np.float32)
    members /= members.sum(axis=1, keepdims=True)
    as_freesurfer = [FAMILIES["gwc"].maps.index(name) for name in ("gwc_g20_w1000", "gwc_g40_w1000")]
    means = []
    for person in range(scenario.people):
        maps = simulation.maps(person, ["gwc", "thickness"])
        means.append([members @ maps["gwc"][:, as_freesurfer].mean(axis=1), members @ maps["thickness"][:, 0]])
    return simulation.people, dict(zip(["gwc", "thickness"], np.swapaxes(means, 0, 1), strict=True))


def statistics(people: pd.DataFrame, tables: dict[str, np.ndarray]) -> pd.Series:
    covariates = np.column_stack([np.ones(len(people)), people.age, people.sex == "M"])
    with_sites = np.column_stack([covariates, pd.get_dummies(people.site, drop_first=True)])
    figures, within = {}, {}
    for family, values in tables.items():
        total, within[family] = (values - each @ np.linalg.lstsq(each, values)[0] for each in (covariates, with_sites))
        correlations, scores = np.corrcoef(within[family].T), within[family] / within[family].std(axis=0)
        figures |= {
            (family, "Share of variance that sites explain"): np.mean(
                1 - within[family].var(axis=0) / total.var(axis=0)
            ),
            (family, "SD of a region"): within[family].std(axis=0).mean(),
            (family, "Correlation between regions"): correlations[np.triu_indices(68, 1)].mean(),
            (family, "Correlation between left and right"): np.diag(correlations, 34).mean(),
            (family, "Share of variance in components 2 to 6"): np.linalg.eigvalsh(correlations)[-6:-1].sum() / 68,
            (family, "SD of the logarithm of a person's noise"): np.log(scores.std(axis=1)).std(),
        }
    figures["both", "Correlation of contrast with thickness"] = (
        pd.DataFrame(within["gwc"]).corrwith(pd.DataFrame(within["thickness"])).mean()
    )
    return pd.Series(figures).rename_axis(["Map", "Figure"])


def compare(data_dir: Path, people: int = 859, worlds: int = 5) -> pd.DataFrame:
    """The real figures, and the means of several simulated worlds, each with 21 scanners of its own."""
    template = load_template("fsaverage5", data_dir.resolve() / "real/derivatives/freesurfer/fsaverage5")
    scenarios = (Scenario(people, effect=0, sites=21, vendor_noise=1, seed=seed, world=seed) for seed in range(worlds))
    ours = pd.concat([statistics(*simulated(template, scenario)) for scenario in scenarios], axis=1).mean(axis=1)
    return pd.DataFrame({"Real": statistics(*real(data_dir)), "Simulated": ours})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_dir", type=Path)
    print(markdown(compare(parser.parse_args().data_dir).round(3).reset_index()))
