"""The flags that say how to read the file that `predict` or `evaluate` is given."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from distdispatch.cli.errors import UsageError, missing_path

if TYPE_CHECKING:
    from distdispatch.job_files.matching import Request

_TEXTS = {
    "format": "The file's format, if its ending does not tell: csv, tsv, txt, jsonl, conll, ...",
    "encoding": "The file's encoding, such as cp1252. Default: UTF-8.",
    "delimiter": "The character between its cells.",
    "sheet": "A workbook's sheet.",
}
_SWITCHES = {
    "header": "Whether the file has a header, where columns are given by number.",
    "quotes": "Whether quotes enclose its cells.",
}
_OF_LABELS = {
    "decimal": "The decimal mark of its numbers.",
    "separator": "What stands between the labels in a cell.",
}


def define(values: flags.FlagValues, is_labelled: bool) -> None:
    meaning = "The text's column, or a pair's two, in place of each task's: NAME or NUMBER,..."
    flags.DEFINE_list("text", None, meaning, flag_values=values)
    if is_labelled:
        flags.DEFINE_string("label", None, "The label's column, likewise.", flag_values=values)
    for name, meaning in (_TEXTS | _OF_LABELS if is_labelled else _TEXTS).items():
        flags.DEFINE_string(name, None, meaning, flag_values=values)
    for name, meaning in _SWITCHES.items():
        flags.DEFINE_bool(name, None, meaning, flag_values=values)


def request(values: flags.FlagValues, file: str) -> "Request":
    from distdispatch.job_files.matching import Request
    from distdispatch.tables import opening
    from distdispatch.tables.table import Dialect

    def column(text: str) -> str | int:
        return int(text) if text.isdecimal() and int(text) else text

    path = Path(file).expanduser()
    if not path.is_file():
        raise missing_path("file", path)
    given: dict[str, Any] = {
        n: values[n].value for n in (*_TEXTS, *_SWITCHES, *_OF_LABELS) if n in values
    }
    for name in {"delimiter", "separator"} & given.keys():  # A shell passes these as typed.
        given[name] = {"\\t": "\t", "\\n": "\n"}.get(given[name], given[name])
    try:
        opening.check(dialect := Dialect(**given, from_flags=True))
    except ValueError as error:
        raise UsageError(f"--{error}") from None
    label = column(values.label) if "label" in values and values.label else None
    return Request(path, dialect, values.task or (), list(map(column, values.text or ())), label)
