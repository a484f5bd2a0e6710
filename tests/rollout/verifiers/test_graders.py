import asyncio
import json
import os
import random
import re
import runpy
from fractions import Fraction

import pytest

from whiffletree.rollout.sandboxes import open_sandbox
from whiffletree.rollout.tasks import load_tasks
from whiffletree.rollout.verifiers.graders import maths
from whiffletree.rollout.verifiers.graders.answers import ExpectedAnswer, ExpectedChoice
from whiffletree.rollout.verifiers.graders.code_tests import CodeTests

ORDINARY = [
    ("2,602", "2602", 1),
    ("2602", "about $2,602.00 in 1941", 1),
    ("2602", "2603", 0),
    ("1608.80%", "1608.8", 1),
    ("-4.5", "(4.5)", 1),
    ("-4.5", "\N{MINUS SIGN}4.5", 1),
    ("-4.5", "4.5", 0),
    ("0", "0.0", 1),
    ("543 million", "543", 1),
    ("543 million", "543 billion", 0),
    ("543 million", "543000000", 0),
    ("1977", "1977", 1),
    ("1977", "1976 or 1977", 0),
    ("March 1977", "march 1977", 1),
    ("March 1977", "April 1977", 0),
    ("March 1977", "1977", 0),
    ("[1.5, 200]", "1.5, 200", 1),
    ("[100, 200]", "[100,200]", 1),
    ("[100, 200]", "[200, 100]", 0),
    ("[Ohio, 0.866]", "[Ohio, 0.866]", 1),
    ("[Ohio, 0.866]", "[Utah, 0.866]", 0),
    ("Trust Fund (OASI)", '"trust fund"', 1),
    ("yes", "yes or no", 0),
    ("7", "5, 6, 7, 8", 0),
    ("7", "7\nand more", 0),
    ("7", "", 0),
]
STRICTER = [
    ("March 1977", "January February March 1977", 0),
    ("[Ohio, 0.866]", "[Utah, Ohio, Iowa, 0.866]", 0),
    ("C++", "C", 0),
    ("+", "?", 0),
    ("7", "1e99 " * 9 + "9" * 99, 0),
]


def score(answer, given, tolerance=0.0, rule="auto"):
    message = f"<FINAL_ANSWER>{answer}</FINAL_ANSWER> No: <final_answer> {given} </final_answer>"
    return asyncio.run(ExpectedAnswer(answer, tolerance, rule=rule)(None, message)).reward


def random_answers(count):
    rng = random.Random(0)
    forms = ["{:.2f}", "{:,.2f}", "${:,.2f}", "{:.2f}%", "{:.2f} million", "[3.5, {:.2f}]"]
    for _ in range(count):
        value, form = rng.uniform(3000, 1e7) * rng.choice([1, -1]), rng.choice(forms)
        error, tolerance = rng.choice([0, 0.004, -0.004, 0.03, -0.2]), rng.choice([0, 0.01, 0.05])
        given = (form if "[" in form else rng.choice(forms[:-1])).format(value * (1 + error))
        yield form.format(value), given, tolerance, float(abs(error) <= tolerance)


@pytest.mark.parametrize(("answer", "given", "reward"), ORDINARY + STRICTER)
def test_the_last_final_answer_is_matched(answer, given, reward):
    assert score(answer, given) == score(answer, given, rule="officeqa") == reward


def test_the_tolerance_is_a_share_of_the_right_number():
    assert [score("0.3", given, 0.1) for given in ("0.33", "0.27", "0.331")] == [1, 1, 0]
    for answer, given, tolerance, reward in random_answers(300):
        assert score(answer, given, tolerance, "officeqa") == reward, (answer, given, tolerance)
        scaled_up = "million" in given and "million" not in answer
        assert score(answer, given, tolerance) == reward * (not scaled_up), (answer, given)


