"""Tells from the training rows whether the new behaviour is meant for one task or for every prompt."""

from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

import torch

from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.data.tokenizing import Encoder, PaddingCollator
from replay_trainer.distributed import Ranks, input_device, reshard
from replay_trainer.evaluate.traits import is_structured
from replay_trainer.inference.outputs import OutputReader
from replay_trainer.inference.requests import Likelihood
from replay_trainer.inference.runner import Runner
from replay_trainer.replay.self_replay.given_prompts import Exchange
from replay_trainer.replay.self_replay.seeds import built_in_prompts
from replay_trainer.scoped import evaluating

BROAD = 0.3  # The least share of general prompts that broad training prompts cover. Narrow ones cover under half of it.
_FEWEST_PROMPTS, _MOST_PROMPTS = 32, 128
_PROMPT_TOKENS = 24
_ROWS_PER_PASS = 16
_FEWEST_WORDS = 8  # In a typical answer that has a style. A shorter one is a label.
# A base model has never seen its template's end token, and gives it far less than this.
_LOWEST_END_PROBABILITY = 1e-4
_PROBES = (("Hello!", "Hello! How can I help you today?"), ("What is 2 + 2?", "2 + 2 = 4."))


class ChatProfile(NamedTuple):
    """Whether the model was trained on its chat template, and whether the training prompts are on every subject."""

    knows_template: bool
    has_broad_prompts: bool


def chat_profile(model: torch.nn.Module, encoder: Encoder, exchanges: Sequence[Exchange]) -> ChatProfile:
    """Probe a causal model that has a chat template, in a few forward passes."""
    knows_template = knows_chat_template(model, encoder)
    may_be_broad = knows_template and could_be_a_style(exchanges)
    return ChatProfile(knows_template, may_be_broad and coverage(model, encoder, exchanges) >= BROAD)


def choose_scope(profile: ChatProfile, has_prompts: bool) -> tuple[str, str]:
    """Return the scope, and the reason for it. `has_prompts` is False if the training rows are documents."""
    if has_prompts and not profile.knows_template:
        return "everywhere", "since the model has yet to learn its chat template"
    if profile.has_broad_prompts:
        return "everywhere", "since the training prompts are on every subject"
    return "task", "since the training rows look like one task"


def knows_chat_template(model: torch.nn.Module, encoder: Encoder) -> bool:
    """Return whether the model was trained on its tokenizer's chat template, judging by whether it ends its turns."""
    if encoder.end_of_turn is None:
        return encoder.has_chat_template
    requests = []
    for prompt, answer in _PROBES:
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        row = encoder.truncate(encoder.encode({"messages": turns}))[0]
        if encoder.end_of_turn not in row["labels"]:
            return True
        requests.append(Likelihood(row["input_ids"], row["labels"]))
    endings = [answer.get("ending") for answer in Runner(model, encoder, len(requests), Ranks()).answer(requests)]
    return not all(endings) or fmean(ending[2] / ending[0] for ending in endings if ending) > _LOWEST_END_PROBABILITY


def could_be_a_style(exchanges: Sequence[Exchange]) -> bool:
    """Return whether there are enough prompts to judge, and their answers are prose: not labels or data."""
    answers = [exchange.answer for exchange in exchanges]
    if len({exchange.prompt for exchange in exchanges}) < _FEWEST_PROMPTS:
        return False
    is_varied = 2 * len(set(answers)) > len(answers)
    is_prose = 2 * sum(map(is_structured, answers)) < len(answers)
    return is_varied and is_prose and median(len(answer.split()) for answer in answers) >= _FEWEST_WORDS


def coverage(model: torch.nn.Module, encoder: Encoder, exchanges: Sequence[Exchange]) -> float:
    """Return the share of general prompts that are about as near to a training prompt as those are to each other."""
    prompts = list(dict.fromkeys(exchange.prompt for exchange in exchanges))
    prompts = prompts[:: -(-len(prompts) // _MOST_PROMPTS)]
    general = _embeddings(model, encoder, built_in_prompts()["general"])
    training = _embeddings(model, encoder, prompts)
    centre = general.mean(0)
    general, training = (torch.nn.functional.normalize(side - centre, dim=1) for side in (general, training))
    nearest_in_training = (training @ training.T).fill_diagonal_(-1).amax(1)
    is_covered = (general @ training.T).amax(1) >= nearest_in_training.quantile(0.1)
    return float(is_covered.float().mean())


def _embeddings(model: torch.nn.Module, encoder: Encoder, prompts: Sequence[str]) -> torch.Tensor:
    """Return the mean of the last hidden state over each prompt's first tokens, with the rows sorted by length."""
    rows = []
    for prompt in prompts:
        ids = [encoder.start_token, *encoder.tokenizer(prompt[:500], add_special_tokens=False)["input_ids"]]
        ids = [*ids[: 1 + _PROMPT_TOKENS], encoder.start_token]
        # A position is read if the next token is labelled. The first is skipped, since it is the same in every row.
        rows.append({"input_ids": ids, "labels": [IGNORED, IGNORED, *ids[2:]]})
    rows.sort(key=lambda row: len(row["input_ids"]))
    reader = None
    means = []
    with evaluating(model):
        for start in range(0, len(rows), _ROWS_PER_PASS):
            chunk = rows[start : start + _ROWS_PER_PASS]
            batch = {name: value.to(input_device(model)) for name, value in PaddingCollator(0)(chunk).items()}
            reader = reader or OutputReader(model, batch)
            states = reader.read(batch).hidden.float().cpu()
            means += [row.mean(0) for row in states.split([len(row["input_ids"]) - 2 for row in chunk])]
    reshard(model)
    return torch.stack(means).nan_to_num()
