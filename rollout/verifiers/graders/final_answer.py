"""Finds the final answer in a reply, or in a worked solution."""

import re

ASK_FOR_TAG = "End with the answer alone, on one line, as <FINAL_ANSWER>answer</FINAL_ANSWER>."
ASK_FOR_BOX = "Put your final answer, alone, in \\boxed{}."
LONGEST_ANSWER = 250

_TAGGED = re.compile(r"<FINAL_ANSWER>((?:(?!<FINAL_ANSWER>).)*?)</FINAL_ANSWER>", re.I | re.DOTALL)
_BOX_OR_BRACE = re.compile(r"(\\(?:boxed|fbox) *\{)|\\.|[{}]", re.DOTALL)
_BETWEEN_BOXES = re.compile(r"(?:\\text|\\q?quad|\b(or|and)\b|[\s$,;{}()\[\]\\])*", re.I)
_HASHES = re.compile(r"####[ \t]*(\S.*)")
_HEADING = re.compile(r"[*\s]*((step|part|case|method) *\d|\d+[.)]\**\s+\S)", re.I)
_NUMBER_ALONE = re.compile(r"\W*\d[\d,./]*\W*")
_LABEL_ALONE = re.compile(r"[*#\s]*(?:the )?(?:final )?answer(?: is)?[:*\s]*", re.I)
_LABELLED = re.compile(r"[*#\s]*(?:the )?(?:final )?answer\b(?: is\b:?|\**:)\**\s*(\S.*)", re.I)
_FORMS = ("\\boxed", "####", "<FINAL_ANSWER>", "Answer: $Answer")


def names_a_form(prompt: str) -> bool:
    """Whether it asks for the answer in a form that is read here."""
    return any(form in prompt for form in _FORMS)


def without_reasoning(reply: str) -> str:
    """An endpoint may leave the model's reasoning in its reply, and that is no answer."""
    return reply.rpartition("</think>")[2].partition("<think>")[0].strip()


def final_answer(reply: str) -> str | None:
    """The reply's marked answer, or else the whole reply; None unless that is one short line."""
    marked = marked_answer(reply := without_reasoning(reply))
    if marked is None:
        marked = _labelled(reply) or ("" if reply.startswith("####") else reply)
    return marked if len(marked) <= LONGEST_ANSWER and len(marked.splitlines()) == 1 else None


def _labelled(text: str) -> str | None:
    """The last line, if "Answer" stands at its start or alone on the line before."""
    before, _, last = text.strip().rpartition("\n")
    if _LABEL_ALONE.fullmatch(before.rstrip().rpartition("\n")[2][:LONGEST_ANSWER]):
        return last.strip()
    labelled = _LABELLED.fullmatch(last[: 2 * LONGEST_ANSWER])
    return labelled[1] if labelled else None


def marked_answer(text: str, depth: int = 3) -> str | None:
    """The content of the last `<FINAL_ANSWER>` tag, `\\boxed{}` or `####` line."""
    found = [(each.end(), each[1]) for each in _TAGGED.finditer(text)] if "</" in text else []
    found += _boxes(text) if "box" in text else ()
    if "####" in text and (hashes := _HASHES.match(text, text.rfind("####"))):
        # `####` also begins a Markdown heading. So if text follows it, it counts only before a
        # number alone, and only where no other mark does.
        line, rest = hashes[1][: 2 * LONGEST_ANSWER], text[hashes.end() :].strip()
        stands = not rest or (_NUMBER_ALONE.fullmatch(line) and not found and not _labelled(rest))
        found += [(hashes.end(), hashes[1])] if stands and not _HEADING.match(line) else []
    if not found:
        return None
    answer = max(found)[1].strip()
    inner = marked_answer(answer, depth - 1) if depth and not answer.isalnum() else None
    return answer if inner is None else inner


def _boxes(text: str) -> list[tuple[int, str]]:
    """The end and content of each box. Boxes side by side are one answer of several parts."""
    boxes: list[tuple[int, str]] = []
    depth, opened = 0, None
    for token in _BOX_OR_BRACE.finditer(text):
        if token[1]:
            depth, opened = 1, token
        elif opened and token[0] in ("{", "}"):
            depth += 1 if token[0] == "{" else -1
            if not depth:
                held = " ".join(text[opened.end() : token.start()].split())
                gap = text[boxes[-1][0] : opened.start()] if boxes else "\n"
                if "\n" not in gap and _BETWEEN_BOXES.fullmatch(gap) and held != boxes[-1][1]:
                    joint = " or " if "or" in gap.lower() else ", "
                    held = boxes.pop()[1][: LONGEST_ANSWER + 1] + joint + held
                boxes.append((token.end(), held))
                opened = None
    return boxes