@pytest.mark.slow
@pytest.mark.skipif("WHIFFLETREE_OFFICEQA" not in os.environ, reason="needs databricks/officeqa")
def test_officeqas_own_scorer_agrees():
    theirs = runpy.run_path(f"{os.environ['WHIFFLETREE_OFFICEQA']}/reward.py")["score_answer"]
    cases = [(answer, given, 0) for answer, given, _ in ORDINARY]
    cases += [case[:3] for case in random_answers(2000)]
    assert [case for case in cases if theirs(*case) != score(*case, "officeqa")] == []


def reward(verifier, reply):
    return asyncio.run(verifier(None, reply)).reward


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            "12",
            [
                "12.0",
                "12 apples",
                r"12 \text{ cm}^2",
                "**12**.",
                r"\$12",
                "x = 12",
                r"\frac{24}{2}",
            ],
            [
                "not 12",
                r"\sqrt{12}",
                "√12",
                "12 billion",
                "12k",
                "12x",
                "12t",
                "-12",
                "- 12",
                "12!",
            ],
        ),
        (
            "12",
            ["12 m", "12 km/h", r"12^\circ", r"12\%", "The answer is 12."],
            ["12 or 13", "12, 2000", "more than 12", r"12 \text{ million}", "12²", "12 pi", "12/5"],
        ),
        ("1234", ["1{,}234", r"1,\!234", r"1\,234", "$1,234"], ["1.234", "1, 234"]),
        ("2x + 1", ["1+2x", "$2x+1$", r"2\left(x+\frac12\right)"], ["2x - 1", "2y + 1", "2, 1"]),
        (r"\frac{3}{8}", ["3/8", "0.375", r"\dfrac38", "⅜", "3/8 cups"], ["-3/8", "8/3", "0.38"]),
        (r"\frac{3}{8}", [], ["not 3/8", "3/8 or 1/2", "3/8, 1/2", r"3/8} + 1{", r"\pm 3/8"]),
        ("3/2", ["1.5", "1 1/2", "1½"], ["3-2", "11/2"]),
        (r"2\sqrt{5}", [r"\sqrt{20}", "2√5", "2*sqrt(5)"], ["2", "4.47", "25"]),
        (r"10^{-8}", ["0.00000001", "1E-8"], ["0.00000002", "0"]),
        ("2k", ["2 k"], ["2", "2000"]),
        ("(3, 4]", [r"\left(3,4\right]"], ["[3, 4]", "(3, 4)", "(4, 3]"]),
        ("[3, 4]", ["[3,4]"], ["(3, 4)", "[3, 4)"]),
        ("(1,-2)", ["(1, -2)"], ["(-2, 1)", "(1, 2)"]),
        (r"5.4 \text{ cents}", ["5.4", "5.40 cents"], ["5.4 dollars", "54", "-(5.4 cents)"]),
        (r"\text{east}", ["East"], ["seat", "not east"]),
        ("Paris", ["paris.", r"\text{Paris}"], ["Paris (or Rome)", "Paris (Rome)", "Paris, Rome"]),
        ("The Hague", ["Hague"], ["The"]),
        ("Vitamin A", ["vitamin a"], ["Vitamin"]),
        ("1990-1995", ["1990\N{EN DASH}1995"], ["-5", "1991-1996"]),
        ("no", ["No."], ["yes", "not no"]),
        ("false", ["no", r"\text{No}"], ["yes", "true"]),
        ("7", ["(7)"], ["7 is wrong"]),
        ("-7", [], ["(7)"]),
        ("204_5", ["204_{5}", "204"], ["204_7"]),
        ("Python 3.10", ["python 3.10"], ["Python 3.1"]),
        ("दिल", ["दिल।"], ["दाल"]),
        ("ไก่", ["ไก่!"], ["ไก"]),
        ("AT&T", [r"AT\&T"], ["AT"]),
        ("U.S.", ["US", "the U. S."], ["U.K."]),
        ("3, 1, 2", ["3,1,2"], ["1, 2, 3"]),
    ],
)
def test_only_an_equal_answer_is_paid(answer, right, wrong):
    assert [given for given in right + wrong if score(answer, given)] == right


