"""The ``mssmplus`` command."""

import logging
import sys
from collections.abc import Callable, Sequence

from mssmplus_app.app.arguments import parse
from mssmplus_app.app.settings import Settings
from mssmplus_app.messages import Exit, InputError
from mssmplus_app.work.environment import end_quickly, isolate


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        end_quickly()
    return as_command(lambda: run(parse(arguments)))


def run(settings: Settings) -> Exit:
    # Imported here so that --help and a mistyped option wait for no library.
    if settings.level == "participant":
        from mssmplus_app.app.participant import run_participant_level

        return run_participant_level(settings)
    from mssmplus_app.app.group import run_group_level

    return run_group_level(settings)


def as_command(work: Callable[[], Exit]) -> int:
    """Do the work with its log on standard error, and turn what users can mend into one message and a status."""
    log, handler = logging.getLogger("mssmplus_app"), logging.StreamHandler(sys.stderr)
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        isolate()
        return int(work())
    except InputError as error:
        log.error("Error: %s", error)
        return int(error.status)
    except OSError as error:
        log.error("Error: %s. Check the free space and the permissions, then run the command again.", error)
        return int(Exit.CANNOT_WRITE)
    except KeyboardInterrupt:
        log.error("Interrupted. Finished work is kept; the same command does the rest.")
        return 130
    finally:
        log.removeHandler(handler)
