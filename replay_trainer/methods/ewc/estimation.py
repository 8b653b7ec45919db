"""Where a run's importance comes from: a file, or Fisher or MAS over a sample of rows that the ranks share."""

from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm.auto import tqdm

from replay_trainer.core.built_in import Plan
from replay_trainer.core.context import RunContext
from replay_trainer.core.replay_rows import GivenRows, sampled_rows
from replay_trainer.data.sources import Source
from replay_trainer.distributed import trainable_shapes
from replay_trainer.distributed.snapshots import Replica
from replay_trainer.files import PRIVATE_FOLDER, Json
from replay_trainer.methods.ewc.importance import Importance, Whole, weight_samples
from replay_trainer.methods.ewc.sensitivity import Sensitivity, adapter_awake
from replay_trainer.scoped import evaluating, private_rng

RECORDED_FILE = f"{PRIVATE_FOLDER}/importance.safetensors"


class ImportanceSource:
    """All ranks call each method together. The values are on the first rank's CPU."""

    def __init__(self, plan: Plan) -> None:
        """Refuses a penalty that has nothing to estimate importance from."""
        self.config, self._task = (config := plan.config), plan.task
        estimates = config.ewc_importance in ("fisher", "mas") and config.ewc_importance_file is None
        if estimates and config._has_penalty and config.ewc_dataset is None and not plan.has_replay:
            first_task = " On the first task of online EWC, set only ewc_gamma." * config._records_importance
            raise ValueError(
                f"The penalty has nothing to estimate {config.ewc_importance!r} importance from. Set ewc_dataset "
                f"('self' if you have no old data) or ewc_importance_file, or pass a replay_dataset.{first_task}"
            )
        self._given = None if config.ewc_dataset is None else GivenRows(config.ewc_dataset, "ewc_dataset")
        self.uses_replay_rows = estimates and plan.has_replay and self._given is None
        self._sources: Sequence[Source] = []
        self._file_digest: str | None = None
        self._replica: Replica | None = None

    def prepare(self, context: RunContext) -> None:
        self.context, rows = context, self.config.ewc_rows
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
            self._replica = Replica(self.context.model, self.context.adapter.engine)

    def at_the_start(self) -> Whole:
        file = self.config.ewc_importance_file
        return self._load(Path(file).expanduser()) if file else self._estimate(self._sources, self._shares)

    def of_new_rows(self) -> Whole:
        return self._estimate(self.context.new_sources, [1.0])

    def _load(self, path: Path) -> Whole:
        model, ranks, values = self.context.model, self.context.ranks, {}
        if (
            self.config._records_importance
            and path.resolve() == (self.context.adapter.output_dir / RECORDED_FILE).resolve()
        ):
            raise ValueError(
                f"ewc_importance_file is {path}, where this run would record its own importance in its place. Use "
                "another output_dir, or a copy of the file."
            )
        samples, shapes = weight_samples(model), trainable_shapes(model)
        with ranks.together():
            if ranks.index == 0:
                found = Importance.load(path)
                if self._task and self._task.known_classes:
                    found.grow(shapes)
                found.check_fits(path, self.config.ewc_importance, shapes, samples)
                values, self._file_digest = found.values, found.checksum
        self._file_digest = ranks.gather(self._file_digest)[0]
        return values

    def _estimate(self, sources: Sequence[Source], shares: Sequence[float]) -> Whole:
        adapter, ranks, kind, model = (
            self.context.adapter,
            self.context.ranks,
            self.config.ewc_importance,
            self.context.model,
        )
        with private_rng(0):
            own = sampled_rows(sources, shares, self.config.ewc_rows, adapter.data_seed)[ranks.index :: ranks.count]
            with (self._replica or Replica(model, adapter.engine)).of(model) as whole, evaluating(whole):
                sums, factors, counted = self._sums(whole, [(index, sources[index], row) for index, row in own])
        if not (counted := int(ranks.sum(torch.tensor(counted)))):
            raise ValueError(
                "None of the rows that importance is estimated from has a labelled token. Check their labels."
            )
        power, means = 2 if kind == "fisher" else 1, {}
        for name in list(sums):
            total = ranks.sum(sums.pop(name))
            if ranks.index == 0:
                means[name] = total.cpu() * (factors.get(name, 1.0) ** power / counted)
        with ranks.together():
            remedy = "Check that the model's loss is finite on those rows, or use a wider dtype."
            Importance(kind, means, {}).check_values("The estimated importance", remedy)
        return means

    def _sums(self, model: torch.nn.Module, rows: list[tuple[int, Source, int]]) -> tuple[Whole, dict[str, float], int]:
        """Over this rank's rows; the factors of `adapter_awake`; and how many rows counted."""
        adapter, counted = self.context.adapter, 0
        parameters = {name: found for name, found in model.named_parameters() if found.requires_grad}
        sums = {name: torch.zeros(found.shape, device=found.device) for name, found in parameters.items()}
        sensitivity = Sensitivity(model, self.config.ewc_importance, self.config.ewc_labels == "data")
        is_float16 = adapter.args.fp16 or any(found.dtype == torch.float16 for found in model.parameters())
        bar = tqdm(rows, desc="Estimating importance", unit=" rows", disable=not adapter.shows_progress, leave=False)
        with adapter.ranks.together(), adapter_awake(model, is_float16) as factors:
            for index, source, row in bar:
                # Seeded by row, so that neither masking nor sampled labels depend on which rank has it.
                with private_rng(adapter.data_seed, index, row), adapter.engine.autocast():
                    counted += sensitivity.add(adapter.on_device(source.collator([source.row(row)])), parameters, sums)
        return sums, factors, counted
