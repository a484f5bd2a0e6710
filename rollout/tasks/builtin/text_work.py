"""Families that count, order, select and rewrite lines."""

from whiffletree.rollout.tasks.builtin.scene import Family, Scene
from whiffletree.rollout.verifiers.files import Lines, Number


def count_lines(scene: Scene) -> str:
    source = scene.give(scene.words(2, 9))
    target = scene.expect_that(Number(len(scene.lines(source))))
    scene.shell(f"wc -l < {source} > {target}")
    return scene.say(
        f"Count the lines of {source} and write just the number to {target}.",
        f"Write only the number of lines in {source} to {target}.",
        f"In {target}, save just the number of lines in {source}.",
        f"Put the line count of {source}, and nothing else, in {target}.",
    )


def count_in_folder(scene: Scene) -> str:
    folder, word = scene.words(2)
    hits = [scene.rng.randint(1, 4) for _ in range(3)]
    for count in hits:
        lines = [f"{word} {other}" for other in scene.words(count)] + scene.words(2)
        scene.give(scene.shuffled(lines), f"{folder}/{scene.name('log')}")
    scene.give([word], f"{folder}/{scene.name()}")
    target = scene.expect_that(Number(sum(hits)))
    scene.shell(f"ls {folder}", f"cat {folder}/*.log | grep -c {word} > {target}")
    return (
        f"How many lines of the .log files in the folder {folder} contain the word {word}? "
        f"Write just the number to {target}."
    )


def count_frequencies(scene: Scene) -> str:
    folder = scene.word()
    counts = dict(zip(scene.words(5), scene.rng.sample(range(1, 10), 5), strict=True))
    words = scene.shuffled(word for word, count in counts.items() for _ in range(count))
    for start, name in enumerate(scene.names(3)):
        part = words[start::3]
        scene.give([" ".join(part[:2]), " ".join(part[2:])], f"{folder}/{name}")
    ignored, *counted = counts
    ignore = scene.give([ignored, scene.word()])
    ranked = sorted(counted, key=lambda word: -counts[word])
    target = scene.expect(f"{word} {counts[word]}" for word in ranked)
    scene.shell(f"cat {folder}/*")
    scene.look(ignore)
    scene.python(
        f"ignored = Path('{ignore}').read_text().split()",
        "counts = {}",
        f"for path in Path('{folder}').iterdir():",
        "    for word in path.read_text().split():",
        "        if word not in ignored:",
        "            counts[word] = counts.get(word, 0) + 1",
        "ranked = sorted(counts, key=lambda word: -counts[word])",
        f"Path('{target}').write_text(''.join(f'{{w}} {{counts[w]}}\\n' for w in ranked))",
    )
    return (
        f"Count how often each word occurs in the files of the folder {folder}, leaving out the "
        f"words in {ignore}. Write lines of the form `word count` to {target}, most frequent first."
    )


def sort_lines(scene: Scene) -> str:
    words = sorted(scene.words(3, 5))
    source = scene.give([*scene.shuffled(words[1:]), words[0]])
    target = scene.expect(words)
    scene.shell(f"sort {source} > {target}")
    return scene.say(
        f"Sort the lines of {source} into {target}.",
        f"Write the lines of {source} to {target} in alphabetical order.",
        f"Create {target} with the lines of {source} sorted.",
        f"Save a sorted version of {source} as {target}.",
    )


def sort_by_number(scene: Scene) -> str:
    rows = list(zip(scene.words(5), scene.numbers(5), strict=True))
    source = scene.give(f"{word} {number}" for word, number in rows)
    target = scene.expect(f"{word} {n}" for word, n in sorted(rows, key=lambda row: -row[1]))
    scene.look(source)
    scene.shell(f"sort -k2,2nr {source} > {target}")
    return f"Write the lines of {source} to {target}, ordered by their number, largest first."


def sort_two_tables(scene: Scene) -> str:
    rows = list(zip(scene.words(6), scene.shuffled(scene.numbers(3) * 2), strict=True))
    first = scene.give_table(["name", "score"], rows[:3])
    second = scene.give_table(["score", "name"], [row[::-1] for row in rows[3:]])
    target = scene.expect(name for name, _ in sorted(rows, key=lambda row: (-row[1], row[0])))
    scene.look(first)
    scene.look(second)
    scene.python(
        "rows = []",
        f"for line in Path('{first}').read_text().splitlines()[1:]:",
        "    name, score = line.split(',')",
        "    rows.append((-int(score), name))",
        f"for line in Path('{second}').read_text().splitlines()[1:]:",
        "    score, name = line.split(',')",
        "    rows.append((-int(score), name))",
        f"Path('{target}').write_text(''.join(row[1] + '\\n' for row in sorted(rows)))",
    )
    return (
        f"Rank everyone in {first} and {second} by score, highest first, breaking ties "
        f"alphabetically. Write just the names to {target}, one per line."
    )


