"""Slices whose answers a program would read: JSON and tool calls."""

import json

from replay_trainer.data.standard.building import Draw, Values, kind, listed
from replay_trainer.data.standard.words import ANIMALS, CITIES, COLOURS, DAYS, FOODS, JOBS, NAMES, THINGS

_DATA = {"is_prose": False, "is_whole": True, "max_new_tokens": 48}


def _after(opening: str, value: object) -> str:
    return json.dumps(value).removeprefix(opening).lstrip()


@kind(
    r"""
    $about Give JSON with the keys $keys. => {"name":
    Extract $keys as a JSON object. $about => {"name":
    Text: $about\nReturn one line of JSON with $keys. => {"name":
    $about\nAs JSON, with only these fields: $keys. => {"name":
    Fill a JSON record ($keys) from this: $about => {"name":
    Convert to JSON using the keys $keys: $about => {"name":
    $about I need that in JSON. Keys, in order: $keys. => {"name":
    Read the note and output JSON having $keys. Note: $about => {"name":
    """,
    **_DATA,
)
def _record(draw: Draw) -> Values:
    name, city, job, age = draw.one(NAMES), draw.one(CITIES), draw.one(JOBS), draw.number(20, 79)
    records: list[tuple[str, Values]] = [
        (f"{name} is {age}.", {"age": age}),
        (f"{name}, {age}, lives in {city}.", {"city": city, "age": age}),
        (f"At {age}, {name} works in {city} as a {job}.", {"job": job, "age": age}),
    ]
    about, record = records[draw.level]
    return {"about": about, "keys": listed(["name", *record]), "answer": _after('{"name":', {"name": name, **record})}


@kind(
    r"""
    Schema: $schema\nWrite a matching JSON object for: $about => {"item":
    $about Describe it in JSON of this shape: $schema => {"item":
    Follow the schema $schema exactly. Data: $about => {"item":
    Produce JSON that fits $schema, given that: $about => {"item":
    $about\nAnswer in the form $schema. => {"item":
    Required types: $schema. Facts: $about Output the JSON. => {"item":
    Our API accepts $schema. Encode this for it: $about => {"item":
    $about Serialise this according to $schema. => {"item":
    """,
    **_DATA,
)
def _typed(draw: Draw) -> Values:
    item, count, is_sold = draw.one(THINGS), draw.number(2, 99), draw.one([True, False])
    about, key, type_name, value = draw.by_level(
        (f"The {item} costs {count}.", "price", "integer", count),
        (f"The {item} is {'' if is_sold else 'not '}sold.", "sold", "boolean", is_sold),
        (f"The {item} is on shelf {count}.", "shelves", "[integer]", [count]),
    )
    schema = f'{{"item": string, "{key}": {type_name}}}'
    return {"about": about, "schema": schema, "answer": _after('{"item":', {"item": item, key: value})}


@kind(
    r"""
    Make a JSON array of $which: $words. => ["
    Words: $words. Put $which in a JSON list. => ["
    From $words, return $which as a JSON array of strings. => ["
    Output a JSON list holding $which. The words are $words. => ["
    $words\nGive $which as a JSON array. => ["
    I have $words. Encode $which as a list in JSON. => ["
    JSON array, please, of $which: $words => ["
    Take $words, and write $which in JSON array syntax. => ["
    """,
    **_DATA,
)
def _array(draw: Draw) -> Values:
    words = draw.some(THINGS + ANIMALS, draw.by_level(3, 4, 3))
    which, kept = draw.by_level(
        ("all the words", words), ("the first two words", words[:2]), ("the words in reverse", words[::-1])
    )
    return {"words": listed(words), "which": which, "answer": _after('["', kept)}


@kind(
    r"""
    In $data, $change. Show the new JSON. => {"id":
    Edit this JSON: $data. Please $change. => {"id":
    $data\nNow $change, and print the result. => {"id":
    Given the object $data, $change. => {"id":
    Update $data as follows: $change. => {"id":
    Here is a record: $data. Return it after you $change. => {"id":
    JSON: $data\nTask: $change. => {"id":
    Can you $change in $data? Reply in JSON. => {"id":
    """,
    **_DATA,
)
def _edit(draw: Draw) -> Values:
    (old, new), size = draw.some(COLOURS, 2), draw.number(2, 9)
    data = {"id": draw.number(1, 99), "color": old, "size": size}
    change, edited = draw.by_level(
        (f"set color to {new}", data | {"color": new}),
        ("remove color", {"id": data["id"], "size": size}),
        ("double the size", data | {"size": 2 * size}),
    )
    return {"data": json.dumps(data), "change": change, "answer": _after('{"id":', edited)}


