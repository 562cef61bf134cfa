"""Running jobs as a nipype workflow, on this machine or through a cluster plugin."""

import logging
import pickle
import shlex
import tempfile
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from mssmplus_app.app.settings import Settings
from mssmplus_app.messages import Exit, InputError, progress
from mssmplus_app.work.environment import isolate
from mssmplus_app.work.jobs import Task
from mssmplus_app.work.resources import RESERVED_GB, Resources, count_workers
from mssmplus_app.work.workspace import LocalPool, limited_to, silence_nipype

log = logging.getLogger(__name__)
KILLED = "its process was killed, most often for lack of memory or time. Raise the allocation and run it again."
NOT_STARTED = "it did not start. Was it cancelled? If not, check the free space of the work folder."
CHANGED = "its files were changed as soon as they were written. Is another run using other settings on this output?"


def run_jobs(
    jobs: Sequence[Task],
    settings: Settings,
    title: str,
    *,
    memory_gb: float,
    reserved_gb: float = RESERVED_GB,
    workers: int = 0,
) -> dict[str, str]:
    """Run the jobs that are not done, and return the cause of each failure by the job's name.

    ``memory_gb`` is one worker's peak and ``reserved_gb`` this process's own; with the processors they set how many
    jobs run at once, ``workers`` at most if it is given. A job finds its share of threads in ``$OMP_NUM_THREADS``.
    """
    pending = [job for job in jobs if not job.is_done()]
    if not pending:
        return {}
    resources = Resources.of(settings)
    if not settings.use_plugin:  # a plugin's jobs have allocations of their own
        resources.require(memory_gb, title)
    workers = count_workers(resources, min(len(pending), workers or len(pending)), memory_gb, reserved_gb)
    settings.work.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="dispatch-", dir=settings.work, ignore_cleanup_errors=True) as scratch,
        progress(None, title, len(pending)) as bar,
    ):
        tickets = [Path(scratch, f"job{number}.pickle") for number in range(len(pending))]
        for ticket, job in zip(tickets, pending, strict=True):
            ticket.write_bytes(pickle.dumps(job))
        workflow = _workflow(tickets, scratch, memory_gb, settings if settings.use_plugin else None)
        if settings.use_plugin:
            _run_with_plugin(workflow, settings.use_plugin, bar.update)
        else:
            workflow.run(plugin=LocalPool(workers, resources.cpus // workers, bar.update))
        return {job.name: _cause(ticket) for job, ticket in zip(pending, tickets, strict=True) if not job.is_done()}


def run_all(jobs: Sequence[Task], settings: Settings, title: str, **resources: Any) -> None:
    """``run_jobs`` for work that is of no use unless all of it succeeds."""
    for name, cause in run_jobs(jobs, settings, title, **resources).items():
        raise InputError(f"{title} failed at {name}: {cause}", Exit.SOME_FAILED)


def run_ticket(ticket: str, settings: Settings | None = None) -> None:
    """Run one job, and leave the cause of a failure beside it so that the other jobs go on.

    A plugin's job comes with the ``settings``, because only the machine that it lands on knows its allocation.
    """
    # Written first, the note is right if this process is killed, and has its room if the disk fills.
    with suppress(OSError), Path(ticket).with_suffix(".txt").open("wb", buffering=0) as note:
        note.write(KILLED.encode())
        with limited_to(Resources.of(settings).cpus) if settings else nullcontext():
            cause = _attempt(Path(ticket))
        note.seek(0)
        note.truncate(note.write(cause.encode(errors="replace")))


def _attempt(ticket: Path) -> str:
    try:
        pickle.loads(ticket.read_bytes()).run()
    except InputError as error:
        return str(error)
    except OSError as error:
        return f"{error}. Check the free space and the permissions, then run the command again."
    except MemoryError:
        return "it ran out of memory. Raise the allocation and run it again."
    except Exception:
        return f"a fault in MSSM+; please report it.\n{traceback.format_exc()}"
    return CHANGED  # read only if the job turns out not to be done


def _cause(ticket: Path) -> str:
    note = ticket.with_suffix(".txt")
    return (note.exists() and note.read_text("utf-8", "replace")) or NOT_STARTED


def _node_function(ticket: str, settings: object) -> None:

    run_ticket(ticket, settings)  # type: ignore[arg-type]


def _workflow(tickets: Sequence[Path], scratch: str, memory_gb: float, settings: Settings | None) -> Any:
    isolate()
    from nipype import Function, Node, Workflow

    silence_nipype()
    workflow = Workflow("mssmplus", base_dir=scratch)
    workflow.config["execution"].update(crashdump_dir=scratch, create_report=False)
    nodes = [Node(Function(function=_node_function), each.stem, mem_gb=memory_gb) for each in tickets]
    for node, ticket in zip(nodes, tickets, strict=True):
        node.inputs.trait_set(ticket=str(ticket), settings=settings)
    workflow.add_nodes(nodes)
    return workflow


def _run_with_plugin(workflow: Any, plugin_file: Path, advance: Callable[[], Any]) -> None:
    import yaml
    from nipype.pipeline import plugins
    from nipype.pipeline.plugins import base

    try:
        content = yaml.safe_load(plugin_file.read_bytes())
        options = {
            **(content.get("plugin_args") or {}),
            "status_callback": lambda _, state: state == "end" and advance(),
        }
        plugin = getattr(plugins, f"{content['plugin']}Plugin")(plugin_args=options)
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise InputError(
            f"{plugin_file} does not name a nipype plugin ({error}). It needs a line such as 'plugin: SLURM', and may "
            "have a 'plugin_args' mapping.",
            Exit.USAGE,
        ) from error
    if isinstance(plugin, base.GraphPluginBase):
        raise InputError(f"{plugin_file}: Graph plugins do not wait for their jobs. Use the plain one.", Exit.USAGE)
    if isinstance(plugin, base.SGELikeBatchManagerBase) and shlex.quote(workflow.base_dir) != workflow.base_dir:
        raise InputError(  # nipype puts the path into shell commands as it is
            f"nipype cannot submit jobs from {Path(workflow.base_dir).parent}. Name a work folder without spaces or "
            "special signs with -w.",
            Exit.USAGE,
        )
    plugin._report_crash = lambda *_, **__: None  # it raises TypeError on a job that the scheduler has ended
    try:
        workflow.run(plugin=plugin)
    except RuntimeError as error:  # the jobs' own receipts say which ones failed
        log.warning("The %s plugin reported: %s", content["plugin"], "".join(str(error).strip().splitlines()[-1:]))