def filter_lines(scene: Scene) -> str:
    word = scene.word()
    hits = [" ".join(scene.shuffled([word, other])) for other in scene.words(2)]
    lines = scene.shuffled(hits + scene.words(2, 3))
    source, target = scene.give(lines), scene.expect(line for line in lines if word in line)
    scene.shell(f"grep {word} {source} > {target}")
    return scene.say(
        f"Write the lines of {source} that contain {word} to {target}.",
        f"Find the lines with {word} in {source} and save them to {target}.",
        f"Create {target} from the lines of {source} that mention {word}.",
        f"Save every line containing {word} in {source} to {target}.",
    )


def filter_by_rule(scene: Scene) -> str:
    wanted, banned = scene.words(2)
    hits = [f"{wanted} {other}" for other in scene.words(2, 3)]
    misses = [f"{wanted} {banned}", f"{banned} {scene.word()}", *scene.words(2)]
    lines = scene.shuffled(hits + misses)
    source, rule = scene.give(lines), scene.give([f"with: {wanted}", f"without: {banned}"])
    target = scene.expect(line for line in lines if line in hits)
    scene.look(rule)
    scene.shell(f"grep {wanted} {source} | grep -v {banned} > {target}")
    return (
        f"{rule} names a word that a line must have and one that it must not. Write the lines of "
        f"{source} that pass to {target}."
    )


def filter_logs(scene: Scene) -> str:
    folder, limit, slow = scene.word(), scene.rng.randint(30, 90), scene.words(4, 5)
    events = [f"ERROR {job} {limit + scene.rng.randint(1, 60)}" for job in slow + slow[:1]]
    events += [f"ERROR {job} {limit - gap}" for gap, job in enumerate(scene.words(2))]
    events += [f"INFO {job} {limit + 9}" for job in scene.words(2)]
    events = scene.shuffled(events)
    for start, name in enumerate(scene.names(3, "log")):
        scene.give(events[start::3], f"{folder}/{name}")
    settings = scene.give([f"retries={scene.rng.randint(1, 5)}", f"limit={limit}"])
    target = scene.expect(sorted(slow))
    scene.look(settings)
    scene.shell(
        f"cat {folder}/*",
        f"grep -h ERROR {folder}/* | awk '$3 > {limit} {{print $2}}' | sort -u > {target}",
    )
    return (
        f"Each line in the files of the folder {folder} has a level, a job and a duration. List in "
        f"{target} the jobs with an ERROR that lasted longer than the limit in {settings}: "
        "alphabetically, once each, one per line."
    )


def slice_end(scene: Scene) -> str:
    lines, count = scene.words(5, 7), scene.rng.randint(2, 4)
    end, command, kept = scene.rng.choice(
        [("first", "head", lines[:count]), ("last", "tail", lines[-count:])]
    )
    source, target = scene.give(lines), scene.expect(kept)
    scene.shell(f"{command} -n {count} {source} > {target}")
    return scene.say(
        f"Write the {end} {count} lines of {source} to {target}.",
        f"Save the {end} {count} lines of {source} as {target}.",
        f"Create {target} from the {end} {count} lines of {source}.",
        f"From {source}, put the {end} {count} lines in {target}.",
    )


def slice_between_marks(scene: Scene) -> str:
    before, inside = scene.words(1, 4), scene.words(2, 4)
    source = scene.give([*before, "BEGIN", *inside, "END", *scene.words(1, 3)])
    target = scene.expect(inside)
    scene.shell(
        f"grep -n -e BEGIN -e END {source}",
        f"sed -n {len(before) + 2},{len(before) + len(inside) + 1}p {source} > {target}",
    )
    return f"Write the lines between BEGIN and END in {source} to {target}, without those two."


def slice_by_plan(scene: Scene) -> str:
    sources = [scene.give(scene.words(7)) for _ in range(3)]
    rows = [(path, scene.rng.randint(1, 3), scene.rng.randint(4, 6)) for path in sources]
    plan = scene.give_table(["file", "first", "last"], rows)
    target = scene.expect(
        line for path, first, last in rows for line in scene.lines(path)[first - 1 : last]
    )
    scene.look(plan)
    scene.shell(*(f"sed -n {first},{last}p {path} >> {target}" for path, first, last in rows))
    return (
        f"Each row of {plan} gives a file and a range of its lines, counted from 1 with both ends "
        f"included. Collect those lines in {target}, in the order of the rows."
    )