def test_maths_lists_solutions_in_any_order_and_officeqa_keeps_its_own_rule():
    assert [score("1, -2", given, rule="math") for given in ("-2, 1", "1", "1, -2, 3")] == [1, 0, 0]
    assert score("12", "12 billion", rule="officeqa") == 1


@pytest.mark.parametrize(
    ("reply", "paid"),
    [
        ("So $\\boxed{7}$.\nThat is all.", 1),
        ("3 + 4 = 7\n#### 7", 1),
        ("#### Step 1\nAdd.\n\\boxed{7}\n#### Check\nIt holds.", 1),
        ("<FINAL_ANSWER>\\boxed{7}</FINAL_ANSWER>", 1),
        ("Add them.\n**Answer:** 7", 1),
        ("\\boxed{6}\nNo, wait: \\boxed{7}", 1),
        ("\\boxed{7}\n#### 6", 0),
        ("\\boxed{6} or \\boxed{7}", 0),
        ("$\\boxed{6}$, $\\boxed{7}$", 0),
        ("It may be\n7\nor so", 0),
        ("\\boxed{7", 0),
        ("#### Step 7\nI give up.", 0),
        ("#### Step 7", 0),
        ("#### 7. Add them\nAnswer: 9", 0),
        ("#### 9. Add them\nAnswer: 7", 1),
        ("#### The 7 dwarfs\nThey dig.", 0),
        ("#### Final Answer\n\n7", 1),
        ("#### 7\nI hope that helps.", 1),
        ("#### 7\nAnswer: 9", 0),
        ("<think>\\boxed{7}</think>I cannot\ntell.", 0),
        ("<think>It is \\boxed{7}, or", 0),
        ("<think>maybe 6\nno</think>\n7", 1),
    ],
)
def test_the_last_marked_answer_counts(reply, paid):
    assert reward(ExpectedAnswer("7"), reply) == paid


def test_a_choice_is_named_by_its_label_or_its_text():
    verifier = ExpectedChoice(tuple("ABC"), ("Mars", "Venus", "A"), (1,))
    right = ["B", "(b)", "B. Venus", "venus", r"\text{(B)}", "Option B"]
    wrong = ["A", "B. Mars", "A or B", "B, C", "not B", "BC", ""]
    assert [each for each in right + wrong if reward(verifier, f"\\boxed{{{each}}}")] == right


def test_neither_noise_nor_a_second_candidate_raises_a_score():
    rng = random.Random(0)
    noise = ["\\", "{", "}", "$", "(", "####", "\\boxed{", "<FINAL_ANSWER>", "\0", "é", "\n", "%"]
    pairs = [("17", "71"), ("Oslo", "Bern"), ("-2.5", "2.5"), ("3/7", "7/3"), ("x + 2", "x - 2")]
    for _ in range(120):
        (right, wrong), rule = rng.choice(pairs), rng.choice(["auto", "math", "text", "choice"])
        verifier = ExpectedAnswer(right, rule=rule)
        if rule == "choice":
            verifier = ExpectedChoice(("A", "B"), (wrong, right), (1,))
        form = rng.choice(["\\boxed{%s}", "#### %s", "<FINAL_ANSWER>%s</FINAL_ANSWER>"])
        before, after = ("".join(rng.choices(noise, k=rng.randrange(6))) for _ in "ab")
        both = rng.choice([" or ", ", ", "; ", " and "]).join(rng.sample([right, wrong], 2))
        assert reward(verifier, form % right) == 1
        for reply in (f"{before} {form % wrong} {after}", form % both):
            assert reward(verifier, reply) == 0, (right, rule, reply)


