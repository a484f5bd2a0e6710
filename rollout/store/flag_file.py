"""Reads and writes a line of a flag file, so that any value reads back the same.

absl's own flag files have no quoting, so they lose line breaks and trailing spaces.
"""

import contextlib
import re

_FLAG = re.compile(r"(--[\w-]+)(\s*=|(?=\s)|$)(.*)")
# A line that was pasted from a shell may end in a backslash.
_END = r"(?:\s+\\)?(?:\s+#.*)?"
_ONE_FLAG = "write one flag on a line, as --name=value, and quote a value that holds flags"


def read_line(line: str) -> tuple[str, str | None] | None:
    """The flag and its value, if any; None for a blank line or a comment. Raises `ValueError`."""
    if not (text := line.strip()) or text.startswith("#"):
        return None
    if not (found := _FLAG.fullmatch(text)):
        raise ValueError(_ONE_FLAG)
    flag, equals, rest = found.groups()
    if escaped := re.fullmatch(rf"\s*\$'((?:[^'\\]|\\.)*)'{_END}", rest):
        if unknown := set(re.findall(r"\\(.)", escaped[1])) - set("\\'\"nrtxuU"):
            raise ValueError(f"\\{min(unknown)} is not an escape; write a backslash as \\\\")
        return flag, escaped[1].encode("latin-1", "backslashreplace").decode("unicode_escape")
    if quoted := re.fullmatch(rf"""\s*(['"])(.*?)\1{_END}""", rest):
        if re.search(rf"{quoted[1]}\s+--[\w-]+[=\s]{quoted[1]}", quoted[2]):
            raise ValueError(_ONE_FLAG)
        return flag, quoted[2]
    value = re.sub(rf"{_END}$", "", rest, count=1)
    if re.search(r"\s--\w", value):
        raise ValueError(_ONE_FLAG)
    if re.fullmatch(r"""\s*(?:\$?'[^']*|"[^"]*)""", value):
        raise ValueError(f"the quote after {flag} is never closed")
    return flag, value.strip() if equals or value else None


def write_line(name: str, value: str) -> str:
    """Quotes the value only as much as it needs."""
    for line in f"--{name}={value}", f"--{name}='{value}'":
        with contextlib.suppress(ValueError):
            if line.isprintable() and read_line(line) == (f"--{name}", value):
                return line
    escaped = value.encode("unicode_escape").decode().replace("'", r"\'")
    return f"--{name}=$'{escaped}'"
