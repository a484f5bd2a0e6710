"""The text of a file that an agent wrote, for a judge to read."""

import io
import re
import zipfile
from collections.abc import Iterator
from xml.etree import ElementTree

from whiffletree.proxy.text import without_bom

_XML_BYTES = 2**22
_MOST_CHARACTERS = 2**20
_PARTS = re.compile(
    r"word/document\.xml|ppt/slides/slide\d+\.xml|xl/(workbook|sharedStrings|worksheets/\w+)\.xml"
)


def to_text(data: bytes) -> str:
    """Plain text as it is, the words of Word, Excel and PowerPoint files, or else a note."""
    if data.startswith(b"PK\x03\x04"):
        try:
            if text := _read_office(data):
                return text
        except Exception:  # zipfile and expat have many ways to refuse what the policy forged.
            pass
    elif b"\0" not in data and not data.startswith(b"%PDF"):
        return without_bom(data[: 4 * _MOST_CHARACTERS]).decode(errors="replace")
    return "[a binary file, which cannot be shown]"


def _read_office(data: bytes) -> str:
    parts, left = {}, _XML_BYTES
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for info in archive.infolist():
            # Of the compressions, only deflate is unpacked no further than is asked.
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
