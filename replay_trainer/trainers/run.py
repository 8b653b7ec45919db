"""All that a trainer's options keep, in one object, so that none of it collides with a subclass's attributes."""

import warnings
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from replay_trainer.config import DEFAULT_REPLAY_RATIO, ReplayConfig, check_data_is_given
from replay_trainer.data.batching import Pass
from replay_trainer.data.formats import inner_model
from replay_trainer.data.layouts import standard_row
from replay_trainer.data.loading import is_stream, load_parts, rewritten
from replay_trainer.data.plan import source_shares
from replay_trainer.data.sources import Truncation
from replay_trainer.distributed import Ranks, check_data_parallel, declare_direct_use, is_sharded
from replay_trainer.evaluate.card import REPORT_FILE, write_model_card
from replay_trainer.evaluate.report import Report
from replay_trainer.files import PRIVATE_FOLDER, read_stored, stored_json, write_atomically
from replay_trainer.methods.replay import Ledger
from replay_trainer.scoped import private_rng
from replay_trainer.trainers import upstream
from replay_trainer.trainers.mixing import Mixer, bars_only_if_slow, replay_source
from replay_trainer.trainers.sft_data import as_new_rows
from replay_trainer.trainers.tracking import Tracker

STATE_FILE, STATE_VERSION = "replay_state.json", 1


