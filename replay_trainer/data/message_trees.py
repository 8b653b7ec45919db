"""OpenAssistant's layout, in which each row is one message of a tree of conversations."""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from replay_trainer.data.columns import Fields, Row, is_blank, with_known_names
from replay_trainer.data.rows import Part, each_row, locate_errors
from replay_trainer.data.turns import parse_bool, standard_turn

_COLUMNS = {"message_id", "role", "text"}


def is_message_tree(row: object) -> bool:
    """Return whether the row is one message of a tree. A row with a `label` is classification data instead."""
    columns = with_known_names(row).keys() if isinstance(row, Mapping) else set()
    return columns >= _COLUMNS and "label" not in columns


def join_message_trees(part: Part) -> Part:
    """Return a part with one conversation for each tree, which follows the best-ranked reply at each turn."""
    rows = list(map(with_known_names, each_row(part.rows)))
    replies: dict[object, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        if not parse_bool(row.get("deleted")):
            parent_id = None if is_blank(row.get("parent_id")) else row["parent_id"]
            replies[parent_id].append(index)
    conversations: list[Fields] = []
    roots = []
    for root in replies[None]:
        thread = [rows[root]]
        while children := replies.pop(thread[-1]["message_id"], None):
            with locate_errors(part.where(children[0])):
                thread.append(min((rows[index] for index in children), key=_rank))
        turns = [standard_turn({"role": row.get("role"), "content": row.get("text")}) for row in thread]
        while turns and turns[-1]["role"] != "assistant":
            turns.pop()
        if len(turns) > 1:
            names: Fields = {column: thread[0][column] for column in ("source", "slice") if column in thread[0]}
            conversations.append({"messages": turns, **names})
            roots.append(root)
    if not conversations:
        raise ValueError(f"{part.origin} has a row for each message, but no answer's parent_id leads to a first one.")
    unused = len(rows) - sum(len(row["messages"]) for row in conversations)
    if unused:
        warnings.warn(
            f"{part.origin}: {unused:,} of {len(rows):,} messages are left out. They are deleted or unanswered, or not "
            "on the path of the best-ranked replies.",
            stacklevel=2,
        )
    lines = roots if part.lines is None else [part.lines[root] for root in roots]
    return replace(part, rows=conversations, lines=lines)


def _rank(row: Row) -> float:
    """Return a reply's rank, with infinity for an unranked reply so that it sorts last."""
    try:
        rank = math.nan if is_blank(row.get("rank")) else float(row["rank"])
    except ValueError:
        raise ValueError(f"a reply's 'rank' must be a number or empty, not {row['rank']!r:.40}.") from None
    return math.inf if math.isnan(rank) else rank
