"""Sending jobs to a cluster through a nipype plugin."""

import logging
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from mssmplus_app.messages import Exit, InputError
from mssmplus_app.work.environment import isolate
from mssmplus_app.work.workspace import Workspace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClusterWorkspace(Workspace):
    plugin_file: Path = field(kw_only=True)
    is_local: ClassVar[bool] = False

    def dispatch(self, tickets: Sequence[Path], workers: int, memory_gb: float, advance: Callable[[], Any]) -> None:
        _run_with_plugin(_workflow(tickets, memory_gb, self), self.plugin_file, advance)


def _node_function(ticket, workspace):  # type: ignore[no-untyped-def]
    from pathlib import Path  # nipype ships this function's source text alone

    from mssmplus_app.work.workspace import limited_to, run_ticket

    with limited_to(workspace.resources.cpus):
        run_ticket(Path(ticket))


def _workflow(tickets: Sequence[Path], memory_gb: float, workspace: Workspace) -> Any:
    isolate()
    from nipype import Function, Node, Workflow

    for name in ("workflow", "interface", "utils"):
        logging.getLogger(f"nipype.{name}").setLevel(logging.CRITICAL)
    scratch = str(tickets[0].parent)
    workflow = Workflow("mssmplus", base_dir=scratch)
    workflow.config["execution"].update(crashdump_dir=scratch, create_report=False)
    nodes = [Node(Function(function=_node_function), each.stem, mem_gb=memory_gb) for each in tickets]
    for node, ticket in zip(nodes, tickets, strict=True):
        node.inputs.trait_set(ticket=str(ticket), workspace=workspace)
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
