"""Sets a tokenizer's source and target languages from the columns of a row."""

import copy
import warnings
from typing import Any

from transformers import PreTrainedTokenizerBase

from replay_trainer.data.columns import Row, is_blank

Languages = tuple[str | None, str | None]


def languages_of(row: Row) -> Languages:
    """Return the row's source and target languages. In a row with audio, `language` can stand for `src_lang`."""
    source = _language_in(row, "src_lang")
    if source is None and "audios" in row:
        source = _language_in(row, "language")
    return source, _language_in(row, "tgt_lang")


def _language_in(row: Row, column: str) -> str | None:
    return None if is_blank(row.get(column)) else str(row[column]).strip()


def with_languages(tokenizer: PreTrainedTokenizerBase, languages: Languages) -> PreTrainedTokenizerBase:
    """Return a copy of the tokenizer set to these languages. The original is saved with the model, so is left alone."""
    copied: Any = copy.deepcopy(tokenizer)
    source, target = languages
    if hasattr(copied, "set_prefix_tokens"):  # Whisper.
        is_translated = source and target and source.lower() != target.lower()
        if is_translated and str(target).lower() not in ("en", "english"):
            raise ValueError(f"this model translates only into English, not into {target!r}.")
        copied.set_prefix_tokens(language=source or target, task="translate" if is_translated else "transcribe")
    elif hasattr(copied, "src_lang") and hasattr(copied, "tgt_lang"):  # Translation models, such as NLLB and mBART.
        try:
            copied.src_lang = source or copied.src_lang
            copied.tgt_lang = target or copied.tgt_lang
            tags = copied("")["input_ids"]
            if copied.tgt_lang:
                tags = tags + copied(text_target="")["input_ids"]
        except KeyError:
            tags = [copied.unk_token_id]
        if copied.unk_token_id in tags:
            raise ValueError(
                f"the tokenizer has no tag for one of {[name for name in languages if name]}. Use its codes."
            )
    elif target:
        warnings.warn("The tokenizer has no language tags, so 'src_lang' and 'tgt_lang' are ignored.", stacklevel=2)
    return copied
