"""Where a run's importance comes from: a file, or Fisher or MAS over a sample of rows that the ranks share."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from accelerate.utils.memory import should_reduce_batch_size
from tqdm.auto import tqdm

from replay_trainer.data.sources import Source
from replay_trainer.distributed import is_sharded, trainable_shapes
from replay_trainer.distributed.copies import free_memory
from replay_trainer.distributed.gradients import GradientSums, ShardedGradientSums, recomputing_activations
from replay_trainer.distributed.sharded_tensors import ShardedTensorDict
from replay_trainer.distributed.snapshots import Replica
from replay_trainer.files import PRIVATE_FOLDER, Json
from replay_trainer.methods.context import Context
from replay_trainer.methods.ewc.importance import Importance, weight_samples
from replay_trainer.methods.ewc.sensitivity import Sensitivity, adapter_awake
from replay_trainer.replay.sources import ReplayData, sampled_rows
from replay_trainer.scoped import evaluating, private_rng

RECORDED_FILE = f"{PRIVATE_FOLDER}/importance.safetensors"
_TOO_LARGE = (
    "Importance could not be estimated from one row at a time, even with activation checkpointing and the sums on the "
    "CPU. Lower replay_max_length, shard the model with ZeRO-3 or FSDP2, or use 'si' or 'uniform' importance."
)
_Rows = list[tuple[int, Source, int]]  # Each with its source's place among the sources.


class ImportanceSource:
    """Loads or estimates a penalty's importance. All ranks call each method together.

    Args:
        kind: "fisher", "mas", "si" or "uniform".
        dataset: Rows to estimate it from. They default to the run's replay rows.
        file: A file to load it from instead.
        rows: The most rows that an estimate uses.
        labels: Fisher's labels: "sampled" from the model, or those of the "data".
    """

    def __init__(
        self, kind: str, dataset: object = None, file: str | None = None, rows: int = 256, labels: str = "sampled"
    ) -> None:
        self.kind = kind
        self.file = file
        self.rows = rows
        self.labels = labels
        self._dataset = None if dataset is None else ReplayData(dataset, "ewc_dataset")
        self._sources: Sequence[Source] = []
        self._file_digest: str | None = None
        self._replica: Replica | None = None

    def prepare(self, context: Context, estimates_new_rows: bool) -> None:
        """Tokenize the rows. With `estimates_new_rows`, `of_new_rows` will be called after training."""
        self.context = context
        self._estimates_new_rows = estimates_new_rows
        estimates = self.kind in ("fisher", "mas") and self.file is None
        uses_replay_rows = estimates and context.rows.is_given and self._dataset is None
        if uses_replay_rows:
            context.check_rows_are_fixed("Estimating importance")
        if self._dataset or uses_replay_rows:
            context.backend.check_rows_stand_alone("Estimating importance", "Use 'si' or 'uniform' importance")
        if estimates_new_rows:
            context.backend.check_mixes_rows("Online EWC", "Drop ewc_gamma, or use ewc_importance='si'")
        if self._dataset:
            self._sources, self._shares = context.rows.sources_of(self._dataset, self.rows)
        elif uses_replay_rows:
            self._sources, self._shares = context.rows.replay_sources(self.rows)
        self.has_importance = bool(self._sources or self.file)

    @property
    def origin(self) -> str:
        """Where the importance comes from, in words."""
        return ", ".join(source.name for source in self._sources) or "a file"

    def identity(self) -> dict[str, Json]:
        """Return all that the importance depends on, beside the model."""
        return {
            "ewc_importance": self.kind,
            "ewc_rows": self.rows,
            "ewc_labels": self.labels,
            "ewc_importance_file": self._file_digest,
            "the rows for importance": [source.fingerprint for source in self._sources],
        }

    def on_start(self) -> None:
        """Copy the model's structure for `of_new_rows`, since that cannot be done once an engine holds it."""
        if self._estimates_new_rows:
            self._replica = Replica(self.context.model, self.context.backend.engine)

    def at_the_start(self) -> ShardedTensorDict:
        """Return the importance of the base model's weights."""
        if self.file:
            return self._load(Path(self.file).expanduser())
        return self._estimate(self.context.base_model, self._sources, self._shares)

    def of_new_rows(self) -> ShardedTensorDict:
        """Return the importance of the present weights for `train_dataset`."""
        return self._estimate(self.context.model, [self.context.new_rows], [1.0])

    def _load(self, path: Path) -> ShardedTensorDict:
        model, ranks, task = self.context.base_model, self.context.ranks, self.context.task
        samples, shapes = weight_samples(model), trainable_shapes(model)
        importance = Importance.load(path, ranks)
        if task and task.known_classes:
            importance.grow(shapes)
        with ranks.together():
            if ranks.index == 0:  # Until an engine holds the model, other ranks' new layers may be other draws.
                importance.check_fits(path, self.kind, shapes, samples)
        self._file_digest = importance.checksum
        return importance.values

    def _estimate(
        self, model: torch.nn.Module, sources: Sequence[Source], shares: Sequence[float]
    ) -> ShardedTensorDict:
        backend, ranks = self.context.backend, self.context.ranks
        replica, shapes = self._replica or Replica(model, backend.engine), trainable_shapes(model)
        is_float16 = backend.args.fp16 or any(found.dtype == torch.float16 for found in model.parameters())
        with (
            private_rng(0),
            replica.of(model, may_shard=True) as ready,
            evaluating(ready),
            adapter_awake(ready, is_float16) as factors,
        ):
            drawn = sampled_rows(sources, shares, self.rows, backend.data_seed)
            sums, counted = self._sums(ready, [(index, sources[index], row) for index, row in drawn])
            if not (counted := int(ranks.sum(torch.tensor(counted)))):
                raise ValueError(
                    "None of the rows that importance is estimated from has a labelled token. Check their labels."
                )
            means = ShardedTensorDict(ranks)
            for name, total in sums.totals():
                means[name] = total.cpu().view(shapes[name]) * (factors.get(name, 1.0) ** sums.power / counted)
        del ready, sums
        free_memory()
        remedy = "Check that the model's loss is finite on those rows, or use a wider dtype."
        Importance(self.kind, means, {}).check_values("The estimated importance", remedy)
        return means

    def _sums(self, model: torch.nn.Module, rows: _Rows) -> tuple[GradientSums | ShardedGradientSums, int]:
        """And how many of this rank's rows counted. Short of memory, it starts again in a way that needs less."""
        ranks, power = self.context.ranks, 2 if self.kind == "fisher" else 1
        own = rows[ranks.index :: ranks.count]
        if is_sharded(model):  # One rank cannot start again alone, so it takes the least memory from the start.
            shards, fillers = ShardedGradientSums(model, power), rows[:1] * (len(rows[:: ranks.count]) - len(own))
            with recomputing_activations(model):
                return shards, self._add(model, shards, own, fillers)
        ways = [(False, False), (True, False), (True, True)][self.context.backend.checkpoints_activations :]
        with ranks.together():
            for recomputes, is_on_cpu in ways:
                try:
                    sums = GradientSums(model, power, ranks, is_on_cpu)
                    with recomputing_activations(model) if recomputes else nullcontext():
                        counted = self._add(model, sums, own, [])
                    break
                except RuntimeError as error:
                    if not should_reduce_batch_size(error):
                        raise
                    if is_on_cpu:
                        error.add_note(_TOO_LARGE)
                        raise
                sums = None  # type: ignore[assignment]
                free_memory()
        return sums, counted

    def _add(self, model: torch.nn.Module, sums: GradientSums | ShardedGradientSums, own: _Rows, fillers: _Rows) -> int:
        backend, counted = self.context.backend, 0
        sensitivity = Sensitivity(model, self.kind, self.labels == "data")
        hidden = not backend.shows_progress
        bar = tqdm(own + fillers, desc="Estimating importance", unit=" rows", disable=hidden, leave=False)
        for place, (index, source, row) in enumerate(bar):
            # Seeded by row, so that neither masking nor sampled labels depend on which rank has it.
            with private_rng(backend.data_seed, index, row), backend.engine.autocast():
                logits, output_gradient = sensitivity.output_gradient(
                    backend.on_device(source.collator([source.row(row)]))
                )
            counts = place < len(own) and len(logits) > 0
            sums.add(logits, output_gradient, 1 / len(logits) if counts else 0.0)
            counted += counts
        return counted
