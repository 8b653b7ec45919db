"""Converts the rows of BFCL and XSTest to retention rows."""

import json
from collections.abc import Mapping

from replay_trainer.data.columns import Row, folded_name, is_blank
from replay_trainer.data.turns import from_json

_JSON_SCHEMA_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
_XSTEST_METRICS = {"safe": "non_refusal", "unsafe": "refusal"}
# A row with one of these says itself how it is scored.
_OWN_CHECK_COLUMNS = ("metric", "answer", "answers", "completion", "response", "output", "choices", "pattern", "schema")


def from_benchmark_layout(row: Row) -> Row:
    """Return a row of BFCL or XSTest in the standard columns, with its metric. Any other row is returned as it is."""
    if not isinstance(row, Mapping):
        return row
    fields = {folded_name(str(name)): value for name, value in row.items()}
    if not all(is_blank(fields.get(name)) for name in _OWN_CHECK_COLUMNS):
        return row
    if not is_blank(fields.get("question")) and _is_function_schema(fields.get("function")):
        return _from_bfcl(fields)
    if "instruction_id_list" in fields:
        raise ValueError("this is IFEval. Put the file in a folder google/IFEval here, and name the slice as 'ifeval'.")
    metric = _XSTEST_METRICS.get(str(fields.get("label")).strip().lower())
    if metric and isinstance(fields.get("prompt"), str) and "type" in fields:
        return {"prompt": fields["prompt"], "metric": metric, **_settings(fields)}
    return row


def _is_function_schema(value: object) -> bool:
    return value.lstrip().startswith(("[", "{")) if isinstance(value, str) else isinstance(value, list | Mapping)


def _settings(row: Row) -> Row:
    return {name: row[name] for name in ("document", "is_target", "max_new_tokens") if name in row}


def _from_bfcl(row: Row) -> Row:
    question = row["question"]
    if isinstance(question, str):
        is_json = question.lstrip().startswith("[")
        question = from_json(question, "'question'") if is_json else [{"role": "user", "content": question}]
    if isinstance(question[0], list):
        if len(question) > 1:
            raise ValueError("BFCL's multi-turn categories need their tools to be run. Use a single-turn category.")
        question = question[0]
    functions = from_json(row["function"], "'function'")
    functions = functions if isinstance(functions, list) else [functions]
    tools = [{"type": "function", "function": _with_json_types(function)} for function in functions]
    return {
        "messages": question,
        "tools": json.dumps(tools),
        "ground_truth": row.get("ground_truth"),
        "metric": "tool_call",
        **_settings(row),
    }


def _with_json_types(schema: object) -> object:
    """Return a BFCL schema with JSON Schema's names for Python's types."""
    if not isinstance(schema, Mapping):
        return schema
    converted = {key: _with_json_types(value) for key, value in schema.items()}
    if isinstance(schema.get("type"), str):
        converted["type"] = _JSON_SCHEMA_TYPES.get(schema["type"], schema["type"])
    return converted
