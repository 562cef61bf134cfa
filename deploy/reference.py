"""Print docs/reference.md from the argument parsers or, given "api", docs/api.md from the docstrings."""

import argparse
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

import mssmplus_app as mp
from mssmplus_app.app import arguments
from mssmplus_app.app.arguments import STATUSES
from mssmplus_app.demo import cli as demo
from mssmplus_app.options import Number


def page() -> Iterator[str]:
    yield "# Command reference\n\n<!-- Written by `make generate` from the argument parsers. -->\n"
    yield "Flags take hyphens or underscores: `--participant-label` and `--participant_label` are the same."
    for parser in (arguments.build_parser(), demo.build_parser()):
        usage = " ".join(parser.format_usage().split()[1:])
        yield f"\n## {parser.prog}\n\n{parser.description}\n\n    {usage}"
        for group in parser._action_groups:
            yield f"\n### {(group.title or '').capitalize()}\n\n| Argument | Meaning |\n|---|---|"
            yield from (f"| `{spelling(action)}` | {meaning(action)} |" for action in group._group_actions)
    yield "\n## Exit status\n\n| Status | Meaning |\n|---|---|\n| 0 | Everything is done |"
    yield from (f"| {status} | {text} |" for status, text in STATUSES.items())
    yield "| 130 | Interrupted; the same command does the rest |"


def spelling(action: argparse.Action) -> str:
    value = action.metavar or ("{" + ",".join(action.choices) + "}" if action.choices else action.dest.upper())
    values = [] if action.nargs == 0 else [value] if isinstance(value, str) else list(value)
    return " ".join([", ".join(action.option_strings), *values, "..." * (action.nargs == "+")]).strip()


def meaning(action: argparse.Action) -> str:
    bounds = f"; {read}" if isinstance(read := arguments.reader_of(action), Number) else ""
    return f"{action.help}{bounds}".replace("<", "&lt;")


def api_page() -> Iterator[str]:
    yield "# Python reference\n\n<!-- Written by `make generate` from the docstrings. -->\n"
    yield "[Use MSSM+ from Python](python.md) introduces these names, and says what the examples assume."
    for name in sorted(mp.__all__, key=lambda name: (name[0].isupper(), name)):
        yield from entry(f"## `{name}`", f"mp.{name}", own := getattr(mp, name))
        for method, function in vars(own).items() if inspect.isclass(own) else ():
            if inspect.isfunction(function) and "\nExamples\n" in (inspect.getdoc(function) or ""):
                yield from entry(f"### `{name}.{method}`", method, function)


def entry(heading: str, call: str, documented: Any) -> Iterator[str]:
    yield f"\n{heading}\n"
    if inspect.isfunction(documented) or hasattr(documented, "get_params"):
        parameters = (each for each in inspect.signature(documented).parameters.values() if each.name != "self")
        yield f"    {call}{inspect.Signature([each.replace(annotation=each.empty) for each in parameters])}\n"
    text = (inspect.getdoc(documented) or "").replace("``", "`")
    introduction, *sections = re.split(r"\n+(\w[\w ]*)\n-{4,}\n", text)
    yield introduction
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        yield f"\n**{title}**\n"
        if title == "Examples":
            yield f"```pycon\n{body}\n```"
        elif title in ("Parameters", "Returns", "Attributes", "Raises"):
            for head, meaning in re.findall(r"(?m)^(\S.*)((?:\n +.*|\n(?=\n ))*)", body):
                names, _, kind = head.partition(" : ")
                yield textwrap.shorten(f"- `{names}`{f' ({kind})' * bool(kind)}{':' * bool(meaning)} {meaning}", 10**4)
        else:
            yield body


if __name__ == "__main__":
    print(*(api_page() if sys.argv[1:] == ["api"] else page()), sep="\n")
