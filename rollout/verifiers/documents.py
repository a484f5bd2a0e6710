"""The text of a file that an agent wrote, for a judge to read."""

import functools
import importlib.util
import io
import logging
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from whiffletree.proxy.text import without_bom

log = logging.getLogger(__name__)

_PDF_CPU_SECONDS, _PDF_MEMORY_BYTES = 10, 2**29
_XML_BYTES = 2**22
_MOST_CHARACTERS = 2**20
_PARTS = re.compile(
    r"word/document\.xml|ppt/slides/slide\d+\.xml|xl/(workbook|sharedStrings|worksheets/\w+)\.xml"
)


def to_text(data: bytes) -> str:
    """Plain text as it is, the words of an Office file or a PDF, or else a note."""
    if data.startswith(b"PK\x03\x04"):
        try:
            if text := _read_office(data):
                return text
        except Exception:  # zipfile and expat have many ways to refuse what the policy forged.
            pass
    elif data.startswith(b"%PDF"):
        if _has_pdf_reader() and (text := _read_pdf(data)):
            return text
    elif b"\0" not in data:
        return without_bom(data[: 4 * _MOST_CHARACTERS]).decode(errors="replace")
    return "[a binary file, which cannot be shown]"


@functools.cache
def _has_pdf_reader() -> bool:
    if not (found := importlib.util.find_spec("pypdf")):
        log.warning("A judge is shown only a PDF's name; in the clone, pip install '.[pdf]'")
    return found is not None


def _read_pdf(data: bytes) -> str:
    """Parses in a process with limits, since a small PDF can take any time or memory to read."""
    limits = _PDF_CPU_SECONDS, _PDF_MEMORY_BYTES, _MOST_CHARACTERS
    done = subprocess.run(
        [sys.executable, "-P", Path(__file__).with_name("pdf_worker.py"), *map(str, limits)],
        input=data,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C must not look like a damaged file.
    )
    text = done.stdout.decode(errors="replace").strip()
    return f"{text}\n[the rest cannot be read]" if text and done.returncode else text


def _read_office(data: bytes) -> str:
    parts, left = {}, _XML_BYTES
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for info in archive.infolist():
            # Other kinds of compression can unpack to more than is asked for.
            if _PARTS.fullmatch(info.filename) and info.compress_type <= zipfile.ZIP_DEFLATED:
                with archive.open(info) as part:
                    xml = part.read(left)
                left -= len(xml)
                parts[info.filename] = _parse(xml.decode(errors="ignore"))
                if not left:
                    break
    text = io.StringIO()
    for piece in _pieces(parts):
        text.write(piece)
        if text.tell() > _MOST_CHARACTERS:  # Each of many cells may name one long string.
            break
    return text.getvalue().strip()


def _parse(xml: str) -> ElementTree.Element:
    """As much of the tree as there is, since a long part is cut short."""
    if "<!DOCTYPE" in xml:
        raise ValueError("entities can expand without bound")
    builder = ElementTree.TreeBuilder()
    root = builder.start("root", {})
    ElementTree.XMLParser(target=builder).feed(xml)
    return root


def _pieces(parts: dict[str, ElementTree.Element]) -> Iterator[str]:
    empty = ElementTree.Element("root")
    shared = parts.pop("xl/sharedStrings.xml", empty).iterfind("*/{*}si")
    strings = ["".join(each.itertext()) for each in shared]
    for sheet in parts.pop("xl/workbook.xml", empty).iterfind(".//{*}sheet"):
        yield f"[sheet: {sheet.get('name')}]\n"
    for name in sorted(parts, key=lambda name: (len(name), name)):
        yield f"\n[{name}]"
        for element in parts[name].iter():
            match element.tag.rpartition("}")[2]:
                case "p" | "row" | "br":
                    yield "\n"
                case "t":
                    yield element.text or ""
                case "c":
                    value, formula = element.findtext("{*}v"), element.findtext("{*}f")
                    if value and element.get("t") == "s":
                        value = strings[int(value)]
                    yield f" | {element.get('r', '')}: {value or ''}"
                    yield f" (={formula})" if formula else ""
