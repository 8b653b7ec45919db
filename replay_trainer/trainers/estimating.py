"""Fisher or MAS importance over a sample of rows, shared among the ranks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from replay_trainer.config import ReplayConfig
from replay_trainer.data.sources import Source
from replay_trainer.distributed.copies import Replica
from replay_trainer.methods.sensitivity import Sensitivity, adapter_awake
from replay_trainer.scoped import evaluating, private_rng
from replay_trainer.trainers import upstream
from replay_trainer.trainers.mixing import Mixer


def sampled_rows(sources: Sequence[Source], shares: Sequence[float], count: int, seed: int) -> list[tuple[int, int]]:
    """Each source's share of `count` rows, as (source, row). No row comes twice, and a stream gives its first."""
    rows = []
    for index, (source, share) in enumerate(zip(sources, shares, strict=True)):
        wanted = math.ceil(round(share * count, 6))
        if source.size is None:
            source.rows[wanted]  # Finds the end of a short stream.
        size = source.size or min(source.rows.first_lap_size or wanted, wanted)
        chosen = np.random.default_rng([seed, index]).choice(size, min(wanted, size), replace=False)
        rows += [(index, int(row)) for row in np.sort(chosen)]
    return rows


def estimate(
    model: Any, replica: Replica, sources: Sequence[Source], shares: Sequence[float], mixer: Mixer, config: ReplayConfig
) -> dict[str, torch.Tensor]:
    """The importance of each trainable parameter, on the first rank's CPU. All ranks call it together."""
    trainer, ranks = mixer.trainer, mixer.ranks
    own = sampled_rows(sources, shares, config.ewc_rows, mixer.seed)[ranks.index :: ranks.count]
    hidden, counted = ranks.index > 0 or trainer.args.disable_tqdm, 0
    with replica.of(model) as whole, evaluating(whole):
        parameters = {name: found for name, found in whole.named_parameters() if found.requires_grad}
        sums = {name: torch.zeros(found.shape, device=found.device) for name, found in parameters.items()}
        sensitivity = Sensitivity(whole, config.ewc_importance, config.ewc_labels == "data")
        is_float16 = trainer.args.fp16 or any(found.dtype == torch.float16 for found in whole.parameters())
        with ranks.together(), adapter_awake(whole, is_float16) as factors:
            for index, row in tqdm(own, desc="Estimating importance", unit=" rows", disable=hidden, leave=False):
                # Seeded by row, so that neither masking nor sampled labels depend on which rank has it.
                with private_rng(mixer.seed, index, row), trainer.accelerator.autocast():
                    batch = upstream.on_device(trainer, sources[index].collator([sources[index].rows[row]]))
                    counted += sensitivity.add(batch, parameters, sums)
    if not (counted := int(ranks.sum(torch.tensor(counted)))):
        raise ValueError("None of the rows that importance is estimated from has a labelled token. Check their labels.")
    power, means = 2 if config.ewc_importance == "fisher" else 1, {}
    for name in parameters:
        total = ranks.sum(sums.pop(name))
        if ranks.index == 0:
            means[name] = total.cpu() * (factors.get(name, 1.0) ** power / counted)
    return means
