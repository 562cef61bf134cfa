"""Writing files so that a killed or concurrent run leaves nothing false, and reading our own tables back."""

import json
import re
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

# A spreadsheet runs a cell that begins like this, unless an apostrophe precedes it. Negative numbers are safe.
FORMULA = re.compile(r"(?!-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\Z)['\s]*[=+\-@]")
TEXT_COLUMNS = (
    *("participant_id", "session_id", "diagnosis", "sex", "vendor", "site", "scanner", "software"),
    *("freesurfer_version", "role", "reason", "checksum", "warnings", "value", "level", "fold"),
)


def write_text(path: Path, text: str) -> None:
    """Readers see the old content or the new, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, default=lambda value: value.tolist()) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_table(path: Path, table: "pd.DataFrame") -> None:
    """As TSV. Text that begins like a formula gets an apostrophe before it, which ``read_result`` takes off."""
    safe = _with_texts(table, escape_formula)
    write_text(path, safe.to_csv(sep="\t", index=False, na_rep="n/a", float_format="%.7g", lineterminator="\n"))


def read_result(path: Path, texts: Iterable[str] = ()) -> "pd.DataFrame":
    """A table that ``write_table`` wrote, such as ``cohort.tsv``. ``texts`` are further columns that are no numbers."""
    import pandas as pd

    kinds = dict.fromkeys((*TEXT_COLUMNS, *texts), object)
    table = pd.read_csv(path, sep="\t", dtype=kinds, na_values="n/a", keep_default_na=False)
    return _with_texts(table, unescape_formula)


def escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def unescape_formula(cell: Any) -> Any:
    return cell[1:] if isinstance(cell, str) and cell.startswith("'") and FORMULA.match(cell, 1) else cell


def _with_texts(table: "pd.DataFrame", change: Any) -> "pd.DataFrame":
    """The table with ``change`` applied to its column names and its text cells."""
    changed = table.rename(columns=change)
    for position, kind in enumerate(table.dtypes):
        if kind.kind == "O":
            column = table.iloc[:, position]
            if new := {cell: other for cell in column if isinstance(cell, str) and (other := change(cell)) != cell}:
                changed.isetitem(position, column.astype(object).replace(new))
    return changed