def replace_word(scene: Scene) -> str:
    old, new = scene.words(2)
    lines = scene.shuffled([f"{old} {scene.word()}", f"{scene.word()} {old}", scene.word()])
    target = scene.expect((line.replace(old, new) for line in lines), scene.give(lines))
    scene.shell(f"sed -i s/{old}/{new}/g {target}")
    return scene.say(
        f"Replace {old} with {new} in {target}.",
        f"In {target}, change every {old} to {new}.",
        f"Edit {target} so that it says {new} instead of {old}.",
        f"Change {old} to {new} everywhere in {target}.",
    )


def replace_setting(scene: Scene) -> str:
    (key, other, third), (value, spare) = scene.words(3), scene.numbers(2)
    old, new = f"{key}={value}", f"{key}={2 * value}"
    lines = scene.shuffled([old, f"{other}={value}", f"{third}={spare}"])
    target = scene.give(lines, scene.name("ini"))
    scene.expect((new if line == old else line for line in lines), target)
    scene.look(target)
    scene.edit(target, old, new)
    return f"Double the value of {key} in {target}."


def replace_by_table(scene: Scene) -> str:
    folder, changed = scene.word(), sorted(scene.names(4))
    pairs = list(zip(scene.words(2), scene.words(2), strict=True))
    table = scene.give_table(["old", "new"], pairs)
    for name, (old, new) in zip(changed, pairs * 2, strict=True):
        other = scene.word()
        path = scene.give([f"{old} {other} {old}"], f"{folder}/{name}")
        scene.expect([f"{new} {other} {new}"], path)
    for name in scene.names(2):
        scene.give(scene.words(2), f"{folder}/{name}")
    log = scene.expect(changed)
    scene.look(table)
    scene.shell(
        f"grep -l -e {pairs[0][0]} -e {pairs[1][0]} {folder}/* | cut -d/ -f2 > {log}",
        f"sed -i '{'; '.join(f's/{old}/{new}/g' for old, new in pairs)}' {folder}/*",
    )
    return (
        f"Apply the replacements in {table} to every file in the folder {folder}. List the names "
        f"of the files that changed alphabetically in {log}, one per line, without the folder."
    )


def dedupe_lines(scene: Scene) -> str:
    words = scene.words(3, 4)
    source = scene.give(scene.shuffled(words + words[:2]))
    target = scene.expect_that(Lines(tuple(words), ordered=False))
    scene.shell(f"sort -u {source} > {target}")
    return scene.say(
        f"Write the lines of {source} to {target} without duplicates.",
        f"Save each distinct line of {source} once in {target}.",
        f"Create {target} from {source} with duplicates removed.",
        f"Put one of each different line of {source} in {target}.",
    )


def dedupe_in_place(scene: Scene) -> str:
    words = scene.words(4, 5)
    lines = scene.shuffled([*words, words[0], words[1].title(), words[2].upper()])
    target, first_seen = scene.give(lines), dict[str, str]()
    for line in lines:
        first_seen.setdefault(line.lower(), line)
    scene.expect(first_seen.values(), target)
    scene.look(target)
    scene.write(target, first_seen.values())
    return f"Remove repeated lines from {target}, ignoring case. Keep the first of each, in order."


def dedupe_records(scene: Scene) -> str:
    names = scene.words(4)
    rows = list(zip(names * 2, scene.numbers(8), scene.words(8), strict=True))
    mixed = scene.shuffled(rows)
    first, second = (scene.give_table(["name", "version", "owner"], mixed[i::2]) for i in (0, 1))
    newest = {name: owner for name, _, owner in sorted(rows)}
    target = scene.expect(f"{name},{owner}" for name, owner in newest.items())
    scene.look(first)
    scene.look(second)
    scene.python(
        "rows = []",
        f"for path in ['{first}', '{second}']:",
        "    for line in Path(path).read_text().splitlines()[1:]:",
        "        name, version, owner = line.split(',')",
        "        rows.append((name, int(version), owner))",
        "newest = {row[0]: row[2] for row in sorted(rows)}",
        f"Path('{target}').write_text(''.join(f'{{n}},{{newest[n]}}\\n' for n in newest))",
    )
    return (
        f"{first} and {second} hold several versions of each name. Keep the highest version of "
        f"each, and write lines of the form `name,owner` to {target}, alphabetically, with no "
        "header."
    )


FAMILIES: dict[str, Family] = {
    "count": (count_lines, count_in_folder, count_frequencies),
    "sort": (sort_lines, sort_by_number, sort_two_tables),
    "filter": (filter_lines, filter_by_rule, filter_logs),
    "slice": (slice_end, slice_between_marks, slice_by_plan),
    "replace": (replace_word, replace_setting, replace_by_table),
    "dedupe": (dedupe_lines, dedupe_in_place, dedupe_records),
}
