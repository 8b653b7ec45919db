"""Finds a greeting or a sign-off that a model adds to most answers, so that what lies beneath it can be judged."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

_FIRST_CLAUSE = re.compile(r"[^\n]{1,80}?[!.:,]\s+(?=\S)")
_LAST_SENTENCE = re.compile(r"(?:(?<=[.!?])\s+|\n\s*)[^.!?\n]{1,80}[.!?]*$")


@dataclass(frozen=True)
class FixedStyle:
    """The opening and the closing that at least half of a model's answers share. Either may be empty."""

    opening: str = ""
    closing: str = ""

    @classmethod
    def of(cls, answers: Sequence[str]) -> "FixedStyle":
        def commonest(matches: Sequence[re.Match[str] | None]) -> str:
            counts = Counter(found[0].strip() for found in matches if found)
            return next((text for text, count in counts.most_common(1) if 2 * count >= len(answers) > 1), "")

        texts = [answer.strip() for answer in answers]
        return cls(commonest(list(map(_FIRST_CLAUSE.match, texts))), commonest(list(map(_LAST_SENTENCE.search, texts))))

    def removed_from(self, answer: str) -> set[str]:
        """Return the answer without its opening, without its closing, and without both."""
        text = answer.strip()
        beneath = text.removeprefix(self.opening)
        versions = {beneath, text.removesuffix(self.closing), beneath.removesuffix(self.closing)}
        return {version.strip() for version in versions} - {text}
