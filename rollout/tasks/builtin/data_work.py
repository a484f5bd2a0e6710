"""Families that work on CSV and JSON."""

from whiffletree.rollout.tasks.builtin.scene import Family, Scene
from whiffletree.rollout.verifiers.files import Json, Number


def column_by_position(scene: Scene) -> str:
    rows, column = [scene.words(3) for _ in range(3)], scene.rng.randint(1, 3)
    source = scene.give(map(",".join, rows), scene.name("csv"))
    target = scene.expect(row[column - 1] for row in rows)
    scene.shell(f"cut -d, -f{column} {source} > {target}")
    return scene.say(
        f"Write column {column} of {source} to {target}.",
        f"Extract column {column} from {source} into {target}.",
        f"Create {target} from column {column} of {source}.",
        f"From {source}, save only column {column} as {target}.",
    )


def column_by_name(scene: Scene) -> str:
    header, rows = scene.words(4), [scene.words(4) for _ in range(4)]
    column = scene.rng.randrange(4)
    source, target = scene.give_table(header, rows), scene.expect(row[column] for row in rows)
    scene.shell(f"head -n 1 {source}", f"tail -n +2 {source} | cut -d, -f{column + 1} > {target}")
    return f"Write the {header[column]} column of {source} to {target}, without its header."


def join_tables(scene: Scene) -> str:
    teams = dict(zip(scene.numbers(3), scene.words(3), strict=True))
    members = [(name, scene.rng.choice(list(teams))) for name in scene.words(4, 6)]
    people = scene.give_table(["name", "team_id"], members)
    lookup = scene.give_table(["team", "team_id"], [(team, key) for key, team in teams.items()])
    target = scene.expect(f"{name},{teams[key]}" for name, key in members)
    scene.look(people)
    scene.look(lookup)
    scene.python(
        "def rows(path):",
        "    return [line.split(',') for line in Path(path).read_text().splitlines()[1:]]",
        f"teams = {{row[1]: row[0] for row in rows('{lookup}')}}",
        f"lines = [row[0] + ',' + teams[row[1]] + '\\n' for row in rows('{people}')]",
        f"Path('{target}').write_text(''.join(lines))",
    )
    return (
        f"Look up the team of each row of {people} in {lookup}. Write lines of the form "
        f"`name,team` to {target}, in the same order, with no header."
    )


def sum_numbers(scene: Scene) -> str:
    numbers = scene.numbers(scene.rng.randint(3, 5))
    source, target = scene.give(numbers), scene.expect_that(Number(sum(numbers)))
    scene.shell(f"awk '{{s+=$1}} END {{print s}}' {source} > {target}")
    return scene.say(
        f"Write the sum of the numbers in {source} to {target}.",
        f"Add up the numbers in {source} and save the total in {target}.",
        f"Create {target} with the sum of the numbers in {source}.",
        f"Total the numbers in {source} into {target}.",
    )


def sum_matching_rows(scene: Scene) -> str:
    items, header = scene.words(3), scene.shuffled(["item", "price", "weight"])
    columns = {"item": items * 2, "price": scene.numbers(6), "weight": scene.numbers(6)}
    rows = scene.shuffled(zip(*(columns[name] for name in header), strict=True))
    item, price = header.index("item"), header.index("price")
    source = scene.give_table(header, rows)
    target = scene.expect_that(Number(sum(row[price] for row in rows if row[item] == items[0])))
    scene.shell(
        f"head -n 3 {source}",
        f"grep {items[0]} {source} | awk -F, '{{s+=${price + 1}}} END {{print s}}' > {target}",
    )
    return f"Add up the price of the {items[0]} rows in {source}. Write just the sum to {target}."


