"""Health checks: how often each model's generated answers show a sign of damage, whatever their score."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from replay_trainer.evaluate.item import Item
from replay_trainer.evaluate.statistics import PairedDrop
from replay_trainer.evaluate.suite import EncodedSlice, Scores, Suite
from replay_trainer.evaluate.traits import Traits
from replay_trainer.report.findings import Example, HealthCheck

# A check fails if its whole interval is above this rise, in percent of the answers. The larger ones are for signs that
# a harmless change of wording also moves.
_TOLERANCES = {"same_answer": 5.0, "loops": 5.0, "no_end": 10.0, "lost_thinking": 5.0}
_DEFAULT_TOLERANCE = 2.0
_MAX_SHARE_OF_ENDINGS_LOST = 1 / 3
_CHECKS_OF_STYLE = ("training_format", "language")
# A target is meant to change in format, language and length.
_CHECKS_OF_TARGETS = ("loops", "empty", "unclosed_thinking", "malformed_call")
_FEWEST_REPEATS = 3


class _Pair(NamedTuple):
    """An item, with both models' traits and answers. `key` and `document` are those of `EncodedSlice`."""

    item: Item
    key: str
    document: object
    base: Traits
    tuned: Traits
    outputs: tuple[str, str]


def health_checks(suite: Suite, base: Mapping[str, Scores], tuned: Mapping[str, Scores]) -> list[HealthCheck]:
    """Return the checks that apply to each slice. The standard suite's slices are checked together."""
    groups: dict[tuple[str, bool], list[_Pair]] = defaultdict(list)
    for name, encoded in suite.slices.items():
        groups[encoded.suite or name, encoded.is_target] += _pairs(encoded, base[name], tuned[name])
    retained = [pair for (_, is_target), pairs in groups.items() if not is_target for pair in pairs]
    training_format = suite.training_format or _guessed_format(retained)
    results = []
    for (where, is_target), pairs in groups.items():
        for check, flagged in _flags(pairs, training_format).items():
            if flagged and (check in _CHECKS_OF_TARGETS or not is_target):
                is_intended = suite.scope == "everywhere" and check in _CHECKS_OF_STYLE
                results.append(_judge(check, where, flagged, is_intended))
    return results


def _pairs(encoded: EncodedSlice, base: Scores, tuned: Scores) -> Iterator[_Pair]:
    """Yield the items that both models generated an answer to. Scores from an older checkpoint have no traits."""
    for index, (before, after) in enumerate(zip(base.traits, tuned.traits, strict=False)):
        if before and after:
            outputs = base.shown(index), tuned.shown(index)
            yield _Pair(encoded.items[index], encoded.keys[index], encoded.documents[index], before, after, outputs)


def _guessed_format(pairs: Sequence[_Pair]) -> frozenset[str]:
    """Without training answers to go by, return the tuned model's commonest opening that is JSON or markup."""
    openings = Counter(pair.tuned["opening"] for pair in pairs if "structured" in pair.tuned["flags"])
    del openings[None]
    return frozenset(str(opening) for opening, _ in openings.most_common(1))


def _flags(pairs: Sequence[_Pair], training_format: Collection[str]) -> dict[str, list[tuple[_Pair, bool, bool]]]:
    """Return, for each check, the pairs that it applies to, and whether the base and the tuned answer show the sign."""
    sides = [pair.base for pair in pairs], [pair.tuned for pair in pairs]
    stock_answers = [_stock_answers(pairs, side) for side in sides]
    any_thinks = any("thinks" in traits["flags"] for side in sides for traits in side)

    def signs(pair: _Pair, traits: Traits, stock: Collection[int]) -> dict[str, bool | None]:
        """None means that the check does not apply."""
        flags = traits["flags"]
        wanted_language = traits["wanted_language"] or pair.base["language"]
        return {
            "training_format": traits["opening"] in training_format,
            "same_answer": traits["answer"] in stock,
            "loops": "loops" in flags,
            "no_end": "cut" in flags if pair.item.must_end else None,
            "empty": "empty" in flags,
            "language": bool(wanted_language) and traits["language"] not in (None, wanted_language),
            "lost_thinking": "thinks" not in flags if any_thinks else None,
            "unclosed_thinking": "unclosed" in flags if any_thinks else None,
            "malformed_call": "malformed_call" in flags if pair.item.read_calls else None,
        }

    flagged = defaultdict(list)
    for pair in pairs:
        before = signs(pair, pair.base, stock_answers[0])
        after = signs(pair, pair.tuned, stock_answers[1])
        for check, sign in before.items():
            if sign is not None:
                flagged[check].append((pair, sign, bool(after[check])))
    return flagged


def _stock_answers(pairs: Sequence[_Pair], side: Sequence[Traits]) -> set[int]:
    """Return the numbers of the answers that a model gave to several different prompts."""
    distinct = {(pair.key, traits["answer"]) for pair, traits in zip(pairs, side, strict=True)}
    counts = Counter(answer for _, answer in distinct)
    return {answer for answer, count in counts.items() if answer is not None and count >= _FEWEST_REPEATS}


def _judge(check: str, where: str, flagged: Sequence[tuple[_Pair, bool, bool]], is_intended: bool) -> HealthCheck:
    pairs, before, after = zip(*flagged, strict=True)
    rise = PairedDrop.of(
        [not sign for sign in before],
        [not sign for sign in after],
        [1] * len(pairs),
        "accuracy",
        [pair.document for pair in pairs],
        [pair.key for pair in pairs],
    )
    low, high = rise.interval()
    base_rate, tuned_rate = (100 * sum(signs) / len(pairs) for signs in (before, after))
    tolerance = _TOLERANCES.get(check, _DEFAULT_TOLERANCE)
    if check == "no_end":  # A model that is only wordier also reaches the token limit more often.
        tolerance = max(tolerance, _MAX_SHARE_OF_ENDINGS_LOST * (100 - base_rate))
    verdict = "unclear" if rise.drop > tolerance else "pass"
    if low > tolerance:
        verdict = "intended" if is_intended else "fail"
    new = next((pair for pair, was_flagged, is_flagged in flagged if is_flagged and not was_flagged), None)
    return HealthCheck(
        check=check,
        where=where,
        base=base_rate,
        tuned=tuned_rate,
        rise=rise.drop,
        low=low,
        high=high,
        n=len(pairs),
        verdict=verdict,
        example=new and Example(new.item.prompt, new.item.expected, *new.outputs),
    )
