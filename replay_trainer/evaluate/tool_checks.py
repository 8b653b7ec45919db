"""The `tool_call` metric, which compares a model's parsed calls with the accepted ones as BFCL's AST check does."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from replay_trainer.data.columns import Row
from replay_trainer.data.turns import from_json
from replay_trainer.evaluate.checks import expected_call
from replay_trainer.inference.requests import ToolCall

_IGNORED_IN_TEXT = re.compile(r"[ ,./\-_*^]")
_LOOKS_LIKE_A_CALL = re.compile(r'tool_call|TOOL_CALLS|<function|"name"\s*:.*"(?:arguments|parameters)"', re.DOTALL)
# Each call as {name: {parameter: [accepted values]}}. An accepted "" means that the parameter may be left out.
AcceptedCalls = Sequence[Mapping[str, Mapping[str, list[Any]]]]


def accepted_calls(row: Row) -> AcceptedCalls:
    """Return the row's `ground_truth`, or else the calls of its final assistant turn."""
    if turn := expected_call(row):
        functions = [call["function"] for call in turn["tool_calls"]]
        return [{one["name"]: _as_only_values(from_json(one["arguments"], "'arguments'"))} for one in functions]
    truth = from_json(row.get("ground_truth"), "'ground_truth'")
    if not (isinstance(truth, list) and truth and all(map(_is_accepted_call, truth))):
        raise ValueError(
            "the metric 'tool_call' needs a final assistant turn with tool_calls, or a 'ground_truth' such as "
            '[{"get_time": {"city": ["Oslo"]}}]. BFCL keeps that column in its possible_answer files.'
        )
    return truth


def _is_accepted_call(call: object) -> bool:
    if not (isinstance(call, Mapping) and len(call) == 1):
        return False
    (parameters,) = call.values()
    return isinstance(parameters, Mapping) and all(isinstance(values, list) for values in parameters.values())


def _as_only_values(value: Any) -> Any:
    """Return arguments in the layout of accepted ones, where each key of a dict has a list of values."""
    if isinstance(value, Mapping):
        return {key: [_as_only_values(entry)] for key, entry in value.items()}
    return list(map(_as_only_values, value)) if isinstance(value, list) else value


def describe_calls(accepted: AcceptedCalls) -> str:
    """Return the accepted calls as text, with the first accepted value of each parameter."""
    texts = []
    for call in accepted:
        for name, parameters in call.items():
            values = (
                f"{key}={json.dumps(options[0], ensure_ascii=False)}" for key, options in parameters.items() if options
            )
            texts.append(f"{name}({', '.join(values)})")
    return "; ".join(texts)


def calls_match(calls: Sequence[ToolCall], accepted: AcceptedCalls) -> bool:
    """Return whether the calls are the accepted ones, in any order."""
    remaining = list(calls)
    for wanted in accepted:
        ((name, parameters),) = wanted.items()
        for call in remaining:
            # Some APIs allow no dot in a name, so models write an underscore for it.
            if call["name"].replace(".", "_") == name.replace(".", "_") and _matches(call["arguments"], parameters):
                remaining.remove(call)
                break
        else:
            return False
    return not remaining


def _matches(value: object, wanted: object) -> bool:
    if isinstance(wanted, Mapping):
        if not (isinstance(value, Mapping) and value.keys() <= wanted.keys()):
            return False
        return all(_has_accepted_value(value, key, options) for key, options in wanted.items())
    if isinstance(wanted, list):
        return isinstance(value, list) and len(value) == len(wanted) and all(map(_matches, value, wanted))
    if isinstance(wanted, str):
        return isinstance(value, str) and _normalized(value) == _normalized(wanted)
    return isinstance(value, bool) == isinstance(wanted, bool) and value == wanted


def _has_accepted_value(arguments: Mapping[str, object], key: str, options: object) -> bool:
    options = options if isinstance(options, list) else [options]
    return any(_matches(arguments[key], option) for option in options) if key in arguments else "" in options


def _normalized(text: str) -> str:
    return _IGNORED_IN_TEXT.sub("", text).lower().replace("'", '"')


def has_malformed_call(calls: Sequence[ToolCall], text: str) -> bool:
    """Return whether an answer tried to call a tool, and the call did not parse."""
    if calls:
        return not all(isinstance(call["arguments"], Mapping) for call in calls)
    return bool(_LOOKS_LIKE_A_CALL.search(text))
