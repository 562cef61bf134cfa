"""What applying a saved model takes at either level: matching settings, and the cautions beside a probability."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mssmplus_app.app.settings import Settings
from mssmplus_app.io.feature_files import ScanFiles, freesurfer_era
from mssmplus_app.messages import Exit, InputError
from mssmplus_app.models.card import describe_model, novelties

if TYPE_CHECKING:
    from mssmplus_app.models.ensemble import Ensemble

UNCHECKED = "quality is unchecked"


def match_model(settings: Settings) -> Settings:
    """The settings with the model's space, and with gyrification computed if the model had it so."""
    assert settings.model
    saved = describe_model(settings.model)
    space, made = saved["Template"]["Space"], saved["Card"]["FeatureSettings"]
    if settings.space not in (None, space):
        raise InputError(f"{settings.model} works on {space}, not {settings.space}. Leave out --space.", Exit.USAGE)
    sampling = (made.get("gwc") or {}).get("Sampling", settings.sampling)
    if settings.level == "participant" and sampling != settings.sampling:
        raise InputError(f"{settings.model} was trained with --sampling {sampling}. Use that too.", Exit.USAGE)
    compute_lgi = settings.compute_lgi or (made.get("lgi") or {}).get("Method") == "MSSM+"
    return replace(settings, space=space, compute_lgi=compute_lgi)


def columns_needed(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The table columns that a model reads, as options for ``describe`` and ``select_cohort``."""
    protocol = saved["Protocol"]
    covariates = protocol["covariates"] if saved["Model"] == "covariates" else []
    return {"extra": [*covariates, *filter(None, [protocol["batch"]])], "categories": protocol["categories"]}


def mismatch(card: Mapping[str, Any], files: ScanFiles) -> str | None:
    """Why a scan's features are not of the kind that the model was trained on."""
    for family, trained in card["FeatureSettings"].items():
        if None not in (trained, files.settings(family)) and files.settings(family) != trained:
            return f"its {family} was made with {files.settings(family)}, and the model's with {trained}"
    eras = {freesurfer_era(version) for version in card["Population"]["Counts"]["freesurfer_version"]}
    if (
        "sulc" in card["FeatureSettings"]
        and eras
        and files.freesurfer_version
        and freesurfer_era(files.freesurfer_version) not in eras
    ):
        return f"FreeSurfer {files.freesurfer_version} scales sulcal depth unlike the model's ({eras.pop()})"
    return None


def cautions(model: "Ensemble", people: pd.DataFrame, deviations: np.ndarray) -> list[list[str]]:
    """For each person, how they lie outside what the model knows. ``people`` also have ``quality`` and a version."""
    from mssmplus_app.models.ensemble import family_distances

    distances, batch, found = family_distances(deviations, model.method.feature_set), model.protocol.batch, []
    for row, person in enumerate(people.to_dict("records")):
        own = novelties(model.card["Population"], person)
        if batch and person[batch] not in model.harmonized_sites:
            own.append(f"not harmonised: the model does not know this {batch} (see --adapt)")
        if unusual := [family for family, usual in model.usual_distances.items() if distances[family][row] > usual]:
            own.append(f"the features lie outside the training population ({', '.join(unusual)})")
        found.append(own + [UNCHECKED] * (person["quality"] == "unchecked"))
    return found
