"""Reads rows from a CSV or TSV file, however a spreadsheet saved it."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.cells import unpacked
from whiffletree.rollout.tasks.data.layouts import COLUMNS, Row, column_name
from whiffletree.rollout.tasks.data.options import DataOptions
from whiffletree.rollout.tasks.entries import MAX_BYTES, read_task_file

_ROWS_ABOVE_HEADER = 20
_ONE_NUMBER = re.compile(r"([^\w\[]*)(\d(?:[\d.,'\u2019\s]*\d)?)(\D*)")
_SPACED = re.compile(r"\d{1,3}(?:['\u2019\s]\d{3})+(?:[.,]\d+)?")
_RECORD = re.compile(r"""(\[\s*\{|\[|\{)\s*['"]""")


def read_table(path: Path, options: DataOptions) -> Iterator[tuple[int, Row | InputError]]:
    """Yields each row with its line number. A row that cannot be read comes as its error."""
    text = read_task_file(path)
    delimiter, header_line, header = _find_header(path, text, options)
    answer = _first_of(header, [column_name(options.answer), *COLUMNS["answer"]])
    if not options.decimal and delimiter != ";" and "\\frac" in text:  # Then (2,4) is a pair.
        options = replace(options, decimal="point")
    csv.field_size_limit(MAX_BYTES)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    lines, names, end = text.split("\n"), list(map(column_name, header)), 0
    try:
        for cells in reader:
            start, end = end, reader.line_num
            if end <= header_line or not "".join(cells).strip():
                continue
            if list(map(column_name, cells)) == names:  # Left by joining two files.
                continue
            if end - start > 1 and _are_rows(lines[start:end], delimiter, len(header)):
                raise InputError(
                    f"{path}:{start + 1}: a quote joins lines {start + 1} to {end}, each of which "
                    "looks like a row; check the quotes"
                )
            row: Row = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
            try:
                if "".join(cells[len(header) :]).strip():
                    raise InputError(f"more cells than columns; quote any that holds {delimiter!r}")
                row = {key: _read_cell(key, cell.strip()) for key, cell in row.items() if key}
                if isinstance(row.get(answer), str):
                    row[answer] = _read_answer(row[answer], options, delimiter)
                yield start + 1, row
            except InputError as error:
                yield start + 1, error
    except csv.Error as error:
        raise InputError(f"{path}:{end + 1}: {error}; check the quotes") from None


def _first_of(header: list[str], names: list[str]) -> str:
    found = (cell for name in names if name for cell in header if column_name(cell) == name)
    return next(found, "")


def _find_header(path: Path, text: str, options: DataOptions) -> tuple[str, int, list[str]]:
    """The first line that best names a question and an answer, and its delimiter."""
    wanted = [
        {
            column_name(options.question),
            *COLUMNS["question"],
            *re.findall(r"\{(\w+)", options.template),
        },
        {column_name(options.answer or options.tests), *COLUMNS["answer"], *COLUMNS["tests"]},
    ]
    lines, candidates = text.split("\n", _ROWS_ABOVE_HEADER)[:_ROWS_ABOVE_HEADER], []
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[: 2**16]], delimiter=delimiter, skipinitialspace=True))
            names = set(map(column_name, cells)) - {""}
            rank = sum(bool(names & each) for each in wanted), bool(names), -number, len(cells)
            candidates.append((rank, delimiter, number, [cell.strip() for cell in cells]))
    _, delimiter, number, header = max(candidates, key=lambda each: each[0])
    for name in (usual[0] for usual in [*COLUMNS.values(), ("id",)]):
        if list(map(column_name, header)).count(name) > 1:
            raise InputError(f"{path}:{number}: two columns are named {name}")
    return delimiter, number, header


def _are_rows(lines: list[str], delimiter: str, columns: int) -> bool:
    """Whether each line has the delimiters of a whole row. Commas in prose do not count."""
    parting = "\t" if delimiter == "\t" else rf"{re.escape(delimiter)}(?=\S)(?!\d{{3}}[ .\"])"
    return columns > 1 and all(len(re.findall(parting, line)) == columns - 1 for line in lines)


def _read_cell(column: str, cell: str) -> object:
    name = column_name(column)
    if name in COLUMNS["choices"] or (name != "question" and _RECORD.match(cell)):
        return unpacked(cell)
    return cell


def _read_answer(cell: str, options: DataOptions, delimiter: str) -> str:
    if re.fullmatch(r"#[A-Z/0]+[!?]|#N/A|#{3,}|(?i:nan)", cell):
        raise InputError(f"the answer is {cell}, a spreadsheet's error")
    if "####" in cell or "\\" in cell:
        return cell
    return _with_decimal_point(" ".join(cell.split()), options.decimal, delimiter)


def _with_decimal_point(answer: str, decimal: str | None, delimiter: str) -> str:
    """Rewrites a number with a decimal point, whichever country's spreadsheet saved it."""
    if not (found := _ONE_NUMBER.fullmatch(answer)):
        return answer
    before, digits, after = found.groups()
    if _SPACED.fullmatch(digits):
        digits = re.sub(r"[^\d.,]", "", digits)
    comma_style = re.fullmatch(r"(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?", digits)
    point_style = re.fullmatch(r"(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?", digits)
    if comma_style and not digits.isdecimal():
        # Semicolons come from the countries that write a decimal comma.
        if decimal is None and (delimiter == ";" or not point_style):
            raise InputError(
                f"the answer {answer!r} can be read in two ways; add :decimal=point or "
                ":decimal=comma to the file's name"
            )
        if decimal == "comma":
            digits = digits.replace(".", "").replace(",", ".")
    return f"{before}-{digits}" if after == "-" else before + digits + after
