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
from replay_trainer.distributed.gradients import GradientSums, ShardedGradientSums, recomputing
from replay_trainer.distributed.snapshots import Replica
from replay_trainer.distributed.spread import Spread
from replay_trainer.files import PRIVATE_FOLDER, Json
from replay_trainer.methods.built_in import RunSettings
from replay_trainer.methods.context import RunContext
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
    """All ranks call each method together."""

    def __init__(self, plan: RunSettings) -> None:
        """Refuses a penalty that has nothing to estimate importance from."""
        self.config, self._task = (config := plan.config), plan.task
        estimates = config.ewc_importance in ("fisher", "mas") and config.ewc_importance_file is None
        if estimates and config._has_penalty and config.ewc_dataset is None and not plan.has_replay:
            first_task = " On the first task of online EWC, set only ewc_gamma." * config._records_importance
            raise ValueError(
                f"The penalty has nothing to estimate {config.ewc_importance!r} importance from. Set ewc_dataset "
                f"('self' if you have no old data) or ewc_importance_file, or pass a replay_dataset.{first_task}"
            )
        self._given = None if config.ewc_dataset is None else ReplayData(config.ewc_dataset, "ewc_dataset")
        self.uses_replay_rows = estimates and plan.has_replay and self._given is None
        self._sources: Sequence[Source] = []
        self._file_digest: str | None = None
        self._replica: Replica | None = None

    def prepare(self, context: RunContext) -> None:
        self.context, rows = context, self.config.ewc_rows
        if self._given or self.uses_replay_rows:
            context.backend.check_rows_stand_alone("Estimating importance", "Use 'si' or 'uniform' importance")
        if self.config.ewc_gamma is not None and self.config.ewc_importance != "si":
            context.backend.check_mixes_rows("Online EWC", "Drop ewc_gamma, or use ewc_importance='si'")
        if self._given:
            self._sources, self._shares = context.rows.sources_of(self._given, rows)
        elif self.uses_replay_rows:
            self._sources, self._shares = context.rows.replay_sources(rows)
        self.has_importance = bool(self._sources or self.config.ewc_importance_file)

    @property
    def origin(self) -> str:
        return ", ".join(source.name for source in self._sources) or "a file"

    def identity(self) -> dict[str, Json]:
        rows = [source.fingerprint for source in self._sources]
        return {"ewc_importance_file": self._file_digest, "the rows for importance": rows}

    def on_start(self) -> None:
        """For `of_new_rows`, since a model cannot be copied once an engine holds it."""
        if self.config.ewc_gamma is not None and self.config.ewc_importance != "si":
            self._replica = Replica(self.context.model, self.context.backend.engine)

    def at_the_start(self) -> Spread:
        file = self.config.ewc_importance_file
        if file:
            return self._load(Path(file).expanduser())
        return self._estimate(self.context.base_model, self._sources, self._shares)

    def of_new_rows(self) -> Spread:
        return self._estimate(self.context.model, self.context.new_sources, [1.0])

    def _load(self, path: Path) -> Spread:
        model, ranks = self.context.base_model, self.context.ranks
        if (
            self.config._records_importance
            and path.resolve() == (self.context.backend.output_dir / RECORDED_FILE).resolve()
        ):
            raise ValueError(
                f"ewc_importance_file is {path}, where this run would record its own importance in its place. Use "
                "another output_dir, or a copy of the file."
            )
        samples, shapes = weight_samples(model), trainable_shapes(model)
        found = Importance.load(path, ranks)
        if self._task and self._task.known_classes:
            found.grow(shapes)
        with ranks.together():
            if ranks.index == 0:  # Until an engine holds the model, the others' new layers may be other draws.
                found.check_fits(path, self.config.ewc_importance, shapes, samples)
        self._file_digest = found.checksum
        return found.values

    def _estimate(self, model: torch.nn.Module, sources: Sequence[Source], shares: Sequence[float]) -> Spread:
        backend, ranks = self.context.backend, self.context.ranks
        replica, shapes = self._replica or Replica(model, backend.engine), trainable_shapes(model)
        is_float16 = backend.args.fp16 or any(found.dtype == torch.float16 for found in model.parameters())
        with (
            private_rng(0),
            replica.of(model, may_shard=True) as ready,
            evaluating(ready),
            adapter_awake(ready, is_float16) as factors,
        ):
            drawn = sampled_rows(sources, shares, self.config.ewc_rows, backend.data_seed)
            sums, counted = self._sums(ready, [(index, sources[index], row) for index, row in drawn])
            if not (counted := int(ranks.sum(torch.tensor(counted)))):
                raise ValueError(
                    "None of the rows that importance is estimated from has a labelled token. Check their labels."
                )
            means = Spread(ranks)
            for name, total in sums.totals():
                means[name] = total.cpu().view(shapes[name]) * (factors.get(name, 1.0) ** sums.power / counted)
        del ready, sums
        free_memory()
        remedy = "Check that the model's loss is finite on those rows, or use a wider dtype."
        Importance(self.config.ewc_importance, means, {}).check_values("The estimated importance", remedy)
        return means

    def _sums(self, model: torch.nn.Module, rows: _Rows) -> tuple[GradientSums | ShardedGradientSums, int]:
        """And how many of this rank's rows counted. Short of memory, it starts again in a way that needs less."""
        ranks, power = self.context.ranks, 2 if self.config.ewc_importance == "fisher" else 1
        own = rows[ranks.index :: ranks.count]
        if is_sharded(model):  # One rank cannot start again alone, so it takes the least memory from the start.
            shards, fillers = ShardedGradientSums(model, power), rows[:1] * (len(rows[:: ranks.count]) - len(own))
            with recomputing(model):
                return shards, self._add(model, shards, own, fillers)
        ways = [(False, False), (True, False), (True, True)][self.context.backend.checkpoints_activations :]
        with ranks.together():
            for recomputes, is_on_cpu in ways:
                try:
                    sums = GradientSums(model, power, ranks, is_on_cpu)
                    with recomputing(model) if recomputes else nullcontext():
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
        sensitivity = Sensitivity(model, self.config.ewc_importance, self.config.ewc_labels == "data")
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
