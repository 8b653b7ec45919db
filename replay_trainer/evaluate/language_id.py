"""Guesses a text's language from its script or its function words. It abstains on short answers, numbers and code."""

import re
import unicodedata
from collections import Counter

_FUNCTION_WORDS = {
    "en": "the and is are was of to that this with you your it for not have what which how can be at i my there",
    "fr": "le les et est sont une des du je vous ne pas pour dans qui avec sur ce cette peux au il nous",
    "es": "el los las y es son una del yo usted para pero con por como está muy puedo lo su más hay",
    "de": "der das und ist sind ein eine ich sie nicht für mit auf zu von kann wie den dem auch",
    "it": "gli è sono una della di che non per con sul questo posso come anche più nel alla",
    "pt": "os é são uma não você para com em que isso posso mais muito há pelo ao",
    "nl": "het een zijn ik niet voor met van dat je kan ook naar deze hoe wat",
    "sv": "och är att jag inte för med på det som kan till av ett har",
    "pl": "jest są nie się że na jak dla mogę przez oraz czy ale tego",
    "tr": "ve bir bu için ile değil çok daha olarak ben size gibi ama",
    "id": "dan yang tidak ini itu untuk dengan saya anda adalah dari bisa akan ada",
    "vi": "và là của không tôi bạn có được cho này một các với trong",
}
_WORDS = {language: frozenset(words.split()) for language, words in _FUNCTION_WORDS.items()}
_CODE_BLOCK = re.compile(r"```.*?(?:```|$)", re.DOTALL)
_SAMPLE_LENGTH = 400


def language_of(text: str) -> str | None:
    """Return a language code, or a script's name for text that is not in Latin letters, or None if it is unclear."""
    text = _CODE_BLOCK.sub(" ", text)[:_SAMPLE_LENGTH].lower()
    if not text.isascii():
        scripts = Counter(unicodedata.name(letter, "?").split()[0] for letter in text if letter.isalpha())
        latin = scripts.pop("LATIN", 0)
        if scripts.total() >= max(latin / 2, 4):
            return "KANA" if scripts["HIRAGANA"] or scripts["KATAKANA"] else scripts.most_common(1)[0][0]
    words = set(re.findall(r"[^\W\d_]+", text))
    counts = Counter({language: len(words & known) for language, known in _WORDS.items()})
    (best, most), (_, second) = counts.most_common(2)
    return best if most >= second + 2 else None
