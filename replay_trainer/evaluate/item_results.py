"""Both models' results on every item, for the HTML page and the JSONL file."""

from collections.abc import Mapping

from replay_trainer.data.columns import Row
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.evaluate.suite import Scores, Suite
from replay_trainer.report.findings import ItemResult

_LONGEST_TEXT = 2000  # Of a document that is scored by its loss, in characters.


def item_results(suite: Suite, base: Mapping[str, Scores], tuned: Mapping[str, Scores]) -> list[ItemResult]:
    results = []
    for name, encoded in suite.slices.items():
        before, after = base[name], tuned[name]
        for index, item in enumerate(encoded.items):
            result: ItemResult = {
                "slice": name,
                "index": index,
                "prompt": item.context + (item.prompt or _row_text(encoded.rows[index], suite.encoder)),
                "expected": item.expected,
                "base": before.shown(index),
                "tuned": after.shown(index),
                "base_score": _score(before, index),
                "tuned_score": _score(after, index),
            }
            if encoded.unit == "drift" and after.answers and "kl" in after.answers[index]:
                divergences = after.answers[index]["kl"]
                tokens = _token_texts(before.references[index]["predictions"], suite.encoder)
                # If the base model ended its answer, the last KL is that of its end token.
                result["token_kl"] = list(zip([*tokens, "∎"], divergences, strict=False))
            results.append(result)
    return results


def _score(scores: Scores, index: int) -> float | None:
    """Return an item's own score, such as its loss per token. It is None if a server failed on the item."""
    if index in scores.failures:
        return None
    return scores.values[index] / (scores.weights[index] or 1)


def _row_text(row: Row, encoder: Encoder) -> str:
    if not isinstance(row, Mapping):
        return ""
    if row.get("input_ids") is not None and hasattr(encoder.processing_class, "decode"):
        return str(encoder.tokenizer.decode(list(row["input_ids"][: _LONGEST_TEXT // 4])))
    texts = []
    for value in (row.get(column) for column in ("text", "messages", "prompt", "completion")):
        if isinstance(value, list):
            texts += [f"{turn.get('role')}: {turn.get('content')}" for turn in value if isinstance(turn, Mapping)]
        elif isinstance(value, str):
            texts.append(value)
    return "\n".join(texts)[:_LONGEST_TEXT]


def _token_texts(ids: list[int], encoder: Encoder) -> list[str]:
    """Return each token's text. One that is decoded alone may lose its leading space, or be half a character."""
    texts = []
    shown = 0
    for end in range(1, len(ids) + 1):
        text = str(encoder.tokenizer.decode(ids[:end])).rstrip("\ufffd")
        texts.append(text[shown:])
        shown = max(len(text), shown)
    return texts
