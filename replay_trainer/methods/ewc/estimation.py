"""Loads a run's importance from a file, or estimates Fisher or MAS from rows that are split among the ranks."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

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
from replay_trainer.methods.ewc.sensitivity import Sensitivity, nonzero_lora_b
from replay_trainer.replay.sources import ReplayData, sampled_rows
from replay_trainer.scoped import evaluating, private_rng

RECORDED_FILE = f"{PRIVATE_FOLDER}/importance.safetensors"
_OUT_OF_MEMORY_NOTE = (
    "Importance could not be estimated from one row at a time, even with activation checkpointing and the sums on the "
    "CPU. Lower replay_max_length, shard the model with ZeRO-3 or FSDP2, or use 'si' or 'uniform' importance."
)


class _SampledRow(NamedTuple):
    source_index: int
    source: Source
    row_index: int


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
        """Tokenize the rows. With `estimates_new_rows`, `for_new_rows` will be called after training."""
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
        """The names of the sources, or "a file", for the report."""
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
        """Copy the model's structure for `for_new_rows`, since that cannot be done once an engine holds it."""
        if self._estimates_new_rows:
            self._replica = Replica(self.context.model, self.context.backend.engine)

    def for_base_model(self) -> ShardedTensorDict:
        """Return the importance of the base model's weights."""
        if self.file:
            return self._load(Path(self.file).expanduser())
        return self._estimate(self.context.base_model, self._sources, self._shares)

    def for_new_rows(self) -> ShardedTensorDict:
        """Return the importance of the present weights for `train_dataset`."""
        return self._estimate(self.context.model, [self.context.new_rows], [1.0])

    def _load(self, path: Path) -> ShardedTensorDict:
        ranks, task = self.context.ranks, self.context.task
        model = self.context.base_model
        samples = weight_samples(model)
        shapes = trainable_shapes(model)
        importance = Importance.load(path, ranks)
        if task and task.known_classes:
            importance.pad_new_classes(shapes)
        with ranks.together():
            if ranks.index == 0:  # Until an engine holds the model, newly initialized layers may differ by rank.
                importance.check_fits(path, self.kind, shapes, samples)
        self._file_digest = importance.checksum
        return importance.values

    def _estimate(
        self, model: torch.nn.Module, sources: Sequence[Source], shares: Sequence[float]
    ) -> ShardedTensorDict:
        """Return the mean importance over a sample of rows, drawn from the sources by their shares."""
        backend, ranks = self.context.backend, self.context.ranks
        replica = self._replica or Replica(model, backend.engine)
        shapes = trainable_shapes(model)
        is_float16 = backend.args.fp16 or any(parameter.dtype == torch.float16 for parameter in model.parameters())
        with (
            private_rng(0),
            replica.of(model, may_shard=True) as runnable_model,
            evaluating(runnable_model),
            nonzero_lora_b(runnable_model, is_float16) as gradient_factors,
        ):
            draws = sampled_rows(sources, shares, self.rows, backend.data_seed)
            rows = [_SampledRow(index, sources[index], row) for index, row in draws]
            sums, local_count = self._gradient_sums(runnable_model, rows)
            row_count = int(ranks.sum(torch.tensor(local_count)))
            if not row_count:
                raise ValueError(
                    "None of the rows that importance is estimated from has a labelled token. Check their labels."
                )
            means = ShardedTensorDict(ranks)
            for name, total in sums.totals():
                scale = gradient_factors.get(name, 1.0) ** sums.power / row_count
                means[name] = total.cpu().view(shapes[name]) * scale
        del runnable_model, sums
        free_memory()
        remedy = "Check that the model's loss is finite on those rows, or use a wider dtype."
        Importance(self.kind, means, {}).check_values("The estimated importance", remedy)
        return means

    def _gradient_sums(
        self, model: torch.nn.Module, rows: list[_SampledRow]
    ) -> tuple[GradientSums | ShardedGradientSums, int]:
        """Return the sums of the rows' squared or absolute gradients, and the count of this rank's labelled rows.

        After running out of memory it starts again with activation checkpointing, and then with the sums on the CPU.
        """
        ranks = self.context.ranks
        power = 2 if self.kind == "fisher" else 1
        local_rows = rows[ranks.index :: ranks.count]
        if is_sharded(model):  # One rank cannot retry alone, so use the least memory from the start.
            sharded_sums = ShardedGradientSums(model, power)
            rows_on_first_rank = len(rows[:: ranks.count])
            fillers = rows[:1] * (rows_on_first_rank - len(local_rows))
            with recomputing_activations(model):
                return sharded_sums, self._accumulate(model, sharded_sums, local_rows, fillers)

        attempts = [(True, False), (True, True)]  # Whether to recompute activations, and to sum on the CPU.
        if not self.context.backend.checkpoints_activations:
            attempts.insert(0, (False, False))
        with ranks.together():
            for recomputes, is_on_cpu in attempts:
                try:
                    sums = GradientSums(model, power, ranks, is_on_cpu)
                    with recomputing_activations(model) if recomputes else nullcontext():
                        row_count = self._accumulate(model, sums, local_rows, [])
                    break
                except RuntimeError as error:
                    if not should_reduce_batch_size(error):
                        raise
                    if is_on_cpu:
                        error.add_note(_OUT_OF_MEMORY_NOTE)
                        raise
                sums = None  # type: ignore[assignment]
                free_memory()
        return sums, row_count

    def _accumulate(
        self,
        model: torch.nn.Module,
        sums: GradientSums | ShardedGradientSums,
        rows: list[_SampledRow],
        fillers: list[_SampledRow],
    ) -> int:
        """Add each row's gradient to `sums`, and return how many rows had a labelled token.

        `fillers` run at zero weight, so that all ranks of a sharded model make the same number of passes.
        """
        backend = self.context.backend
        sensitivity = Sensitivity(model, self.kind, uses_labels=self.labels == "data")
        progress = tqdm(
            rows + fillers, desc="Estimating importance", unit=" rows", disable=not backend.shows_progress, leave=False
        )
        row_count = 0
        for position, (source_index, source, row_index) in enumerate(progress):
            # Seeded by row, so that neither masking nor sampled labels depend on which rank has the row.
            with private_rng(backend.data_seed, source_index, row_index), backend.engine.autocast():
                inputs = backend.on_device(source.collator([source.row(row_index)]))
                logits, output_gradient = sensitivity.output_gradient(inputs)
            is_counted = position < len(rows) and len(logits) > 0
            sums.add(logits, output_gradient, 1 / len(logits) if is_counted else 0.0)
            row_count += is_counted
        return row_count
