"""The group level: load the cohort, ask the question, check the plan, call each analysis, and publish."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from pkgutil import resolve_name
from typing import NamedTuple

import pandas as pd

import mssmplus_app as mp
from mssmplus_app.app.results import Result, RunFolder
from mssmplus_app.app.settings import ANALYSES, Settings
from mssmplus_app.cohort.cohort import Cohort
from mssmplus_app.cohort.question import Question
from mssmplus_app.features import FeatureSet, union
from mssmplus_app.messages import Exit, InputError
from mssmplus_app.options import MapOptions, ModelOptions, Options, QuestionOptions, RegionOptions, Sources
from mssmplus_app.recipes import Config
from mssmplus_app.work.resources import PARENT_GB, Cost, describe, free_disk_gb

log = logging.getLogger(__name__)

READING_S_PER_GB = 8
WRITING_S, WRITING_S_PER_VERTEX = 7, 4e-5  # to cut the supervertices, judge and save the results, and draw the report
SLOW_S = 3600


class Analysis(NamedTuple):
    """A public function, the options that it takes, and the function in ``models/`` that says what it will fit."""

    function: str
    options: tuple[type[Options], ...]
    methods: str | None = None


CALLS = {
    "maps": Analysis("map_effect", (MapOptions,)),
    "classify": Analysis("cross_validate", (ModelOptions,), "cross_validation:planned_methods"),
    "regions": Analysis("tabulate_regions", (RegionOptions,)),
    "vendors": Analysis("compare_vendors", (MapOptions, ModelOptions), "vendors:vendor_methods"),
    "sweep": Analysis("sweep", (ModelOptions,), "experiments:sweep_methods"),
    "ablation": Analysis("ablate", (ModelOptions,), "experiments:ablation_methods"),
}


def run_group_level(settings: Settings) -> Exit:
    if settings.model:
        _apply_model(settings.for_model())
    else:
        _analyse(settings)
    return Exit.OK


def _load(settings: Settings) -> Cohort:
    return mp.load_cohort(features=settings.features, workspace=settings.workspace, **settings.keywords(Sources))


def _analyse(settings: Settings) -> None:
    config = Config.read(settings.config, published=settings.published)
    analyses = [CALLS[name] for name in ANALYSES if name in settings.analyses]
    asks, tabulates = settings.analyses != ("regions",), "regions" in settings.analyses
    question = mp.ask(_load(settings), need_labels=asks, **settings.keywords(QuestionOptions))
    if asks:
        question.require(settings.folds if any(each.methods for each in analyses) else None)
    log.info("%s", question.summary())
    needed = question.available if "sweep" in settings.analyses else question.feature_set
    atlas = _atlas(settings, question) if tabulates else None
    scans = question.eligible if tabulates else question.scans
    _check_plan(settings, _stages(settings, question, analyses, _unread_gb(question, scans, needed)))
    if settings.dry_run:
        log.info("Nothing was written.")
        return
    question = question.read(needed)
    run = RunFolder(settings, question, [config, atlas, _checksums(question) if tabulates else None])
    if not run.is_done():
        results = [_supervertices(settings, question)] if asks else []
        results += [getattr(mp, each.function)(question, **settings.keywords(*each.options)) for each in analyses]
        run.publish(results)
    log.info("The report is %s", settings.group_dir / "report.html")


def _atlas(settings: Settings, question: Question) -> object:
    from mssmplus_app.maps.regions import Atlas

    return Atlas.read(question.cohort.template, settings.atlas)


def _supervertices(settings: Settings, question: Question) -> Result:
    from mssmplus_app.models.cross_validation import Supervertices
    from mssmplus_app.models.fitting import Setup

    result = Supervertices(Setup(question, ModelOptions(**settings.keywords(ModelOptions))))
    _ = result.facts  # a number of patches that cannot be cut is refused before the long work
    return result


def _unread_gb(question: Question, scans: pd.DataFrame, needed: FeatureSet) -> float:
    return question.cohort.store.pending_gb(question.cohort.files_of(scans["scan"]), needed)


def _checksums(question: Question) -> list[str]:
    """Of every scan in the regional tables. ``cohort.tsv`` has those with a role only."""
    cohort, names, needed = question.cohort, question.eligible["scan"].tolist(), union(question.feature_sets)
    cohort.read(names, needed)
    return [cohort.store.checksum(each, needed) for each in cohort.files_of(names)]


def _apply_model(settings: Settings) -> None:
    assert settings.model
    if settings.model.resolve().is_relative_to(settings.group_dir.resolve()):
        raise InputError(
            f"The model lies in {settings.group_dir}, where the results would go. Give them a --name.", Exit.USAGE
        )
    model = mp.load_model(settings.model)
    question = model.ask(_load(settings), **settings.keywords(QuestionOptions))
    log.info("%s", question.summary())
    if settings.dry_run:
        model.ensemble(question.cohort)
        unread_gb = _unread_gb(question, question.eligible, model.feature_set)
        log.info("Needs %.1f GB of disk. Nothing was written.", unread_gb)
        return
    result = model.adapt(question) if settings.adapt else model.score(question, prevalence=settings.prevalence)
    RunFolder(settings, result.question, (model.digest, result.facts)).publish([result])
    if settings.adapt:
        log.info("The adapted model is in %s", settings.group_dir / "models")
    log.info("The report is %s", settings.group_dir / "report.html")


def _stages(
    settings: Settings, question: Question, analyses: Iterable[Analysis], unread_gb: float
) -> dict[str, list[Cost]]:
    """The jobs ahead, if nothing is done yet. An analysis that the cohort does not allow stops here."""
    from mssmplus_app.maps.effects import mapping_costs  # only now torch, so that wrong input is answered at once
    from mssmplus_app.models.fitting import Setup

    stages: dict[str, list[Cost]] = defaultdict(list)
    stages["Reading the features"] = [
        Cost(unread_gb * READING_S_PER_GB / settings.workspace.resources.cpus, 0.6, unread_gb)
    ]
    methods = []
    for each in analyses:
        if MapOptions in each.options:
            stages["Mapping"] += mapping_costs(question, MapOptions(**settings.keywords(MapOptions)))
        if each.methods:
            setup = Setup.of(question, settings.keywords(ModelOptions))
            methods += resolve_name(f"mssmplus_app.models.{each.methods}")(setup)
    stages["Writing the results"] = [
        Cost(WRITING_S + WRITING_S_PER_VERTEX * question.cohort.template.n_cortex, PARENT_GB, 0)
    ]
    return stages | (setup.costs(methods) if methods else {})


def _check_plan(settings: Settings, stages: dict[str, list[Cost]]) -> None:
    """Say what is needed, and refuse what cannot fit."""
    resources = settings.workspace.resources
    log.info("%s", describe(list(stages.values()), resources, settings.work, PARENT_GB))
    if sum(job.seconds for job in stages.get("The largest fit", ())) / resources.cpus > SLOW_S:
        log.warning("Without a GPU, these networks may take hours. --models sv-vit-regional is the quickest.")
    if settings.dry_run:
        return
    for purpose, jobs in stages.items() if settings.workspace.is_local else ():
        resources.require(max(job.memory_gb for job in jobs), purpose)
    if (needed := sum(job.disk_gb for jobs in stages.values() for job in jobs)) > (free := free_disk_gb(settings.work)):
        raise InputError(
            f"{settings.work} needs about {needed:.1f} GB, and {free:.1f} GB are free. Choose another place with -w.",
            Exit.CANNOT_WRITE,
        )