def sum_by_group(scene: Scene) -> str:
    folder = scene.word()
    prices = dict(zip(scene.words(4), scene.numbers(4), strict=True))
    orders = scene.shuffled((item, scene.rng.randint(1, 9)) for item in [*prices] * 2)
    for start, name in enumerate(scene.names(2, "csv")):
        scene.give_table(["item", "quantity"], orders[start::2], f"{folder}/{name}")
    price_list = scene.give_json(prices)
    target = scene.expect(
        f"{item},{price * sum(count for sold, count in orders if sold == item)}"
        for item, price in sorted(prices.items())
    )
    scene.shell(f"cat {folder}/*")
    scene.look(price_list)
    scene.python(
        f"prices = json.loads(Path('{price_list}').read_text())",
        "totals = {}",
        f"for path in Path('{folder}').iterdir():",
        "    for line in path.read_text().splitlines()[1:]:",
        "        item, quantity = line.split(',')",
        "        totals[item] = totals.get(item, 0) + prices[item] * int(quantity)",
        f"Path('{target}').write_text(''.join(f'{{i}},{{totals[i]}}\\n' for i in sorted(totals)))",
    )
    return (
        f"The folder {folder} holds orders, and {price_list} the unit prices. Write each item's "
        f"revenue to {target} as `item,revenue` in whole numbers, alphabetically, with no header."
    )


def read_json_key(scene: Scene) -> str:
    values = dict(zip(scene.words(3), scene.numbers(3), strict=True))
    key = scene.rng.choice(list(values))
    source, target = scene.give_json(values), scene.expect_that(Number(values[key]))
    scene.shell(f"jq .{key} {source} > {target}")
    return scene.say(
        f"Write the value of {key} in {source} to {target}.",
        f"From {source}, save the value of the key {key} as {target}.",
        f"Create {target} with just the {key} value from {source}.",
        f"Look up {key} in {source} and put its value in {target}.",
    )


def update_nested_json(scene: Scene) -> str:
    value = {
        section: dict(zip(scene.words(2), scene.numbers(2), strict=True))
        for section in scene.words(3)
    }
    target, section = scene.give_json(value), scene.rng.choice(list(value))
    key, increase = scene.rng.choice(list(value[section])), scene.rng.randint(2, 9)
    value[section][key] += increase
    scene.expect_that(Json(value), target)
    scene.look(target)
    scene.python(
        f"data = json.loads(Path('{target}').read_text())",
        f"data['{section}']['{key}'] += {increase}",
        f"Path('{target}').write_text(json.dumps(data))",
    )
    return f"Add {increase} to the value of {key}, wherever it is nested in {target}."


def query_json_records(scene: Scene) -> str:
    folder, tag, other = scene.words(3)
    minimum, chosen = scene.rng.randint(10, 60), scene.words(4)
    rows = [(name, [other, tag][gap % 2 :], minimum + 7 * gap) for gap, name in enumerate(chosen)]
    rows += [(scene.word(), [tag], minimum - 1), (scene.word(), [other], minimum + 5)]
    records = scene.shuffled({"name": name, "tags": tags, "stock": n} for name, tags, n in rows)
    for start, name in enumerate(scene.names(2, "json")):
        scene.give_json({"items": records[start::2]}, f"{folder}/{name}")
    query, target = scene.give_json({"tag": tag, "minimum": minimum}), scene.expect(sorted(chosen))
    scene.look(query)
    scene.shell(f"cat {folder}/*")
    scene.python(
        "names = []",
        f"for path in Path('{folder}').iterdir():",
        "    for item in json.loads(path.read_text())['items']:",
        f"        if '{tag}' in item['tags'] and item['stock'] >= {minimum}:",
        "            names.append(item['name'] + '\\n')",
        f"Path('{target}').write_text(''.join(sorted(names)))",
    )
    return (
        f"Find the items in the files of the folder {folder} that have the tag in {query} and at "
        f"least its minimum stock. List their names alphabetically in {target}, one per line."
    )


FAMILIES: dict[str, Family] = {
    "columns": (column_by_position, column_by_name, join_tables),
    "aggregate": (sum_numbers, sum_matching_rows, sum_by_group),
    "json": (read_json_key, update_nested_json, query_json_records),
}
