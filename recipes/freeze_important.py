"""A method of one's own: freeze the weights that matter most to the replay rows, under any engine.

    trainer = ReplaySFTTrainer(..., replay_dataset="old.jsonl", methods=[FreezeImportant(0.1)])

Running this file checks it against the contract that all methods pass.
"""

import torch

from replay_trainer import Method


class FreezeImportant(Method):
    needs = ("replay_rows",)

    def __init__(self, share=0.1, rows=64):
        self.share, self.rows = share, rows

    def on_start(self, context):
        """A weight's importance is its squared gradient. A resumed run finds the same, so there is no state to save."""
        with context.whole_model() as model:
            weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
            importance = {name: torch.zeros(weight.shape) for name, weight in weights.items()}
            for inputs in context.batches("replay", self.rows):
                gradients = torch.autograd.grad(model(**inputs).loss, list(weights.values()), materialize_grads=True)
                for total, gradient in zip(importance.values(), gradients, strict=True):
                    total += gradient.float().square().cpu()
        values = torch.cat([total.flatten() for total in importance.values()])
        threshold = values.kthvalue(max(round((1 - self.share) * len(values)), 1)).values
        self.masks = {name: total > threshold for name, total in importance.items()}

    def setup(self, context):
        self.frozen = {shard.name: shard.of(self.masks[shard.name]) for shard in context.shards}

    def before_update(self, shards):
        """A zero gradient would not be enough, since momentum and weight decay move a weight too."""
        self.kept = [shard.weights[self.frozen[shard.name]] for shard in shards]

    def after_update(self, shards):
        for shard, kept in zip(shards, self.kept, strict=True):
            shard.weights[self.frozen[shard.name]] = kept

    def summary(self):
        return {"share": self.share, "frozen weights": sum(int(mask.sum()) for mask in self.masks.values())}


if __name__ == "__main__":
    from replay_trainer.testing import check_method

    check_method(FreezeImportant)
    print("FreezeImportant passes.")
