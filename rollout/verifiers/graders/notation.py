"""Brings an answer's typography to one form, and tells mathematics from words and numbers."""

import re
import unicodedata

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹\N{SUPERSCRIPT MINUS}", "0123456789-")
_SYMBOLS = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{MULTIPLICATION SIGN}": r"\times ", "π": r"\pi ", "∞": r"\infty "}
    | {"±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "÷": "/", "\N{UNION}": r"\cup "}
)
_WORDS = r"\\(?:text(?:bf|rm|it)?|mathrm|mbox) *\{([^{}]*)\}"
_UNIT = rf"(?<=[\d}})])\s*{_WORDS}(\^\{{?[23]\}}?)?$"
_NUMBER = r"[-+]?(\d{1,3}(,\d{3})+|\d+)?(\.\d+)?(?<=\d)(e[-+]?\d\d?)?"
_FUNCTIONS = r"\b(sqrt|sin|cos|tan|cot|sec|csc|log|ln|exp|pi)\b"
_REWRITES = [
    (r"\\[,;: ]|~(?=[\\a-zA-Z])|\\displaystyle\b", " "),
    (r"\\! *|\\(left|right)\b|(?<!\\)\\[()\[\]]|\\?\$(?=[\d.-])|(?<!\\)\$|\\\$", ""),
    (r"\{,\}", ","),
    (r"(?<=\d) (?=\d{3}\b(?!/))", ","),
    (r"\\([%&#])", r"\1"),
    (r"(?<=\d)[eE]\+?(?=-?\d\d?\b)", "e"),
    (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),
    (r"\^ *(\{ *\\circ *\}|\\circ\b)|°", ""),
    (r"\\(?:mathbf|boldsymbol)\{([^{}]*)\}", r"\1"),
    (r"\b([cdkm]?m|ft|in|inches|feet|units)(\}?)\^\{?[23]\}?", r"\1\2"),
    (r"√ *(\d+|[a-z]|\([^()]*\))", r"\\sqrt{\1}"),
    (r"^[*`\s]+|[*`\s]*\.?[*`\s]*$|(?<!\w)\*\*(?=\w)|(?<=\w)\*\*(?![\w(]| \d)", ""),
    (r"^[-\N{EN DASH}] *(?=[\d.])", "-"),
    (r"\s+", " "),
]


def tidy(answer: str) -> str:
    text = re.sub(
        "[⁰¹²³⁴⁵⁶⁷⁸⁹\N{SUPERSCRIPT MINUS}]+",
        lambda found: f"^{{{found[0].translate(_SUPERSCRIPTS)}}}",
        answer,
    )
    text = unicodedata.normalize("NFKC", re.sub("(?<=\\d)([¼-¾⅐-⅞])", r" \1", text))
    text = text.replace("\N{FRACTION SLASH}", "/").translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text.strip() or answer.strip()


def as_words(text: str) -> str:
    """Without LaTeX's wrapping of words."""
    return " ".join(re.sub(_WORDS, r" \1 ", text).split())


def without_unit(text: str) -> str:
    return re.sub(_UNIT, "", text)


def bases(text: str) -> set[str]:
    """The bases in which its numbers are written, such as the 5 of `204_5`."""
    return set(re.findall(r"(?<=\d)_\{?(\d+)", text))


def is_number(text: str) -> bool:
    return bool(re.fullmatch(rf"{_NUMBER} ?%?", text))


def is_list_of_numbers(text: str) -> bool:
    return not is_number(text) and bool(re.fullmatch(rf"{_NUMBER}(, ?{_NUMBER})+", text))


def is_maths(text: str) -> bool:
    """Whether a tidied answer is a formula. A date, a score such as 3-2 and B-52 are not."""
    prose = re.sub(rf"\\(begin|end)\{{\w+\}}|\\[a-zA-Z]+|{_FUNCTIONS}", " ", without_unit(text))
    if re.search(r"\\(?!text|mathrm|mbox)[a-zA-Z{]|[\^=<>]|\d_", text):
        return len(re.findall(r"[^\W\d_]{4,}", prose)) < 2
    if re.search(r"[^\W\d_]{3}|[A-Z]", prose) or text.count("/") > 1 or is_number(text):
        return False
    return bool(
        re.search(
            rf"[\w)] *[+*] *[\w(]|\d[a-z]\b|\d!|[a-z)] - |[a-z]-\d|\d ?- ?[a-z]|^-[a-z(]|\d */"
            rf"|/ *\d|^\(.*, .*\)$|^\((?!{_NUMBER}\)).*,.*[)\]]$|^\[.*,.*\)$"
            rf"|{_FUNCTIONS}\W|\d ?pi\b",
            text,
        )
    )