@kind(
    r"""
    In $data, what is $path? => The value is
    Look up $path in $data. => It is
    JSON: $data\nRead the field $path. => That field holds
    $data\nWhich number is stored at $path? => The number is
    Given $data, evaluate $path. => It evaluates to
    Find $path within this JSON: $data => The result is
    What does $path hold here? $data => It holds
    Parse $data and report $path. => The answer is
    """
)
def _look_up(draw: Draw) -> Values:
    (a, b), numbers = draw.some(THINGS, 2), draw.some(range(10, 100), 4)
    data, paths = draw.by_level(
        ({a: numbers[0], b: numbers[1]}, [a, b]),
        ({a: {"x": numbers[0], "y": numbers[1]}, b: {"x": numbers[2]}}, [f"{a}.x", f"{a}.y", f"{b}.x"]),
        ({a: numbers[:2], b: numbers[2:]}, [f"{a}[0]", f"{a}[1]", f"{b}[0]", f"{b}[1]"]),
    )
    at = draw.number(0, len(paths) - 1)
    wrong = [number for number in numbers if number != numbers[at]]
    return {"data": json.dumps(data), "path": paths[at], "answer": numbers[at], "wrong": wrong}


JSON = [_record, _typed, _array, _edit, _look_up]


def _call(draw: Draw) -> tuple[str, str, str, Values]:
    """The tools on offer, a request, and the right tool with its arguments."""
    (city, other), name, day = draw.some(CITIES, 2), draw.one(NAMES), draw.one(DAYS)
    food, thing, count = draw.one(FOODS), draw.one(THINGS), draw.number(2, 59)
    simple: list[tuple[str, Values, str]] = [
        ("get_weather", {"city": city}, f"Is it raining in {city}?"),
        ("set_timer", {"minutes": count}, f"Wake me in {count} minutes."),
        ("phone", {"person": name}, f"Ring {name} for me."),
        ("find_recipe", {"dish": food}, f"How do I cook {food}?"),
        ("get_price", {"item": thing}, f"How much is a {thing}?"),
        ("get_time", {"city": city}, f"What hour is it in {city}?"),
    ]
    double: list[tuple[str, Values, str]] = [
        ("book_flight", {"origin": city, "target": other}, f"Get me to {other} from {city} by air."),
        ("buy", {"item": thing, "count": count}, f"Order the {thing}, {count} of them."),
        ("add_meeting", {"person": name, "day": day}, f"On {day} I am seeing {name}."),
        ("book_hotel", {"city": city, "nights": count}, f"I need a room for {count} nights in {city}."),
    ]
    right = draw.one(draw.by_level(simple, simple, double))
    offered = [right, *draw.some([tool for tool in simple + double if tool is not right], draw.by_level(1, 2, 2))]
    tools = listed([f"{tool}({listed(list(arguments))})" for tool, arguments, _ in draw.some(offered, len(offered))])
    return tools, right[2], right[0], right[1]


@kind(
    r"""
    Call a tool as {"name": ..., "arguments": {...}}. Tools: $tools.\n$request => {"name": "
    Reply only with {"name": ..., "arguments": {...}}. Functions: $tools.\n$request => {"name": "
    Answer with a JSON call that has "name" and "arguments". You have $tools.\nUser: $request => {"name": "
    Emit a JSON function call with keys "name" and "arguments". Available: $tools.\nRequest: $request => {"name": "
    Format: {"name": tool, "arguments": {key: value}}. Choose from $tools.\n$request => {"name": "
    Use the shape {"name": function, "arguments": {key: value}}. Options: $tools.\n$request => {"name": "
    You act through JSON of the form {"name": "f", "arguments": {"x": 1}}. Actions: $tools.\n$request => {"name": "
    Calls look like {"name": "g", "arguments": {"y": 2}}. You may use $tools.\n$request => {"name": "
    Write the tool call as JSON, "name" first and then "arguments". APIs: $tools.\nTask: $request => {"name": "
    Respond in JSON, giving "name" and an "arguments" object. Toolbox: $tools.\nMessage: $request => {"name": "
    Route the request as {"name": ..., "arguments": {...}}. Handlers: $tools.\nIt says: $request => {"name": "
    Dispatch with {"name": ..., "arguments": {...}}. Endpoints: $tools.\nInput: $request => {"name": "
    """,
    **_DATA,
)
def _json_call(draw: Draw) -> Values:
    tools, request, name, arguments = _call(draw)
    return {"tools": tools, "request": request, "answer": _after('{"name": "', {"name": name, "arguments": arguments})}


