"""Compares a short answer with the right one: numbers within a tolerance, words exactly."""

import re
import unicodedata
from decimal import Decimal
from typing import NamedTuple

_PLAIN = r"(?:\d+(?:\.\d+)?|(?<!\w)\.\d+)(?:e[-+]?\d\d?(?!\d))?"
_GROUPED = rf"\d{{1,3}}(?:,\d{{3}})+(?!\d)(?:\.\d+)?|{_PLAIN}"
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion"}
_SCALE = r"(thousand|million|billion|trillion|bn|k|m|b)s?\b"
_FILLER = {"percent", "percentage", "and"}
_QUALIFIER = re.compile(
    r"\b(not|no|never|neither|nor|cannot|or|either|except|but|than|over|under|above|below|least"
    r"|most|minus|negative|plus|times|twice|double|half|halves|thirds?|quarters|dozens?|hundreds?"
    r"|wrong|incorrect|false|untrue|impossible|unless"
    r"|(thousand|[mb]illion|trillion)s?|lakhs?|crores?|squared|cubed|root|factorial)\b|n['\u2019]t\b"
)
_OPERATOR = re.compile(
    r"[\\^*+<>=\u2264\u2265\u2260\u221a\u03c0\u00d7\u00b1\u221e]|(?<=\d)!|\d */|/ *\d|\b(pi|sqrt)\b"
    r"|^- *\("
)


class _Number(NamedTuple):
    value: Decimal
    scale: str | None

    @property
    def is_year(self) -> bool:
        return 1900 <= self.value <= 2100 and self.value % 1 == 0


class _Reading(NamedTuple):
    numbers: list[_Number]
    words: list[str]


def is_qualified(right: str, given: str) -> bool:
    """Whether `given` adds a word that changes what it claims, as `not 12` or `12 or more` do."""
    ours, theirs = ({m[0] for m in _QUALIFIER.finditer(t.casefold())} for t in (right, given))
    scaled = re.search(rf"\d *\(?(in )?{_SCALE}", right.casefold())
    return any(not (scaled and re.fullmatch(_SCALE, word)) for word in theirs - ours)


def same_text(right: str, given: str, tolerance: float) -> bool:
    """Allows a unit or a sentence around a number, but no word that changes its value."""
    if is_qualified(right, given) or _operators(right) != _operators(given):
        return False
    is_list = "[" in right
    if is_list and (given.startswith("(") or given.endswith(")")):  # an open interval
        return False
    if not tolerance and right[:1].isalpha() and _fractions(right) != _fractions(given):
        return False  # After a name, 3.1 and 3.10 are two versions.
    # An aside may be a second guess, so only the right answer's can be left out.
    spelt = [re.sub(r"\(([^\d()]*)\)", r" \1 ", each) for each in (right, given)]
    undated = re.sub(r"(?i)\b(in|for|fy) ?(19|20)\d\d\b", "", spelt[1])
    in_metres = re.sub(r"(?<=\d) m\b", " metres", spelt[1])
    return any(
        _same_numbers(ours.numbers, theirs.numbers, tolerance)
        and all(a.scale or not b.scale for a, b in zip(ours.numbers, theirs.numbers, strict=True))
        and (_bare(ours) == _bare(theirs) or (bool(ours.numbers) and not ours.words))
        for our_text in {right, spelt[0]}
        for ours in _readings(our_text, is_list)
        for their_text in ({spelt[1]} if ours.words else {spelt[1], undated, in_metres})
        for theirs in _readings(their_text, is_list)
    )


def same_in_officeqa(right: str, given: str, tolerance: float) -> bool:
    """OfficeQA's rule, which looks past the words and signs around a number."""
    return any(
        _agrees(ours, theirs, tolerance)
        for ours in _readings(right, is_list="[" in right)
        for theirs in _readings(given, is_list="[" in right)
    )


def _agrees(right: _Reading, given: _Reading, tolerance: float) -> bool:
    numbers = given.numbers
    if right.numbers and not right.words and not any(each.is_year for each in right.numbers):
        numbers = [each for each in numbers if not each.is_year] or numbers  # "5.2 in 1941"
    if (right.words or not right.numbers) and given.words != right.words:
        return False
    return _same_numbers(right.numbers, numbers, tolerance)


def _same_numbers(right: list[_Number], given: list[_Number], tolerance: float) -> bool:
    """The counts must match, or a reply could earn the reward by listing guesses."""
    return len(right) == len(given) and all(
        abs(ours.value - theirs.value) <= Decimal(str(tolerance)) * abs(ours.value)
        and (ours.scale == theirs.scale or None in (ours.scale, theirs.scale))
        for ours, theirs in zip(right, given, strict=True)
    )


def _operators(text: str) -> list[str]:
    return [re.sub(r"[\d ]", "", each[0]) for each in _OPERATOR.finditer(text)]


def _fractions(text: str) -> list[str]:
    return re.findall(r"(?<=\d)\.\d+", text)


def _bare(reading: _Reading) -> list[str]:
    """Without a first article, and with initials joined, so that U.S. equals US."""
    words = re.sub(r"(?<=\b[a-z]) (?=[a-z]\b)", "", " ".join(reading.words)).split()
    return words[1:] if len(words) > 1 and words[0] in ("the", "a", "an") else words


def _readings(text: str, is_list: bool) -> list[_Reading]:
    """In a list, the comma of 100,200 may part two numbers."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-")
    bare = "".join(each for each in text if unicodedata.category(each) != "Sc")
    bare = re.sub(r"(?<=\w) *\([^\d()]*\)", _without_aside, bare)
    bare = re.sub(rf"\( *({_GROUPED}) *\)", _as_negative, bare)
    readings = [_read(bare, digits) for digits in ([_GROUPED, _PLAIN] if is_list else [_GROUPED])]
    return [each if any(each) else _Reading([], [text]) for each in readings]


def _without_aside(found: re.Match[str]) -> str:
    scale = re.search(rf"\b{_SCALE}", found[0])
    return f" {scale[0]} " if scale and len(scale[1]) > 2 else " "


def _as_negative(found: re.Match[str]) -> str:
    """Reads a number in brackets as negative, as accountants do, unless it looks like a year."""
    return found[0] if re.fullmatch(r"(19|20)\d\d", found[1]) else f" -{found[1]}"


def _read(text: str, digits: str) -> _Reading:
    pattern = rf"((?<!\w)-)?({digits})(?: *{_SCALE})?"
    numbers = [
        _Number(Decimal(sign + body.replace(",", "")), _SCALES.get(scale, scale) or None)
        for sign, body, scale in re.findall(pattern, text)
    ]
    # Many scripts write vowels and tones as combining marks, which `\w` leaves out.
    marks = "".join(sorted({each for each in text if unicodedata.category(each)[0] == "M"}))
    words = re.findall(rf"\w[\w+#{marks}]*", re.sub(pattern, " ", text))
    return _Reading(numbers, [word for word in words if word not in _FILLER])
