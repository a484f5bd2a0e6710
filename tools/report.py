"""`whiffletree report`"""

import asyncio
import sys
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.eval.behaviours import label_behaviours
from whiffletree.rollout.eval.comparison import compare, refuse_edited
from whiffletree.rollout.verifiers.judge import JudgeConfig, check_judging
from whiffletree.tools.display import Terminal, notice, print_json
from whiffletree.tools.findings import print_findings
from whiffletree.tools.script import JsonFlag, run_script


class _Flags(Struct, frozen=True):
    run_dir: Annotated[
        str, Meta(description="The run to report on, or the shard of one evaluation in it.")
    ] = ""
    against: Annotated[
        str, Meta(description="Another run, or the shard of one evaluation, to compare with.")
    ] = ""
    judging: JudgeConfig = JudgeConfig()
    json: JsonFlag = False


def _report(flags: _Flags) -> None:
    """Reports on a run's last evaluation, or compares two. It samples and writes nothing."""
    if not flags.run_dir:
        raise InputError("--run_dir: name the folder of a run")
    check_judging(flags.judging)
    from whiffletree.rollout.eval.reports import StoredEvaluation, baseline

    stored = StoredEvaluation(flags.run_dir)
    result = stored.report()
    if before := baseline(flags.against):
        refuse_edited(flags.against, before, {e.task: e.task_digest for e in stored.episodes})
        result = replace(result, comparison=compare(flags.against, before, stored.episodes))
    if flags.judging.judge_url:
        with Terminal().counting("behaviours", result.episodes) as advance:
            labelling = label_behaviours(stored.episodes, flags.judging, advance)
            result = replace(result, behaviours=asyncio.run(labelling))
    notice(f"The evaluation is of {stored.subject()}")
    (print_json if flags.json else print_findings)(result)


def main(argv: Sequence[str]) -> None:
    run_script(_Flags, _report, argv)


if __name__ == "__main__":
    main(sys.argv[1:])
