"""Slices whose answers stand earlier in the prompt, or earlier in the conversation."""

from replay_trainer.data.standard.building import Draw, Values, kind, listed
from replay_trainer.data.standard.words import ANIMALS, CITIES, COLOURS, FOODS, JOBS, NAMES, THINGS


def _one_of(draw: Draw, keys: list[str], values: list) -> Values:
    at = draw.number(0, len(keys) - 1)
    return {"key": keys[at], "answer": values[at], "wrong": values[:at] + values[at + 1 :]}


@kind(
    r"""
    $entries\nWhat is the code for the $key? => The code is
    Codes: $entries\nFind the one for the $key. => It is
    Look up the $key in this list: $entries => Its code is
    Inventory: $entries\nWhich code goes with the $key? => That would be
    From $entries, copy the code of the $key. => Here it is:
    I need the $key's code. The register says $entries. => You need
    $entries\nGive me only the entry for $key. => The entry reads
    Search for "$key" and report its value: $entries => The value is
    Labels: $entries. How is the $key labelled? => It is labelled
    Using the table $entries, identify the $key. => Its identifier is
    """
)
def _codes(draw: Draw) -> Values:
    keys = draw.some(THINGS, draw.by_level(2, 3, 5))
    codes = [draw.code(4) for _ in keys]
    return {"entries": listed([f"{key}: {code}" for key, code in zip(keys, codes, strict=True)])} | _one_of(
        draw, keys, codes
    )


@kind(
    r"""
    $text Who is the $key? => The $key is
    $text Which person works as a $key? => That is
    Passage: $text\nName the $key. => The name is
    Read and answer. $text Who has a job as a $key? => It is
    $text I am looking for a $key. Whom should I ask? => You should ask
    According to the text, who is a $key? Text: $text => According to the text, it is
    $text\nWho earns a living as a $key? => That person is
    Notes: $text One of them is a $key. Which? => The one you mean is
    Staff list. $text Tell me the $key's name. => The $key's name is
    $text If I hire the $key, whom do I hire? => You hire
    """
)
def _people(draw: Draw) -> Values:
    count = draw.by_level(2, 3, 4)
    names, jobs, cities = (draw.some(pool, count) for pool in (NAMES, JOBS, CITIES))
    text = " ".join(f"{name} is a {job} in {city}." for name, job, city in zip(names, jobs, cities, strict=True))
    return {"text": text} | _one_of(draw, jobs, names)


@kind(
    r"""
    In the list $words, which word is $where? => That word is "
    $words\nGive the word that is $where. => The word is "
    Here are some words: $words. Which one stands $where? => It is "
    Copy the item that comes $where: $words => The item is "
    Sequence: $words. What is $where? => The answer is "
    Look at $words, and tell me the entry $where. => The entry is "
    Which of these was written $where? $words => That was "
    My list reads $words. Remind me what I put $where. => You put "
    Pick out what appears $where in: $words => I pick "
    Scan $words. Report the word found $where. => I found "
    """
)
def _position(draw: Draw) -> Values:
    words, at = draw.some(THINGS + ANIMALS, draw.by_level(4, 5, 6)), draw.number(1, 3)
    where, answer = draw.by_level(
        draw.one([("first", words[0]), ("last", words[-1])]),
        (f'right after "{words[at]}"', words[(at + 1) % len(words)]),
        (f'right before "{words[at]}"', words[at - 1]),
    )
    return {
        "words": listed(words),
        "where": where,
        "answer": answer,
        "wrong": [w for w in words if w not in (answer, words[at])],
    }


@kind(
    r"""
    $text What is the $key number? => The $key number is
    $text Copy out the $key number. => It is
    Message: $text\nExtract the number of the $key. => The number is
    Find the $key number in this note: $text => I found
    $text Which number belongs to the $key? => That number is
    An email says: "$text" I need the $key number. => You need
    Quote the $key's number exactly. $text => Exactly as given, it is
    $text\nRead the $key number back to me. => Reading it back:
    From the following, pull the $key number: $text => The one you want is
    Record: $text Under which number is the $key? => It is under
    """
)
def _numbers(draw: Draw) -> Values:
    keys = draw.some(["order", "invoice", "room", "ticket", "account", "parcel"], draw.by_level(2, 2, 3))
    digits = draw.by_level(3, 5, 7)
    numbers = [draw.number(10 ** (digits - 1), 10**digits - 1) for _ in keys]
    verbs = draw.some(["is ready", "was changed", "is on hold", "was checked"], len(keys))
    text = " ".join(f"{key.title()} {number} {verb}." for key, number, verb in zip(keys, numbers, verbs, strict=True))
    return {"text": text} | _one_of(draw, keys, numbers)


CONTEXT = [_codes, _people, _position, _numbers]


