"""Chains of steps as a nipype graph, which one of its plugins sends to a cluster."""

import logging
import math
import pickle
import re
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

from mssmplus_app.messages import Exit, InputError
from mssmplus_app.work.environment import isolate
from mssmplus_app.work.workspace import KILLED, Chain, Ended, Step, Workspace, attempt

log = logging.getLogger(__name__)

NOT_STARTED = "it did not start. Was it cancelled? If not, check the free space of the work folder."
SCHEDULER_KEYS = ("sbatch_args", "qsub_args", "bsub_args", "oarsub_args")  # each plugin reads the one that it knows
# What a step asks of Slurm, unless the user's own options match the pattern.
SLURM_REQUESTS = {
    "--cpus-per-task={cpus}": r"--cpus-per-|(^|\s)-c",
    "--mem={memory_gb}G": r"--mem(=|\s|-per)",
    "--time={minutes}": r"--time(=|\s)|(^|\s)-t",
}


@dataclass(frozen=True)
class ClusterWorkspace(Workspace):
    """Each step is a node. It gets its task in a file, the ticket, and leaves its outcome in a note beside it."""

    plugin_file: Path = field(kw_only=True)
    is_local: ClassVar[bool] = False

    def dispatch(self, chains: Sequence[Chain], ended: Ended, reserved_gb: float, workers: int) -> None:
        isolate()
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="dispatch-", dir=self.folder, ignore_cleanup_errors=True) as scratch:
            plugin = Plugin(self.plugin_file, scratch)
            graph = [
                {Path(scratch, f"job{number}_{n}_{_title(step)}.pickle"): step for n, step in enumerate(chain)}
                for number, chain in enumerate(chains)
            ]
            waiting = {list(chain)[-1].stem: chain for chain in graph}  # by the name of the last node

            def end(name: str) -> None:
                outcomes = [(step, _read_note(ticket)) for ticket, step in waiting.pop(name).items()]
                ended(*next((each for each in outcomes if each[1]), outcomes[-1]))

            def on_status(node: Any, state: str) -> None:
                if state == "end" and node.name in waiting:
                    end(node.name)

            plugin.run(self._graph(graph, scratch, plugin.step_args), on_status)
            for name in list(waiting):
                end(name)

    def _graph(self, chains: Sequence[dict[Path, Step]], scratch: str, step_args: str) -> Any:
        from nipype import Workflow

        workflow = Workflow("mssmplus", base_dir=scratch)
        workflow.config["execution"].update(crashdump_dir=scratch, create_report=False)
        nodes = [[self._node(ticket, step, step_args) for ticket, step in chain.items()] for chain in chains]
        workflow.add_nodes([chain[0] for chain in nodes if len(chain) == 1])
        workflow.connect([(first, then, [("out", "after")]) for chain in nodes for first, then in pairwise(chain)])
        return workflow

    def _node(self, ticket: Path, step: Step, step_args: str) -> Any:
        from nipype import Function, Node

        ticket.write_bytes(pickle.dumps(step.task))
        cpus, is_slight = step.threads or self.nprocs or 1, not step.memory_gb
        node = Node(Function(function=_node_function), ticket.stem, mem_gb=step.memory_gb or 0.1)
        node.inputs.trait_set(ticket=str(ticket), workspace=self, threads=step.threads, after=None)
        node.run_without_submitting = is_slight
        if step.seconds:  # a job that outgrows its request is killed, so the margins are wide
            needs = {"memory_gb": math.ceil(1.25 * step.memory_gb + 0.3), "minutes": math.ceil(step.seconds / 20) + 10}
            node.n_procs = cpus
            node.plugin_args = dict.fromkeys(SCHEDULER_KEYS, step_args.format(cpus=cpus, **needs))
        return node


def _title(step: Step) -> str:
    """For the scheduler's list of jobs."""
    return re.sub(r"[^A-Za-z0-9]+", "_", f"{step.kind} {step.task.name}")[:60]


def _node_function(ticket, workspace, threads, after):  # type: ignore[no-untyped-def]
    from mssmplus_app.app.plugins import run_ticket  # nipype ships this function's source text alone

    return run_ticket(ticket, threads or workspace.resources.cpus)


def run_ticket(name: str, threads: int) -> str:
    """Run one step. Raising is how nipype learns to drop the steps that wait for it."""
    ticket = Path(name)
    # Written first, the note is right if this process is killed, and has its room if the disk fills.
    with ticket.with_suffix(".txt").open("wb", buffering=0) as note:
        note.write(f"{Exit.SOME_FAILED} {KILLED}".encode())
        failure = attempt(ticket.read_bytes(), threads)
        note.seek(0)
        note.truncate(note.write(f"{failure.status if failure else Exit.OK} {failure}".encode(errors="replace")))
    if failure:
        raise failure
    return name


def _read_note(ticket: Path) -> InputError | None:
    note = ticket.with_suffix(".txt")
    text = (note.exists() and note.read_text("utf-8", "replace")) or f"{Exit.SOME_FAILED} {NOT_STARTED}"
    status, cause = text.split(" ", 1)
    return InputError(cause, Exit(int(status))) if int(status) else None


class Plugin:
    """The nipype plugin that a ``--use-plugin`` file names, checked before anything is submitted."""

    def __init__(self, path: Path, scratch: str) -> None:
        import yaml
        from nipype.pipeline import plugins

        for name in ("workflow", "interface", "utils"):
            logging.getLogger(f"nipype.{name}").setLevel(logging.CRITICAL)
        try:
            content = yaml.safe_load(path.read_bytes())
            self.name, self.options = content["plugin"], dict(content.get("plugin_args") or {})
            self.kind = getattr(plugins, f"{self.name}Plugin")
            given = self.options.get("sbatch_args", "")
            usual = [request for request, taken in SLURM_REQUESTS.items() if not re.search(taken, given)]
            self.step_args = content.get("step_args", " ".join(usual) * (self.name == "SLURM")) or ""
            self.step_args.format(cpus=1, memory_gb=1, minutes=1)
        except (yaml.YAMLError, AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise InputError(
                f"{path} does not name a nipype plugin ({error}). It needs a line such as 'plugin: SLURM'. It may also "
                "have a 'plugin_args' mapping, and a 'step_args' text with {cpus}, {memory_gb} and {minutes}.",
                Exit.USAGE,
            ) from error
        if issubclass(self.kind, plugins.base.GraphPluginBase):
            raise InputError(f"{path}: Graph plugins do not wait for their jobs. Use the plain one.", Exit.USAGE)
        self.is_batch = issubclass(self.kind, plugins.base.SGELikeBatchManagerBase)
        if self.is_batch and shlex.quote(scratch) != scratch:  # nipype puts the path into shell commands as it is
            raise InputError(
                f"nipype cannot submit jobs from {Path(scratch).parent}. Name a work folder without spaces or "
                "special signs with -w.",
                Exit.USAGE,
            )

    def run(self, workflow: Any, on_status: Any) -> None:
        if not self.is_batch:  # asking this machine costs nothing, and nipype would wait 2 s after every step
            workflow.config["execution"]["poll_sleep_duration"] = 0.05
        plugin = self.kind(plugin_args=self.options | {"status_callback": on_status})
        plugin._report_crash = lambda *_, **__: None  # it raises TypeError on a job that the scheduler has ended
        try:
            workflow.run(plugin=plugin)
        except RuntimeError as error:  # the steps' own notes say which ones failed
            log.warning("The %s plugin reported: %s", self.name, "".join(str(error).strip().splitlines()[-1:]))
