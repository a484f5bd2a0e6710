"""Families that make, copy, move, delete and join whole files."""

from whiffletree.rollout.tasks.builtin.scene import Family, Scene
from whiffletree.rollout.verifiers.files import Absent, Folder


def create_file(scene: Scene) -> str:
    word = scene.word()
    target = scene.expect([word])
    scene.shell(f"echo {word} > {target}")
    return scene.say(
        f"Create {target} containing the word {word}.",
        f"Write the word {word} to a new file {target}.",
        f"Make a file {target} that says {word}.",
        f"Save the word {word} in {target}.",
    )


def create_from_request(scene: Scene) -> str:
    words = scene.words(2, 4)
    target = scene.expect(words)
    request = scene.give([f"file: {target}", f"words: {' '.join(words)}"])
    scene.look(request)
    scene.write(target, words)
    return f"{request} gives a file name and some words. Create that file, one word on each line."


def create_from_template(scene: Scene) -> str:
    folder, greeting = scene.words(2)
    rows = list(zip(scene.words(4, 6), scene.numbers(6), strict=False))
    table = scene.give_table(["name", "seat"], rows)
    template = scene.give([f"{greeting} NAME", "seat SEAT"])
    for name, seat in rows:
        scene.expect([f"{greeting} {name}", f"seat {seat}"], f"{folder}/{name}.txt")
    index = scene.expect(sorted(f"{name}.txt" for name, _ in rows))
    scene.look(table)
    scene.look(template)
    scene.python(
        f"Path('{folder}').mkdir()",
        f"template = Path('{template}').read_text()",
        f"for row in Path('{table}').read_text().splitlines()[1:]:",
        "    name, seat = row.split(',')",
        "    text = template.replace('NAME', name).replace('SEAT', seat)",
        f"    Path('{folder}/' + name + '.txt').write_text(text)",
    )
    scene.shell(f"ls {folder} > {index}")
    return (
        f"For each row of {table}, create {folder}/<name>.txt from {template}, with NAME and SEAT "
        f"filled in. List the new file names alphabetically in {index}, one per line, without "
        "the folder."
    )


def copy_file(scene: Scene) -> str:
    source, target = scene.give(scene.words(1, 3)), scene.name()
    scene.expect_copy(source, target)
    scene.shell(f"cp {source} {target}")
    return scene.say(
        f"Copy {source} to {target}.",
        f"Make a copy of {source} named {target}.",
        f"Create {target} as a copy of {source}.",
        f"Duplicate {source} as {target}.",
    )


def copy_by_content(scene: Scene) -> str:
    folder, target = scene.word(), scene.name()
    paths = [scene.give(scene.words(2, 3), f"{folder}/{name}") for name in scene.names(4)]
    word = scene.rng.choice(scene.lines(paths[0]))
    scene.expect_copy(paths[0], target)
    scene.shell(f"grep -l {word} {folder}/*", f"cp {paths[0]} {target}")
    return f"One file in the folder {folder} contains the word {word}. Copy it to {target}."


def copy_missing(scene: Scene) -> str:
    source, backup = scene.words(2)
    missing, saved = sorted(scene.names(4)), scene.names(2)
    for name in missing + saved:
        scene.give(scene.words(2), f"{source}/{name}")
    for name in saved:
        scene.give(scene.words(1), f"{backup}/{name}")
    for name in missing:
        scene.expect_copy(f"{source}/{name}", f"{backup}/{name}")
    log = scene.expect(missing)
    scene.shell(f"ls {source}", f"ls {backup}")
    scene.shell(f"cp {' '.join(f'{source}/{name}' for name in missing)} {backup}/")
    scene.write(log, missing)
    return (
        f"Copy into the folder {backup} the files of the folder {source} that it lacks, "
        f"overwriting nothing. List the names you copied alphabetically in {log}, one per line, "
        "without the folder."
    )


def move_file(scene: Scene) -> str:
    source, target = scene.give(scene.words(1, 3)), scene.name()
    scene.expect_move(source, target)
    scene.shell(f"mv {source} {target}")
    return scene.say(
        f"Rename {source} to {target}.",
        f"Move {source} to {target}.",
        f"Change the name of {source} to {target}.",
        f"Make {target} the new name of {source}.",
    )


