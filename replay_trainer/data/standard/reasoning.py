"""Slices of arithmetic and of short reasoning."""

from itertools import pairwise

from replay_trainer.data.standard.building import Draw, Values, kind, listed
from replay_trainer.data.standard.words import ANIMALS, COLOURS, DAYS, MONTHS, NAMES, PLACES, THINGS


@kind(
    r"""
    What is $a + $b? => $a + $b =
    Add $a and $b. => The sum is $a + $b =
    Work out $a plus $b. => $a plus $b is
    Find the sum of $a and $b. => $a + $b equals
    $name has $a ${thing}s and buys $b more. How many now? => $name now has
    There are $a ${thing}s in one box and $b in another. How many in all? => In all there are
    Increase $a by $b. => That gives $a + $b =
    What do you get when $b is added to $a? => You get $a + $b =
    """
)
def _sum(draw: Draw) -> Values:
    a, b = (draw.number(*draw.by_level((1, 9), (10, 50), (101, 899))) for _ in range(2))
    return {"a": a, "b": b, "answer": a + b} | _story(a + b)


def _story(number: int) -> Values:
    """Not drawn, so that two questions with the same numbers count as the same."""
    return {"name": NAMES[number % len(NAMES)], "thing": THINGS[number % 12]}


@kind(
    r"""
    What is $a - $b? => $a - $b =
    Subtract $b from $a. => The difference is $a - $b =
    Calculate $a minus $b. => $a minus $b is
    Take $b away from $a. => That leaves $a - $b =
    $name had $a ${thing}s and lost $b. How many are left? => $name has
    A shop has $a ${thing}s and sells $b. How many remain? => The number that remain is
    How much larger is $a than $b? => It is larger by $a - $b =
    Decrease $a by $b. => $a - $b equals
    """
)
def _difference(draw: Draw) -> Values:
    b, rest = (draw.number(*draw.by_level((1, 10), (11, 49), (101, 499))) for _ in range(2))
    return {"a": b + rest, "b": b, "answer": rest} | _story(rest)


@kind(
    r"""
    What is $a * $b? => $a * $b =
    Multiply $a by $b. => The product is $a * $b =
    Compute $a times $b. => $a times $b is
    Give the product of $a and $b. => $a x $b =
    $name has $a bags with $b ${thing}s in each. How many ${thing}s is that? => That is
    One $thing costs $a dollars. What do $b cost? => In dollars, they cost
    A grid has $a rows and $b columns. How many cells has it? => The number of cells is $a x $b =
    A room is $a by $b metres. What is its area? => Its area is $a x $b =
    """
)
def _product(draw: Draw) -> Values:
    a, b = draw.number(*draw.by_level((2, 9), (10, 19), (21, 99))), draw.number(2, 9)
    return {"a": a, "b": b, "answer": a * b} | _story(a * b)


@kind(
    r"""
    What is $a / $b? => $a / $b =
    Divide $a by $b. => The quotient is $a / $b =
    How many times does $b go into $a? => That is $a / $b =
    Evaluate $a divided by $b. => $a divided by $b is
    $b friends share $a ${thing}s equally. How many does each get? => Each gets
    $name packs $a ${thing}s, $b to a box. How many boxes are needed? => $name needs
    Solve for x: $b * x = $a. => x =
    Which number times $b makes $a? => The number is
    """
)
def _quotient(draw: Draw) -> Values:
    times, b = draw.number(*draw.by_level((2, 9), (10, 19), (21, 60))), draw.number(2, 9)
    return {"a": times * b, "b": b, "answer": times} | _story(times)


@kind(
    r"""
    Continue the sequence: $run => $run,
    What comes next after $run? => The next number is
    Give the next term of $run. => The next term is
    Extend this pattern by one number: $run => It goes $run,
    Fill in the blank: $run, __ => The blank is
    A counter shows $run. What does it show next? => Next it shows
    Keep counting: $run => Counting on: $run,
    Which number follows $run? => It is followed by
    """
)
def _sequence(draw: Draw) -> Values:
    first, step = draw.number(1, 40), draw.one(draw.by_level([1, 2, 10], [3, 4, 5], [7, 9, 12, 13]))
    return {"run": listed(range(first, first + 4 * step, step)), "answer": first + 4 * step}


MATH = [_sum, _difference, _product, _quotient, _sequence]


_PETS = "dog cat rabbit tiger goat parrot turtle duck".split()


def _among(answer: object, options: list) -> Values:
    return {"answer": answer, "wrong": [option for option in options if option != answer]}


