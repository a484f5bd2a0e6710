"""Tier 4: a family's third tier, then four stages that each need what the one before made."""

from whiffletree.rollout.tasks.builtin.scene import Recipe, Scene
from whiffletree.rollout.verifiers.files import Json


def with_follow_ups(scene: Scene, opening: Recipe) -> str:
    stages, drafts = [opening(scene)], []
    for choices in (_SELECTIONS, _REWRITES):
        stages.append(scene.rng.choice(choices)(scene))
        drafts.append(scene.result)
    stages.append(scene.rng.choice(_REPORTS)(scene))
    stages.append(_put_away(scene, drafts))
    return "\n".join(f"{number}. {stage}" for number, stage in enumerate(stages, 1))


def _drop_listed(scene: Scene) -> str:
    source, lines = scene.result, scene.lines(scene.result)
    dropped = scene.rng.choice(lines)
    listing = scene.give(scene.shuffled([dropped, scene.word()]))
    target = scene.expect(line for line in lines if line != dropped)
    scene.look(listing)
    scene.shell(f"grep -vxF -f {listing} {source} > {target}")
    return f"Write the lines of {source} that are not in {listing} to {target}, in the same order."


def _keep_quota(scene: Scene) -> str:
    source, lines = scene.result, scene.lines(scene.result)
    quota = scene.rng.randint(2, len(lines) - 1)
    settings = scene.give_json({"retries": scene.rng.randint(1, 9), "quota": quota})
    target = scene.expect(lines[:quota])
    scene.look(settings)
    scene.shell(f"head -n {quota} {source} > {target}")
    return f"Write the first lines of {source} to {target}, as many as the quota in {settings}."


def _merge(scene: Scene) -> str:
    source, lines = scene.result, scene.lines(scene.result)
    extra = scene.give(scene.shuffled([lines[0], *scene.words(2)]))
    target = scene.expect(sorted({*lines, *scene.lines(extra)}))
    scene.shell(f"cat {source} {extra} | sort -u > {target}")
    return f"Merge the lines of {source} and {extra} into {target}, sorted, without duplicates."


def _reverse(scene: Scene) -> str:
    source = scene.result
    target = scene.expect(reversed(scene.lines(source)))
    scene.shell(f"tac {source} > {target}")
    return f"Write the lines of {source} to {target}, from the last to the first."


def _capitalise(scene: Scene) -> str:
    source = scene.result
    target = scene.expect(line.upper() for line in scene.lines(source))
    scene.shell(f"tr a-z A-Z < {source} > {target}")
    return f"Write the lines of {source} to {target} in upper case."


def _summarise(scene: Scene) -> str:
    source, lines = scene.result, scene.lines(scene.result)
    target = scene.expect_that(Json({"count": len(lines), "last": lines[-1]}), scene.name("json"))
    scene.python(
        f"lines = Path('{source}').read_text().splitlines()",
        f"Path('{target}').write_text(json.dumps({{'count': len(lines), 'last': lines[-1]}}))",
    )
    return (
        f"Write a JSON object to {target}: `count` is the number of lines in {source}, and `last` "
        "is its last line."
    )


def _number(scene: Scene) -> str:
    source = scene.result
    target = scene.expect(f"{n}: {line}" for n, line in enumerate(scene.lines(source), 1))
    scene.shell(f"""awk '{{print NR ": " $0}}' {source} > {target}""")
    return f"Write the lines of {source} to {target}, numbered from 1 in the form `1: text`."


def _put_away(scene: Scene, drafts: list[str]) -> str:
    folder = scene.word()
    note = scene.give([folder])
    for draft in drafts:
        scene.expect_move(draft, f"{folder}/{draft}")
    scene.look(note)
    scene.shell(f"mkdir {folder} && mv {' '.join(drafts)} {folder}/")
    return f"Move {' and '.join(drafts)} into a new folder, whose name is in {note}."


_SELECTIONS = (_drop_listed, _keep_quota)
_REWRITES = (_merge, _reverse, _capitalise)
_REPORTS = (_summarise, _number)