def move_from_depth(scene: Scene) -> str:
    root, target = scene.word(), scene.name()
    names = scene.names(3)
    paths = [scene.give(scene.words(2), "/".join([root, *scene.words(1, 2), n])) for n in names]
    scene.expect_move(paths[0], target)
    scene.shell(f"find {root} -name {names[0]}", f"mv {paths[0]} {target}")
    return f"{names[0]} is somewhere under the folder {root}. Move it to ./{target}."


def move_by_table(scene: Scene) -> str:
    folder = scene.word()
    present = list(zip(scene.names(4), scene.names(4), strict=True))
    lost_old, lost_new = scene.names(2)
    table = scene.give_table(["old", "new"], scene.shuffled([*present, (lost_old, lost_new)]))
    for old, new in present:
        scene.expect_move(scene.give(scene.words(2), f"{folder}/{old}"), f"{folder}/{new}")
    scene.expect_that(Absent(), f"{folder}/{lost_new}")
    unlisted = scene.name()
    scene.give(scene.words(2), f"{folder}/{unlisted}")
    index = scene.expect(sorted([unlisted, *(new for _, new in present)]))
    scene.look(table)
    scene.shell(f"ls {folder}")
    scene.shell(" && ".join([f"cd {folder}", *(f"mv {old} {new}" for old, new in present)]))
    scene.shell(f"ls {folder} > {index}")
    return (
        f"Rename the files in the folder {folder} as {table} says, skipping rows whose file is "
        f"missing. Then list all its file names alphabetically in {index}, one per line, without "
        "the folder."
    )


def delete_file(scene: Scene) -> str:
    target = scene.expect_that(Absent(), scene.give(scene.words(1, 3)))
    scene.shell(f"rm {target}")
    return scene.say(
        f"Delete {target}.",
        f"Remove the file {target}.",
        f"Get rid of {target}.",
        f"{target} is no longer needed, so delete it.",
    )


def delete_by_content(scene: Scene) -> str:
    folder, word = scene.words(2)
    doomed = [f"{folder}/{name}" for name in sorted(scene.names(2))]
    for path in doomed:
        scene.expect_that(Absent(), scene.give(scene.shuffled([word, scene.word()]), path))
    for name in scene.names(3):
        scene.give(scene.words(2), f"{folder}/{name}")
    scene.shell(f"grep -l {word} {folder}/*", f"rm {' '.join(doomed)}")
    return f"Delete the files in the folder {folder} that contain the word {word}."


def delete_unprotected(scene: Scene) -> str:
    folder = scene.word()
    doomed, protected = sorted(scene.names(4, "tmp")), scene.names(2, "tmp")
    for name in doomed + protected + scene.names(2):
        scene.give(scene.words(1), f"{folder}/{name}")
    for name in doomed:
        scene.expect_that(Absent(), f"{folder}/{name}")
    keep, log = scene.give(protected), scene.expect(doomed)
    scene.shell(f"ls {folder}")
    scene.look(keep)
    scene.shell(f"cd {folder} && rm {' '.join(doomed)}")
    scene.write(log, doomed)
    return (
        f"Delete the .tmp files in the folder {folder}, except those named in {keep}. List the "
        f"names you deleted alphabetically in {log}, one per line, without the folder."
    )


def make_folder(scene: Scene) -> str:
    folder = scene.expect_that(Folder(), scene.word())
    scene.shell(f"mkdir {folder}")
    return scene.say(
        f"Create a folder named {folder}.",
        f"Make a directory called {folder}.",
        f"Add a new folder, {folder}.",
        f"I need a directory named {folder}.",
    )


def make_listed_folders(scene: Scene) -> str:
    root, names = scene.word(), scene.words(2, 4)
    listing = scene.give(names)
    folders = [scene.expect_that(Folder(), f"{root}/{name}") for name in names]
    scene.look(listing)
    scene.shell(f"mkdir -p {' '.join(folders)}")
    return f"Inside a new folder {root}, make a folder for each name in {listing}."


