"""``--analyses maps``: where the groups differ."""

from pathlib import Path

from mssmplus_app.io.files import write_table
from mssmplus_app.io.selection import TRAINING_ROLES
from mssmplus_app.maps.effects import write_group_maps
from mssmplus_app.maps.testing import EffectTest
from mssmplus_app.study.plan import Needs, Plan
from mssmplus_app.study.study import Study


def needs(plan: Plan) -> Needs:
    return Needs(maps=True)


def run(study: Study, folder: Path) -> None:
    mapping = EffectTest.of(study, study.rows(*TRAINING_ROLES))
    write_table(folder / "maps/summary.tsv", write_group_maps(folder / "maps", mapping.results(), study))
    study.facts["maps"] = {
        "people": len(mapping.tested),
        "covariates": mapping.covariate_names,
        "permuted_within": mapping.strata_names,
        "balanced_families": mapping.balanced,
    }