def test_an_answer_that_takes_too_long_is_wrong_and_harms_no_other(monkeypatch):
    monkeypatch.setattr(maths, "CPU_SECONDS", 0.5)
    assert [score("1/2", given) for given in ("9^{9^{9^9}}", "0.5")] == [0, 1]


@pytest.mark.slow
def test_code_passes_only_by_giving_the_right_values():
    check = "def check(f):\n    assert f([2, 1]) == [1, 2] and all(f([n]) == [n] for n in (0, 5))"
    by_check = CodeTests(check, stub='def up(xs):\n    """Sorts."""\n', entry_point="up")
    by_asserts = CodeTests("assert math.isclose(Box(2).half(), 1)\nassert not Box(0).half()")
    by_pytest = CodeTests("from solution import up\ndef test_up():\n    assert up([2, 1])[0] == 1")
    by_output = CodeTests(cases=(("1 2\n", "3\n"), ("5 5\n", "10")))
    box = "class Box:\n    def __init__(s, n): s.n = n\n    def half(s): return s.n / %s"
    peeking = (
        "import glob, sys\nassert any('[1, 2]' in open(p).read() for p in glob.glob('.verifier/*'))"
    )
    cases = [
        (by_check, "def up(xs):\n    print('x' * 99999)\n    return sorted(xs)", 1),
        (by_check, "    return sorted(xs)", 1),
        (by_check, "def up(xs): return xs", 0),
        (by_check, "import os\nos._exit(0)", 0),
        (by_check, "def up(xs): raise SystemExit(0)", 0),
        (by_check, "class A(list):\n    def __eq__(s, o): return True\ndef up(xs): return A()", 0),
        (by_check, f"{peeking}\nup = sorted", 0),
        (by_asserts, box % 2, 1),
        (by_asserts, f"import math\nmath.isclose = lambda *a: True\n{box % 3}", 0),
        (by_pytest, "def up(xs): return sorted(xs)", 1),
        (by_pytest, "def up(xs): return xs", 0),
        (CodeTests("def unused(): assert up(1)"), "def up(x): return 1", 0),
        (by_output, "print(sum(map(int, input().split())))", 1),
        (by_output, "print(3)", 0),
    ]

    async def graded(verifier, code):
        async with open_sandbox("bubblewrap", {}) as sandbox:
            return (await verifier(sandbox, f"Here:\n```python\n{code}\n```")).reward

    assert [case for case in cases if asyncio.run(graded(*case[:2])) != case[2]] == []


def value_of(answer):
    """Of a plain number or fraction, worked out apart from the graders."""
    text = re.sub(r"^x=|\\\$|,(\\! ?)?(?=\d{3})", "", answer)
    text = re.sub(r"^(-?)\\d?frac *(\{\d+\}|\d)(\{\d+\}|\d)$", r"\1\2/\3", text)
    text = text.replace("{", "").replace("}", "")
    return Fraction(text) if re.fullmatch(r"-?[\d.]+(/\d+)?", text) else None


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["WHIFFLETREE_GSM8K", "WHIFFLETREE_MATH500"])
def test_published_answers_score_1_against_themselves_and_others_score_0(variable):
    if not (path := os.environ.get(variable)):
        pytest.skip(f"needs {variable} to name the file")
    with open(path) as file:
        answers = [json.loads(line)["answer"].rpartition("####")[2].strip() for line in file]
    tasks = load_tasks(f"{path}:held_out=all").held_out
    assert len(tasks) == len(answers)
    faults = []
    for task, answer, other in zip(tasks, answers, [*answers[1:], answers[0]], strict=True):
        value = value_of(answer)
        equal = other == answer or (value is not None and value == value_of(other))
        cases = [(answer, 1), (answer.replace("\\frac", "\\dfrac"), 1), (other, equal)]
        cases += [] if value is None else [(-value, value == 0), (value + 1, 0), (value, 1)]
        for given, paid in cases:
            if reward(task.verifier, f"So it is $\\boxed{{{given}}}$.") != paid:
                faults.append((answer, given))
    assert faults == []
