"""The slice of short Python and SQL."""

from replay_trainer.data.standard.building import Draw, Values, kind
from replay_trainer.data.standard.words import THINGS

_VARIABLES = ["x", "y", "n", "k", "a", "b", "m", "t"]


@kind(
    r"""
    What does this Python print?\n$code => It prints
    $code\nGive the output of that program. => The output is
    Run this in your head:\n$code => The printed value is
    Predict the result:\n$code => The result is
    I ran\n$code\nWhat number did I see? => You saw
    Trace the Python code.\n$code\nWhat is shown? => It shows
    Python:\n$code\nOutput? => Output:
    Which value reaches the console?\n$code => The console shows
    Evaluate this snippet:\n$code => It outputs
    If the following is executed, what appears?\n$code => What appears is
    """
)
def _output(draw: Draw) -> Values:
    (u, v), (a, b, c), word = draw.some(_VARIABLES, 2), draw.some(range(1, 10), 3), draw.one(THINGS)
    programs = draw.by_level(
        [(f"{u} = {a}\n{v} = {b}\nprint({v})", b), (f"{u} = {a}\nprint({u} + {b})", a + b)],
        [(f"print(max({[a, b, c]}))", max(a, b, c)), (f"{u} = {[a, b, c]}\nprint({u}[1])", b)],
        [(f'{u} = "{word}"\nprint(len({u}))', len(word)), (f"{u} = {a}\n{u} *= 2\nprint({u} + {b})", 2 * a + b)],
    )
    return dict(zip(("code", "answer"), draw.one(programs), strict=True))


@kind(
    r"""
    Write a one-line Python function f($u) that returns $what. => def f($u):\n    return
    In Python, define g($u) to give $what. => def g($u):\n    return
    I need a function h($u) whose result is $what. => def h($u):\n    return
    Implement calc($u) in Python. It should return $what. => def calc($u):\n    return
    Write a Python lambda of $u that computes $what. => lambda $u:
    Give a lambda taking $u and yielding $what. => fn = lambda $u:
    Set result to $what, in Python. => result =
    Assign $what to the Python variable out. => out =
    Which Python expression is $what? => The expression is `
    Express $what as Python code. => In Python that is `
    """,
    is_prose=False,
    max_new_tokens=32,
)
def _expression(draw: Draw) -> Values:
    u, n = draw.one(_VARIABLES), draw.number(2, 9)
    tasks: list[list[tuple[str, ...]]] = [
        [(f"{u} plus {n}", f"{u} + {n}", f"{n} + {u}"), (f"{u} minus {n}", f"{u} - {n}")],
        [(f"the first {n} items of the list {u}", f"{u}[:{n}]", f"{u}[0:{n}]"), (f"{u} modulo {n}", f"{u} % {n}")],
        [
            (f"the last {n} items of the list {u}", f"{u}[-{n}:]"),
            (f"{n} less than the length of {u}", f"len({u}) - {n}"),
        ],
    ]
    what, *answers = draw.one(tasks[draw.level])
    return {"u": u, "what": what, "answer": answers}


@kind(
    r"""
    Write SQL for $what. => SELECT
    Give a SQL query that finds $what. => SELECT
    In SQL, how do I get $what? => SELECT
    I need $what. Write the query. => SELECT
    Translate to SQL: $what. => SELECT
    One line of SQL, please, returning $what. => SELECT
    Query the database for $what. => SELECT
    Which SELECT statement gives $what? => SELECT
    Show the SQL that fetches $what. => SELECT
    Compose a simple query listing $what. => SELECT
    """,
    is_prose=False,
    max_new_tokens=32,
)
def _query(draw: Draw) -> Values:
    rows = draw.one(["users", "orders", "books", "cars", "shops", "games", "pets"])
    (column, other), n = draw.some(["price", "age", "size", "score", "weight", "rank"], 2), draw.number(2, 99)
    what, query = draw.by_level(
        (f"the column {column} of the table {rows}", f"{column} FROM {rows}"),
        (f"all columns of {rows} whose {column} is over {n}", f"* FROM {rows} WHERE {column} > {n}"),
        (f"the {other} of {rows} whose {column} is at most {n}", f"{other} FROM {rows} WHERE {column} <= {n}"),
    )
    layouts = query, query.replace(" FROM", "\nFROM").replace(" WHERE", "\nWHERE")
    return {"what": what, "answer": layouts}


@kind(
    r"""
    In Python, $task. => $start
    Write one Python statement to $task. => $start
    How do I $task in Python? => Use `$start
    Show the Python line that will $task. => Write `$start
    Python question: $task. => The line is `$start
    Using a built-in method, $task. => Do this: `$start
    My script has to $task. What is the code? => It is `$start
    Give just the code to $task. => Code: `$start
    Which method call would $task? => You want `$start
    Help me $task with Python. => Try `$start
    """,
    is_prose=False,
    max_new_tokens=32,
)
def _method(draw: Draw) -> Values:
    u, n = draw.one(THINGS), draw.number(2, 9)
    task, call = draw.one(
        draw.by_level(
            [(f"add {n} to the end of the list {u}", f"append({n})"), (f"make the string {u} upper case", "upper()")],
            [(f"delete the value {n} from the list {u}", f"remove({n})"), (f"put {n} in the set {u}", f"add({n})")],
            [
                (f"put {n} at the front of the list {u}", f"insert(0, {n})"),
                (f"find the position of {n} in the list {u}", f"index({n})"),
            ],
        )
    )
    return {"task": task, "start": f"{u}.", "answer": call}


CODE = [_output, _expression, _query, _method]