@kind(
    r"""
    $first // Noted. // $second // Okay. // What is my $key? => Your $key is
    $first // Got it. // $second // Thanks. // Remind me of my $key. => It is
    Hello. $first // Hi there! // $second // I see. // Do you remember my $key? => Yes, it is
    Hi! $first // Nice to know. // $second // Good. // Tell me my $key again. => You said it is
    Remember this. $first // I will. // $second // Sure. // Which $key did I mention? => You mentioned
    Keep this in mind. $first // Done. // $second // Right. // Now, my $key? => That is
    $first // Interesting! // $second // Lovely. // Were you listening? Say my $key. => I was. It is
    $first // Thank you. // $second // Understood. // What did I give as my $key? => You gave
    For my profile: $first // Saved. // $second // Saved too. // Read out my $key. => The profile says
    Take a note. $first // Ready for more. // $second // Written down. // Check my $key. => My note says
    """
)
def _memory(draw: Draw) -> Values:
    pools = {"name": NAMES, "home town": CITIES, "favorite color": COLOURS, "favorite food": FOODS}
    key, other = draw.some(list(pools), 2)
    mine, theirs = draw.some(pools[key], 2)
    second = draw.by_level(
        f"My {other} is {draw.one(pools[other])}.",
        f"My friend's {key} is {theirs}.",
        f"People often think my {key} is {theirs}.",
    )
    return {"first": f"My {key} is {mine}.", "second": second, "key": key, "answer": mine, "wrong": [theirs]}


@kind(
    r"""
    Book a trip to $old. // Booked for $old. // $change Where am I going? => You are going to
    Send the parcel to $old. // It will go to $old. // $change Where will it go? => It will go to
    We meet in $old. // $old it is. // $change Where do we meet? => We meet in
    Set my city to $old. // Your city is $old. // $change Which city is set? => The city is
    Find hotels in $old. // Searching $old. // $change Where are you searching? => I am searching in
    The concert is in $old. // Noted: $old. // $change Where is the concert? => The concert is in
    I plan to move to $old. // $old sounds nice. // $change What is my destination? => Your destination is
    Show the news for $old. // Here is $old. // $change Which place did I settle on? => You settled on
    Open an office in $old. // Planning for $old. // $change Confirm the location. => The location is
    Route the train to $old. // Heading to $old. // $change Where does it end up? => It ends up in
    """
)
def _correction(draw: Draw) -> Values:
    old, new, other = draw.some(CITIES, 3)
    change, answer = draw.by_level(
        (f"Sorry, make that {new}.", new),
        (f"Change it to {new}, not {other}.", new),
        (f"I thought of {new}, but keep it as it is.", old),
    )
    return {"old": old, "change": change, "answer": answer, "wrong": [c for c in (old, new, other) if c != answer]}


@kind(
    r"""
    Think of $a. // Okay, $a. // Now $step. What do you have? => I have
    Start with the number $a. // Starting at $a. // Next, $step. => That makes
    My score is $a. // Your score is $a. // Please $step. What is it now? => It is now
    Store $a. // Stored. // Take it and $step. => The result is
    The total so far is $a. // Right. // Then $step. New total? => The new total is
    Let n be $a. // n is $a. // Now $step, and tell me n. => n is
    Write down $a. // I wrote $a. // Good, $step. => That gives
    We are at $a. // Yes, at $a. // From there, $step. Where are we? => We are at
    Put $a on the display. // It shows $a. // Go on and $step. => Now it shows
    Begin from $a. // Ready. // I want you to $step. => I get
    """
)
def _follow_up(draw: Draw) -> Values:
    a, b = draw.number(5, 30), draw.number(2, 4)
    step, answer = draw.by_level(
        draw.one([("add 1", a + 1), ("add 10", a + 10)]),
        draw.one([("double it", 2 * a), (f"subtract {b}", a - b)]),
        (f"double it and add {b}", 2 * a + b),
    )
    return {"a": a, "step": step, "answer": answer}


@kind(
    r"""
    Name some animals. // $words. // Which did you name $place? => I named the
    List a few animals. // $words. // What was the $place one? => It was the
    Suggest pets for a story. // $words. // I like the $place. Which is that? => That is the
    Give me mascot ideas. // $words. // Repeat only the $place idea. => The idea was the
    What might I draw? // $words. // I will take your $place suggestion. What is it? => It is the
    Which creatures are in the book? // $words. // Say the $place again. => Again, the
    Offer some logo animals. // $words. // Go with the $place. Name it. => We go with the
    What did we see today? // $words. // Which came $place in your answer? => That was the
    Brainstorm toy shapes. // $words. // Pick the $place of those. => I pick the
    Any costume ideas? // $words. // Tell me the $place option once more. => The option was the
    """
)
def _own_words(draw: Draw) -> Values:
    words = draw.some(ANIMALS, 4)
    place, at = draw.by_level(("first", 0), ("last", 3), draw.one([("second", 1), ("third", 2)]))
    return {"words": listed(words).capitalize(), "place": place, "answer": words.pop(at), "wrong": words}


TURNS = [_memory, _correction, _follow_up, _own_words]