@kind(
    r"""
    $facts Who is the $most? => The $most is
    $facts Name the $most person. => The $most person is
    Given that: $facts Which of them is $most? => Of them, the $most is
    Think about this. $facts Who must be $most? => The one who is $most is
    Puzzle: $facts Find the $most. => The $most one is
    $facts\nQuestion: who comes out $most? => Answer:
    Here are some clues. $facts Tell me who is $most. => It is
    From these facts, pick the $most: $facts => I pick
    """
)
def _order(draw: Draw) -> Values:
    people = draw.some(NAMES, draw.by_level(2, 3, 4))
    more, *ends = draw.one(
        [("taller", "tallest", "shortest"), ("older", "oldest", "youngest"), ("faster", "fastest", "slowest")]
    )
    facts, end = [f"{a} is {more} than {b}." for a, b in pairwise(people)], draw.number(0, 1)
    return {"facts": " ".join(draw.some(facts, len(facts))), "most": ends[end]} | _among(people[-end], people)


@kind(
    r"""
    $story Where is the $thing now? => The $thing is in the
    $story Where did the $thing end up? => It ended up in the
    Read this: $story In which place is the $thing? => It is in the
    $story Where should I look for the $thing? => Look in the
    Follow the story. $story Say where the $thing is. => Now it is in the
    $story\nLocate the $thing. => You will find it in the
    Events: $story Which room has the $thing at the end? => At the end it is in the
    $story After all that, where does the $thing lie? => It lies in the
    """
)
def _tracking(draw: Draw) -> Values:
    name, (thing, other), places = draw.one(NAMES), draw.some(THINGS, 2), draw.some(PLACES, 3)
    story, place = draw.by_level(
        (f"The {thing} was in the {places[0]}. {name} moved it to the {places[1]}.", places[1]),
        (f"{name} took the {thing} to the {places[0]}, left it there, and went to the {places[1]}.", places[0]),
        (f"The {thing} was in the {places[0]} and the {other} in the {places[1]}. {name} swapped them.", places[1]),
    )
    return {"story": story, "thing": thing} | _among(place, places)


@kind(
    r"""
    $rules What color is $name? => $name is
    $rules Deduce the color of $name. => The color of $name is
    Suppose this: $rules Which color must $name be? => $name must be
    Use only these rules. $rules Give $name's color. => $name's color is
    In a made-up world: $rules So what color has $name? => So $name is
    $rules\nWhat follows about the color of $name? => It follows that $name is
    Logic time. $rules State the color that $name has. => That color is
    Premises: $rules Conclude what color $name is. => Therefore $name is
    """
)
def _syllogism(draw: Draw) -> Values:
    name, (a, b), colours = draw.one(NAMES), draw.some(_PETS, 2), draw.some(COLOURS, 2)
    rules = [f"All {a}s are {colours[0]}.", f"All {b}s are {colours[1]}."]
    facts = draw.by_level(
        f"{name} is a {a}.", f"{name} is a {a}, not a {b}.", f"{name} is a {b} or a {a}, but is no {b}."
    )
    return {"rules": " ".join([*draw.some(rules, 2), facts]), "name": name} | _among(colours[0], colours)


@kind(
    r"""
    Which $unit is $gap $start? => It is
    Name the $unit that comes $gap $start. => That $unit is
    Tell me the $unit $gap $start. => The $unit $gap $start is
    On a calendar, what $unit falls $gap $start? => That would be
    My trip is $gap $start. In which $unit is it? => The $unit of your trip is
    A bill is due $gap $start. Which $unit is that? => The $unit it is due is
    Count along: what is the $unit $gap $start? => Counting along, it is
    If we meet $gap $start, what $unit do we meet? => The $unit we meet is
    """
)
def _calendar(draw: Draw) -> Values:
    unit, names = draw.one([("day", DAYS), ("month", MONTHS)])
    at, step = draw.number(0, len(names) - 1), draw.one(draw.by_level([1, -1], [2, -2], [3, -3, 4]))
    count = ["one", "two", "three", "four"][abs(step) - 1]
    gap = f"{count} {unit}{'s' * (abs(step) > 1)} {'after' if step > 0 else 'before'}"
    return {"unit": unit, "gap": gap, "start": names[at], "answer": names[(at + step) % len(names)]}


@kind(
    r"""
    Which is not $group: $words? => The one that is not $group is the
    Of $words, one is not $group. Which? => It is the
    Find the word that is not $group: $words. => The word is "
    $words. All but one are $group. Name the exception. => The exception is the
    Spot the odd one out, which is not $group: $words => The odd one out is "
    Here is a list: $words. Which entry fails to be $group? => That entry is "
    Remove whatever is not $group from $words. What did you remove? => I removed the
    Among $words, what would you not call $group? => I would not call the
    """
)
def _odd_one(draw: Draw) -> Values:
    group, members, others = draw.one([("an animal", ANIMALS, THINGS), ("a color", COLOURS, THINGS + ANIMALS)])
    words = [draw.one(others), *draw.some(members, draw.by_level(1, 2, 4))]
    return {"group": group, "words": listed(draw.some(words, len(words)))} | _among(words[0], words)


REASONING = [_order, _tracking, _syllogism, _calendar, _odd_one]
