"""Other ways to forget less, for the frontier: two losses, two adapters, and the repair's filter on each step."""

import peft
import torch
from peft.tuners.lora.config import CordaConfig
from peft.tuners.lora.corda import preprocess_corda

from replay_trainer import Method, ReplayTrainer
from replay_trainer.methods.filtering import WeightInputs, filtered_change, unpadded_batches
from replay_trainer.methods.filtering.streaming import BlockwiseModel
from replay_trainer.models.lineage import plain_name

LAYERS = ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"]


class Weighted(ReplayTrainer):
    """Multiplies each token's loss by its `chance`, as DFT does, or by the model's `entropy` there, as EAFT does."""

    weighting = None

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logs = model(inputs["input_ids"][:, :-1]).logits.flatten(0, 1).log_softmax(1)
        losses = torch.nn.functional.nll_loss(logs, inputs["labels"][:, 1:].flatten(), reduction="none")
        with torch.no_grad():
            factors = (-losses).exp() if self.weighting == "chance" else -(logs.exp() * logs).sum(1)
        return (losses * factors).mean()


def with_osf(model, kept):
    """Only what lies outside that share of each matrix's top singular directions trains."""
    return peft.get_peft_model(model, peft.OSFConfig(target_modules=LAYERS, effective_rank=kept))


def with_corda(model, rank, old_rows):
    """The adapter begins as the directions that old rows need least."""
    settings = CordaConfig(corda_method="kpm")
    config = peft.LoraConfig(
        r=rank, lora_alpha=rank, target_modules=LAYERS, init_lora_weights="corda", corda_config=settings
    )

    @torch.no_grad()
    def run():
        for row in old_rows:
            model.base_model(torch.tensor([row["input_ids"]]))

    preprocess_corda(model, config, run_model=run)
    return peft.get_peft_model(model, config)


class Shield(Method):
    """Filters each of the optimizer's steps, by the starting model's moments. For one process."""

    def __init__(self, strength, new_rows, old_rows):
        self.strength, self.rows = strength, (new_rows, old_rows)

    def on_start(self, context):
        model, self.filters = context.model, {}
        new, old = (BlockwiseModel(model, unpadded_batches(rows, model), model.device) for rows in self.rows)
        for (names, ours), (_, theirs) in zip(new.parts(), old.parts(), strict=True):
            for name in names:
                uses = WeightInputs(
                    ours[plain_name(name)], theirs[plain_name(name)], self.strength * new.tokens / old.tokens
                )
                weight = model.get_parameter(name)
                neutral = torch.eye(weight.shape[1]) if uses.old.moments else torch.ones_like(weight)
                self.filters[name] = bool(uses.old.moments), filtered_change(neutral, uses, self.strength)

    def before_update(self, shards):
        self.before = {shard.name: shard.weights.clone() for shard in shards}

    def after_update(self, shards):
        for shard in shards:
            (is_matrix, own), before = self.filters[shard.name], self.before[shard.name]
            step = shard.weights - before
            shard.weights.copy_(before.add_(step @ own if is_matrix else step.mul_(own)))