class Run(TrainerCallback):
    """Made before the parent trainer is, so that bad input fails before a model loads; `attach` completes it."""

    def __init__(self, config: ReplayConfig, replay_dataset: Any, retention_dataset: Any) -> None:
        check_data_is_given(config, replay_dataset=replay_dataset, retention_dataset=retention_dataset)
        self.config, self.retention_dataset = config, retention_dataset
        self.is_on = replay_dataset is not None or retention_dataset is not None
        self.ratio = DEFAULT_REPLAY_RATIO if config.replay_ratio is None else float(config.replay_ratio)
        self.parts = [] if replay_dataset is None else load_parts(replay_dataset, "replay_dataset", "source", "replay")
        self.shares = source_shares(
            {p.name: None if is_stream(p.rows) else len(p.rows) for p in self.parts}, config.replay_source_weights
        )
        if not (self.parts and self.ratio):
            self.parts, self.shares, self.ratio = [], [], 0.0
        self.mixer: Mixer | None = None
        self.tracker: Tracker | None = None
        self.truncations: list[Truncation] = []
        self.raw_new_rows: Any = None
        self.pending: deque[list[tuple[Pass, float]]] = deque()
        self.is_training = False
        self.resumed: dict[str, Any] = {}
        self._resumed_ledger: dict[str, Any] | None = None

    def attach(self, trainer: Any) -> None:
        self.trainer, args, config = trainer, trainer.args, self.config
        if not config.push_on_budget_miss and args.push_to_hub and args.hub_strategy != "end":
            raise ValueError(
                f"push_on_budget_miss=False cannot hold with hub_strategy={args.hub_strategy.value!r}, which uploads "
                "weights before there is a verdict. Set hub_strategy='end'."
            )
        if not self.is_on:
            return
        check_data_parallel(trainer)
        as_new = as_new_rows(trainer, self.raw_new_rows)
        chat = bool(getattr(trainer.processing_class, "chat_template", None))
        if self.parts:
            with private_rng(args.seed), bars_only_if_slow(self.parts):
                self.parts = [rewritten(part, lambda row: standard_row(as_new(row), chat)) for part in self.parts]
                sources = [replay_source(trainer, p, config.replay_max_length, self.truncations) for p in self.parts]
            self.mixer = self.make_mixer(sources)
        for notice in self._truncation_notices() if trainer.is_world_process_zero() else ():
            warnings.warn(notice, stacklevel=2)
        if self.retention_dataset is not None:
            new = trainer.train_dataset if self.raw_new_rows is None else self.raw_new_rows
            replayed = [part for part, share in zip(self.parts, self.shares, strict=True) if share]
            with private_rng(args.seed):
                self.tracker = Tracker(trainer, self.retention_dataset, config, new, replayed, as_new)
        trainer.add_callback(self)

    def make_mixer(self, sources: list[Any]) -> Mixer:
        return Mixer(self.trainer, sources, self.config, self.ratio)

    def _truncation_notices(self) -> list[str]:
        return [notice for truncation in self.truncations if (notice := truncation.notice())]

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.pending.clear()
        if upstream.is_sft(self.trainer):
            declare_direct_use(self.trainer.model, self.trainer.model.get_output_embeddings())
        if self.mixer:
            self.mixer.ledger = Ledger(len(self.mixer.sources))
            if self._resumed_ledger:
                self.mixer.ledger.load_state_dict(self._resumed_ledger)
        # Only now has the engine rounded and sharded the weights that training starts from.
        if self.tracker and self.tracker.base is None:
            self.tracker.score_base()
        # An earlier run's verdict would otherwise be pushed beside this run's checkpoints.
        if self.trainer.args.push_to_hub and Path(self.trainer.args.output_dir, REPORT_FILE).exists():
            self.write_card(self.trainer.args.output_dir)

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if self.pending:
            raise RuntimeError("Replay weighs rows in training_step, so an override must call super().training_step.")
        if self.tracker and self.tracker.is_due(state.global_step, state.max_steps):
            self.tracker.measure(state.global_step)

    def on_evaluate(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if self.tracker and self.is_training and self.config.retention_steps is None and state.global_step:
            self.tracker.measure(state.global_step)

    def measure_current_weights(self) -> None:
        state, args = self.trainer.state, self.trainer.args
        is_best = args.load_best_model_at_end and state.best_model_checkpoint and not self.is_training
        if self.tracker:
            self.tracker.measure(state.best_global_step if is_best else state.global_step)

    def report(self) -> Report:
        state, config = self.trainer.state, self.config
        step = self.tracker.step if self.tracker else state.global_step
        unfinished = self.is_training and (step < state.max_steps or self.trainer.args.load_best_model_at_end)
        report = self.tracker.report(with_verdict=not unfinished) if self.tracker else Report(slices={})
        settings = self.mixer.settings() if self.mixer else {"replay_ratio": 0.0}
        training = {
            "step": step,
            "max_steps": state.max_steps,
            "unfinished": unfinished,
            "settings": settings | ({"lora_rank": config.lora_rank} if config.lora_rank else {}),
            "trained": self.mixer.trained() if self.mixer else {},
        }
        notices = self._truncation_notices() + report.notices
        if step != state.global_step and not self.is_training:
            notices.append(f"These are the weights of the best checkpoint, from step {step} of {state.global_step}.")
        return replace(report, training=training, notices=notices)

    def write_card(self, folder: str) -> None:
        if self.is_on and self.trainer.is_world_process_zero():
            report = self.report()
            write_model_card(report, Path(folder, "README.md"), include_examples=self.config.publish_examples)
            if report.slices:
                report.save(Path(self.trainer.args.output_dir, PRIVATE_FOLDER, "report.json"))

    def logs(self) -> dict[str, float]:
        return {f"replay/{name}": value for name, value in self.mixer.trained().items()} if self.mixer else {}

    def identity(self) -> dict[str, Any]:
        return self.mixer.identity() if self.mixer else {"replay_ratio": 0.0}

    def state_dict(self) -> dict[str, Any]:
        mixing = self.mixer and {"identity": self.identity(), "ledger": self.mixer.ledger.state_dict()}
        return {"mixing": mixing, "retention": self.tracker and self.tracker.state_dict()}

    def save_state(self, checkpoint: str) -> None:
        if self.is_on and self.trainer.args.should_save:
            write_atomically(Path(checkpoint, STATE_FILE), stored_json("checkpoint", STATE_VERSION, self.state_dict()))

    def prepare(self, checkpoint: str | None) -> None:
        """Before the parent's `train`, and so before it loads the checkpoint's weights."""
        self._resumed_ledger, self.resumed = None, {}
        if self.tracker and self.trainer.model_init is not None:
            self.tracker.forget()
        if checkpoint is None or not Path(checkpoint).is_dir():
            return
        path = Path(checkpoint, STATE_FILE)
        state = self.resumed = read_stored(path, "checkpoint", STATE_VERSION) if path.exists() else {}
        self._resume_mixing(state.get("mixing"), checkpoint)
        if self.tracker and state.get("retention"):
            self.tracker.load_state_dict(state["retention"], Path(checkpoint).resolve().parent)
        elif self.tracker and self.tracker.base is None:
            model = self.trainer.model
            origin = Path(getattr(inner_model(model), "name_or_path", "")).resolve()
            is_checkpoint = origin.parent == Path(checkpoint).resolve().parent and origin.name.startswith("checkpoint-")
            if is_sharded(model) or is_checkpoint:
                raise ValueError(
                    f"{checkpoint} holds no base scores, and the model is sharded or is itself a checkpoint. Pass the "
                    "starting model; or resume without retention_dataset, and use `replay-trainer compare` afterwards."
                )
            self.tracker.score_base(Ranks())

    def _resume_mixing(self, stored: dict[str, Any] | None, checkpoint: str) -> None:
        if stored is None:
            if self.mixer:
                warnings.warn(
                    f"{checkpoint} was trained without replay, so this epoch may repeat or skip new rows.", stacklevel=2
                )
            return
        before, now = stored["identity"], self.identity()
        changed = [name for name in (now | before if self.mixer else now) if before.get(name) != now.get(name)]
        if changed and not self.trainer.args.ignore_data_skip:
            raise ValueError(
                f"Cannot resume from {checkpoint}, because these changed: {', '.join(changed)}. Restore them, or set "
                "ignore_data_skip=True to start the epoch afresh."
            )
        self._resumed_ledger = None if changed else stored["ledger"]
