"""The group level: from a folder of features to maps, scores, models and a report."""

import logging

from mssmplus_app.app.settings import Settings
from mssmplus_app.features import union
from mssmplus_app.messages import Exit
from mssmplus_app.models.recipes import Config
from mssmplus_app.workflows.enrolment import Enrolment

log = logging.getLogger(__name__)


def run_group_level(settings: Settings) -> Exit:
    config = Config.read(settings.config, published=settings.published)
    enrolment = Enrolment(settings, union(settings.features), widen="sweep" in settings.analyses)
    log.info("%s", enrolment.plan().cohort.summary())

    from mssmplus_app.workflows.analysis import analyse  # only now torch, so that wrong input is answered at once

    analyse(enrolment, config)
    return Exit.OK
