import asyncio

import pytest

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.execution.check_tasks import check_tasks
from whiffletree.rollout.tasks import load_tasks


def load(folder, text, options="", name="q é.csv"):
    (folder / name).write_bytes(text.encode())
    tasks = load_tasks(f"{folder / name}{options}")
    return [*tasks.train, *tasks.held_out]


def test_source_files_are_placed_and_the_answer_is_not(tmp_path):
    (tmp_path / "docs").mkdir()
    for name in ("a.txt", "b é.txt"):
        (tmp_path / "docs" / name).write_text(name)
    text = 'uid,question,answer,source_files,split,tolerance\nu,Sum?,77,"a.txt\r\nb é.txt",test\n'
    text += "v,Mean?,2,a.txt; a.txt,train,0.5\n"
    second, first = load(tmp_path, text, f":tolerance=1%,files={tmp_path / 'docs'}")
    assert dict(first.files) == {"a.txt": b"a.txt", "b é.txt": "b é.txt".encode()}
    assert (
        "b é.txt" in first.prompt and "<FINAL_ANSWER>" in first.prompt and "77" not in first.prompt
    )
    assert (first.verifier.tolerance, second.verifier.tolerance) == (0.01, 0.5)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('question,answer\n"Où,\nça?","1,234.5"', ""),
        ('\ufeffQuestion , Answer\r\n\r\n"Où,\r\nça?", 1234.50 \r\n,\r\n', ""),
        ('My sheet\n\nanswer\tquestion\t\n1\u00a0234.5\t"Où,\nça?"\t\n', ""),
        ('sep=;\nquestion;answer\n"Où,\nça?";1.234,5 €\n', ":decimal=comma"),
        ('question;answer\n"Où,\nça?";1,234.5%\n', ""),
        ('question,answer\n"Où,\nça?",1.2345E+03\n', ""),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text, options):
    [task] = load(tmp_path, text, options, "Q.CSV")
    assert task.prompt.startswith("Où,\nça?\n")
    assert asyncio.run(task.verifier(None, "1234.5")).reward == 1


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("query,answer\na,1", "", "no column holds the question.* 'query', 'answer'"),
        ("question,answer,answer\na,1,2", "", ":1: two columns"),
        ("question,answer\na,1,234", "", ":2: more cells than columns"),
        ('question,answer\n"a\nb",1\nc,', "", ":4: answer is empty"),
        ('question,answer\n"a,1\nb,2', "", ":2: .*check the quotes"),
        ("question,answer\na,#DIV/0!", "", ":2: .*a spreadsheet's error"),
        ("question;answer\na;1.234", "", ":2: .*decimal=comma"),
        ('question,answer\na,"3,5"', "", ":2: .*decimal=comma"),
        ("question,answer\na,1\na,2", "", ":3: .*already used"),
        ("question,answer,split\na,1,trian", "", "did you mean 'train'"),
        ("question,answer,source_files\na,1,../x", "", "must be relative"),
        ("question,answer,source_files\na,1,x", "", "no file .*files=FOLDER"),
        ("question,answer\na,1", ":tolerance=5", "0.01 or 1%"),
        ("question,answer\na,1", ":tolerence=0", "did you mean 'tolerance'"),
        ("question,answer\n", "", "holds no tasks"),
        ("question,answer,source_file\na,1,x", "", "mean 'source_files' for .*'source_file'"),
        (
            'question\tanswer\n"Who, then?\tMe\nb\t2\nIs it 3"\tno',
            "",
            ":2: a quote joins lines 2 to 4",
        ),
        ('question,answer\n"Who?,Me\nIs it 3",no', "", ":2: a quote joins lines 2 to 3"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(tmp_path, text, options, cause):
    with pytest.raises(InputError, match=cause):
        load(tmp_path, text, options)


def test_a_minus_may_follow_its_number(tmp_path):
    [task] = load(tmp_path, "question,answer\nLoss?,5-")
    assert [asyncio.run(task.verifier(None, given)).reward for given in ("-5", "5")] == [1, 0]


def test_a_check_goes_on_past_a_bad_row(tmp_path):
    (tmp_path / "q.tsv").write_text("uid\tquestion\tanswer\na\tWhy?\t\nb\tHow many?\t0\n")
    bad, good = asyncio.run(check_tasks(str(tmp_path / "q.tsv"), "embedded"))
    assert (bad.id, good.id, good.untouched) == ("a", "b", 0) and "empty" in bad.error


def test_ids_and_prompts_are_those_that_stored_runs_hold(tmp_path):
    text = "question,answer,task_id,context\n" + '"Où,\nça?",1,7,{}\n'
    [bare], [shown] = (load(tmp_path, text.format(context)) for context in ("", "Ici."))
    assert bare.id == shown.id == "206ce2f9c929" and shown.prompt == f"Ici.\n\n{bare.prompt}"
    assert bare.prompt.endswith(
        "?\n\nEnd with the answer alone, on one line, as <FINAL_ANSWER>answer</FINAL_ANSWER>."
    )


def test_a_row_may_repeat_a_question(tmp_path):
    tasks = load(tmp_path, "question,answer,context\nWho?,A,a\nWho?,B,b\nWho?,A,a\nWho?,B,b")
    assert len({task.id for task in tasks}) == 4