def file_by_extension(scene: Scene) -> str:
    root, paths = scene.word(), []
    extensions = scene.rng.sample(["csv", "log", "md", "txt"], 3)
    for extension in extensions:
        for name in scene.names(2, extension):
            paths.append(f"{extension}/{name}")
            scene.expect_move(scene.give(scene.words(1), f"{root}/{name}"), f"{root}/{paths[-1]}")
    index = scene.expect(sorted(paths))
    scene.shell(
        f"ls {root}",
        f"cd {root} && mkdir {' '.join(extensions)}",
        " && ".join([f"cd {root}", *(f"mv *.{kind} {kind}/" for kind in extensions)]),
        f"find {root} -type f | cut -d/ -f2- | sort > {index}",
    )
    return (
        f"Move each file in the folder {root} into a subfolder named after its extension, so that "
        f"{root}/x.ini would become {root}/ini/x.ini. List the new paths alphabetically in "
        f"{index}, one per line, in the form ini/x.ini."
    )


def append_word(scene: Scene) -> str:
    lines, word = scene.words(1, 3), scene.word()
    target = scene.expect([*lines, word], scene.give(lines))
    scene.shell(f"echo {word} >> {target}")
    return scene.say(
        f"Append the line {word} to {target}.",
        f"Add {word} as the last line of {target}.",
        f"At the end of {target}, add the line {word}.",
        f"Extend {target} with a line that says {word}.",
    )


def append_next_row(scene: Scene) -> str:
    rows, word = list(enumerate(scene.words(3, 5), scene.rng.randint(1, 90))), scene.word()
    table, row = scene.give_table(["id", "name"], rows), f"{rows[-1][0] + 1},{word}"
    scene.expect([*scene.lines(table), row], table)
    scene.look(table)
    scene.shell(f"echo {row} >> {table}")
    return f"Add a row for {word} to the end of {table}, with the next id."


def append_new_lines(scene: Scene) -> str:
    known, (first, shared, second) = scene.words(3), scene.words(3)
    one = scene.give([first, known[1], shared])
    other = scene.give([shared, known[0], second])
    target = scene.expect([*known, first, shared, second], scene.give(known))
    scene.look(target)
    scene.look(one)
    scene.look(other)
    scene.shell(f"printf '%s\\n' {first} {shared} {second} >> {target}")
    return (
        f"Go through {one} and then {other}, and append each line to {target} unless it is "
        "there by then."
    )


def join_two(scene: Scene) -> str:
    first, second = scene.give(scene.words(1, 2)), scene.give(scene.words(1, 2))
    target = scene.expect(scene.lines(first) + scene.lines(second))
    scene.shell(f"cat {first} {second} > {target}")
    return scene.say(
        f"Join {first} and {second} into {target}.",
        f"Concatenate {first} and {second} into {target}.",
        f"Create {target} from {first} followed by {second}.",
        f"Put the lines of {first}, then {second}, in {target}.",
    )


def join_listed(scene: Scene) -> str:
    parts = [scene.give(scene.words(1, 2)) for _ in range(3)]
    listing = scene.give(parts)
    target = scene.expect(line for part in parts for line in scene.lines(part))
    scene.look(listing)
    scene.shell(f"cat {' '.join(parts)} > {target}")
    return f"Join the files named in {listing}, in that order, into {target}."


def join_chain(scene: Scene) -> str:
    folder, names = scene.word(), scene.names(3)
    bodies = [scene.words(2) for _ in names]
    for name, body, following in zip(names, bodies, [*names[1:], "none"], strict=True):
        scene.look(scene.give([*body, f"next: {following}"], f"{folder}/{name}"))
    scene.give([*scene.words(2), f"next: {names[1]}"], f"{folder}/{scene.name()}")
    target = scene.expect(line for body in bodies for line in body)
    scene.shell(f"cat {' '.join(f'{folder}/{n}' for n in names)} | grep -v next: > {target}")
    return (
        f"The last line of each file in the folder {folder} names the next one. Starting at "
        f"{names[0]}, join the files of that chain into {target}, without those last lines."
    )


FAMILIES: dict[str, Family] = {
    "create": (create_file, create_from_request, create_from_template),
    "copy": (copy_file, copy_by_content, copy_missing),
    "move": (move_file, move_from_depth, move_by_table),
    "delete": (delete_file, delete_by_content, delete_unprotected),
    "folders": (make_folder, make_listed_folders, file_by_extension),
    "append": (append_word, append_next_row, append_new_lines),
    "concatenate": (join_two, join_listed, join_chain),
}
