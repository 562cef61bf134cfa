"""Before any long work: what a group run will take, and whether it can be done at all."""

import logging
from collections.abc import Sequence

from mssmplus_app.analyses import asked_for
from mssmplus_app.messages import Exit, InputError
from mssmplus_app.models import costs
from mssmplus_app.models.chain import ModelSpec
from mssmplus_app.models.devices import choose_device
from mssmplus_app.models.patches import DEFAULT_COUNTS
from mssmplus_app.study.plan import Plan
from mssmplus_app.work.resources import Cost, Resources, describe, free_disk_gb

log = logging.getLogger(__name__)
READING_S_PER_GB = 4


def check_plan(plan: Plan, unread_gb: float) -> None:
    """Say what is needed if nothing is done yet, and refuse what cannot fit."""
    settings, resources, size = plan.settings, Resources.of(plan.settings), _size(plan)
    needs = [analysis.needs(plan) for analysis in asked_for(settings)]
    fits = [method for each in needs for method in each.methods for _ in range(each.rounds * settings.folds)]
    stages = {"Reading the features": [Cost(unread_gb * READING_S_PER_GB / resources.cpus, 0.6, unread_gb)]}
    if any(each.maps for each in needs):
        stages["Mapping"] = [costs.of_maps(size, settings, costs.mapping_threads(size, settings, resources))]
    if fits:
        at_once = costs.folds_at_once(size, settings.folds, resources)
        stages["Preparing a fold"] = [costs.of_folds(size, at_once).repeated(settings.folds / at_once)]
        stages["The largest fit"] = [costs.of_fit(method, size) for method in fits]
    estimate = describe(list(stages.values()), resources, settings.work, costs.PARENT_GB)
    if choose_device(settings.device).type == "cpu":
        log.info("%s", estimate)
        _warn_of_slow_networks(fits, size, resources)
    else:
        log.info("%s The GPU shortens that.", estimate)
    if settings.dry_run:
        return
    for purpose, jobs in stages.items():
        resources.require(max(job.memory_gb for job in jobs), purpose)
    if (needed := sum(job.disk_gb for jobs in stages.values() for job in jobs)) > (free := free_disk_gb(settings.work)):
        raise InputError(
            f"{settings.work} needs about {needed:.1f} GB, and {free:.1f} GB are free. Choose another place with -w.",
            Exit.CANNOT_WRITE,
        )


def _size(plan: Plan) -> costs.Size:
    patches = 2 * (plan.settings.supervertices or DEFAULT_COUNTS[plan.template.space])
    sites = plan.people[plan.cohort.batch].nunique() if plan.cohort.batch else 0
    return costs.Size(len(plan.people), plan.template.n_cortex, len(plan.available.maps), patches, sites)


def _warn_of_slow_networks(fits: Sequence[ModelSpec], size: costs.Size, resources: Resources) -> None:
    hours = dict.fromkeys((method.model for method in fits if method.is_network), 0.0)
    for method in (method for method in fits if method.is_network):
        hours[method.model] += costs.of_fit(method, size).seconds / resources.cpus / 3600
    if slow := [model for model in hours if hours[model] > 1 and model != "sv-vit-regional"]:
        log.warning("Without a GPU, %s may take hours. --models sv-vit-regional is the quickest.", " and ".join(slow))