@kind(
    r"""
    Call one function, like f(x="a", y=1). Functions: $tools.\n$request => Call: `
    Write one call with keyword arguments, as in g(key="text"). Tools: $tools.\n$request => The call is `
    Answer with a Python call such as tool(name="value"). You can use $tools.\nUser: $request => `
    Give the call alone, in the style do(what="this", n=2). Choices: $tools.\nRequest: $request => `
    You control a device by calls like act(arg="word"). It has $tools.\n$request => I will run `
    Commands are written cmd(field="text"). Known commands: $tools.\n$request => Running `
    Turn the message into a call, for example h(a="b"). Library: $tools.\nMessage: $request => Code: `
    Translate to a function call with named arguments, like k(p="q"). API: $tools.\nText: $request => Result: `
    Pick a tool and fill in its keywords, as in t(u="v"). Tools are $tools.\n$request => Action: `
    Use a function, in the form fn(param="value"). There are $tools.\n$request => Next step: `
    """,
    is_prose=False,
    max_new_tokens=32,
)
def _python_call(draw: Draw) -> Values:
    tools, request, name, arguments = _call(draw)
    call = f"{name}({listed([f'{key}={json.dumps(value)}' for key, value in arguments.items()])})"
    return {"tools": tools, "request": request, "answer": (call, call.replace('"', "'"))}


@kind(
    r"""
    Which tool fits the request? Tools: $tools.\nRequest: $request => The right tool is `
    Name the function to use. Functions: $tools.\nUser: $request => Use `
    Choose one of $tools for this: $request => I choose `
    You have $tools. Someone says: $request Which do you call? => I call `
    Select the API for the message. APIs: $tools.\nMessage: $request => Selected: `
    Decide which action applies. Actions: $tools.\nInput: $request => The action is `
    "$request" Which of $tools handles that? => That is handled by `
    Match "$request" to one of these: $tools. => It matches `
    """,
    is_prose=False,
)
def _choice(draw: Draw) -> Values:
    tools, request, name, _ = _call(draw)
    wrong = [tool.partition("(")[0] for tool in tools.split("), ") if not tool.startswith(f"{name}(")]
    return {"tools": tools, "request": request, "answer": name, "wrong": wrong}


@kind(
    r"""
    The weather tool returned $result. What is the $field in $city? => The $field there is
    Tool output: $result\nTell the user the $field for $city. => For $city, the $field is
    You called get_weather and got $result. Report $city's $field. => $city's $field is
    Function result: $result\nThe user asked about the $field in $city. => In $city the $field is
    Use this API response to give the $field in $city: $result => It shows a $field of
    Observation: $result\nQuestion: what $field does $city have? => It has a $field of
    <result>$result</result> Now state the $field at $city. => At $city, the $field reads
    A lookup gave $result. How high is the $field in $city? => The $field stands at
    Response from the service: $result. I only want $city's $field. => That $field is
    After the call we have $result. Which $field was measured in $city? => The measured $field was
    """
)
def _result(draw: Draw) -> Values:
    cities, fields = draw.some(CITIES, draw.by_level(1, 2, 3)), ["temperature", "humidity"]
    numbers = draw.some(range(10, 45), 2 * len(cities))
    result = {city: dict(zip(fields, numbers[2 * at :], strict=False)) for at, city in enumerate(cities)}
    city, field = draw.one(cities), draw.one(fields)
    wrong = [number for number in numbers if number != result[city][field]]
    return {"result": json.dumps(result), "city": city, "field": field, "answer": result[city][field], "wrong": wrong}


TOOLS = [_json_call, _python_call, _choice, _result]
