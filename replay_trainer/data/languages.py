"""A tokenizer with one row's language tags."""

import copy
import warnings
from typing import Any

from transformers import PreTrainedTokenizerBase

from replay_trainer.data.columns import Row, is_blank

Languages = tuple[str | None, str | None]


def languages_of(row: Row) -> Languages:
    """The source's and the target's. A sound's `language` is its source's."""
    source, spoken, target = (None if is_blank(row.get(name)) else str(row[name]).strip() for name in _COLUMNS)
    return source or (spoken if "audios" in row else None), target


_COLUMNS = ("src_lang", "language", "tgt_lang")


def with_languages(tokenizer: PreTrainedTokenizerBase, languages: Languages) -> PreTrainedTokenizerBase:
    """A copy, since the user's own is saved with the model. Each family of tokenizers has its own attributes."""
    own: Any = copy.deepcopy(tokenizer)
    source, target = languages
    if hasattr(own, "set_prefix_tokens"):  # Whisper's.
        is_translated = source and target and source.lower() != target.lower()
        if is_translated and str(target).lower() not in ("en", "english"):
            raise ValueError(f"this model translates only into English, not into {target!r}.")
        own.set_prefix_tokens(language=source or target, task="translate" if is_translated else "transcribe")
    elif hasattr(own, "src_lang") and hasattr(own, "tgt_lang"):
        try:
            own.src_lang, own.tgt_lang = source or own.src_lang, target or own.tgt_lang
            tags = own("")["input_ids"] + (own(text_target="")["input_ids"] if own.tgt_lang else [])
        except KeyError:
            tags = [own.unk_token_id]
        if own.unk_token_id in tags:
            raise ValueError(
                f"the tokenizer has no tag for one of {[name for name in languages if name]}. Use its codes."
            )
    elif target:
        warnings.warn("The tokenizer has no language tags, so 'src_lang' and 'tgt_lang' are ignored.", stacklevel=2)
    return own
