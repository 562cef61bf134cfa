"""Print docs/reference.md from the argument parsers."""

import argparse
from collections.abc import Iterator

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


if __name__ == "__main__":
    print(*page(), sep="\n")
