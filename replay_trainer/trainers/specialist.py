"""RoD's specialist: a copy of the starting model, trained on the new data alone until validation loss stops falling."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_model
from transformers import TrainerCallback
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from replay_trainer.config import ReplayConfig
from replay_trainer.data.plan import NEW, Draw
from replay_trainer.distributed.copies import free_memory, has_engine, whole_copy, whole_weights
from replay_trainer.files import digest, read_stored, stored_json, whole_folder, write_atomically
from replay_trainer.methods.plateau import PlateauSchedule
from replay_trainer.scoring.rows import Candidate, mean_losses
from replay_trainer.trainers import upstream
from replay_trainer.trainers.mixing import Mixer
from replay_trainer.trainers.run import Run
from replay_trainer.trainers.selecting import Selector
from replay_trainer.trainers.sft_data import changed

RECORD_FILE, FORMAT_VERSION = "specialist.json", 1
_VALIDATION_SHARE, _MOST_VALIDATION_ROWS, _MOST_HASHED_ROWS = 0.05, 256, 100_000
_SETTINGS = (
    "learning_rate optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm bf16 fp16 "
    "label_smoothing_factor neftune_noise_alpha loss_type"
)


class Specialist:
    """All ranks call each method together."""

    def __init__(self, selector: Selector, start: str, cache: Path, resumed: str | None) -> None:
        """`resumed` names the specialist of the checkpoint being resumed, which must not change."""
        self.selector, self.trainer = selector, selector.trainer
        args, self.new = self.trainer.args, selector.sources[NEW]
        size = self.new.size or 0
        order = np.random.default_rng(selector.seed).permutation(size)
        held = min(math.ceil(_VALIDATION_SHARE * size), _MOST_VALIDATION_ROWS)
        self.validation_rows, self.training_rows = np.sort(order[:held]), np.sort(order[held:])
        epoch = math.ceil(len(self.training_rows) / selector.shape.rows)
        most = selector.config.specialist_max_steps or 3 * selector.total_steps()
        self.schedule = PlateauSchedule.fitting(epoch, most, args.get_warmup_steps(most))
        self._make = selector.candidate_maker()
        self._make.fraction = 1
        rows = [self._row(row).key for row in range(0, size, math.ceil(size / _MOST_HASHED_ROWS))]
        losses = (type(self.trainer).compute_loss, self.trainer.compute_loss_func)
        settings = [getattr(args, name, None) for name in _SETTINGS.split()] + [upstream.optimizer_recipe(self.trainer)]
        settings += [getattr(loss, "__qualname__", type(loss).__name__) for loss in losses]
        self.key = digest([start, rows, size, settings, vars(self.schedule), selector.seed, selector.shape.rows])
        self.folder = cache / "specialists" / (resumed or self.key)
        if resumed not in (None, self.key) and not self.folder.exists():
            raise ValueError(
                f"The checkpoint's specialist is not in {self.folder}, and these settings would train another."
            )

    def _row(self, row: int) -> Candidate:
        return self._make(Draw(NEW, row), self.new.rows[row])

    def obtain(self) -> tuple[Any, int]:
        """The specialist, from an earlier run or trained now, and how many steps it took."""
        if all(self.selector.ranks.gather((self.folder / RECORD_FILE).exists())):
            steps = read_stored(self.folder / RECORD_FILE, "specialist", FORMAT_VERSION)["steps"]
            self._say(f"Reusing the specialist in {self.folder}.")
            return self._load(), steps
        most, rows, run = self.schedule.end, self.selector.shape.rows, self.selector.total_steps()
        self._say(
            f"RoD has no reference_model, so it first trains a specialist on the new data: up to {most:,} plain steps "
            f"of {rows} rows, before its own {run:,}. It stops early once validation loss stops falling, needs room "
            f"for a second copy of the trainable weights, and is kept for reuse in {self.folder}."
        )
        weights, steps = self._train()
        free_memory()
        model = self._copy()
        model.load_state_dict(weights, strict=False)
        with self.selector.ranks.together():
            try:
                if self.trainer.args.should_save and not self.folder.exists():
                    self._save(model, steps)
            except OSError:
                if not (self.folder / RECORD_FILE).exists():  # Or else a run that shares the cache was first.
                    raise
        return model, steps

    def _save(self, model: Any, steps: int) -> None:
        with whole_folder(self.folder) as folder:
            if hasattr(model, "save_pretrained"):
                model.save_pretrained(folder)
            else:
                save_model(model, str(folder / "model.safetensors"))
            if self.trainer.processing_class is not None:
                self.trainer.processing_class.save_pretrained(folder)
            write_atomically(folder / RECORD_FILE, stored_json("specialist", FORMAT_VERSION, {"steps": steps}))

    def _say(self, message: str) -> None:
        if self.selector.ranks.index == 0:
            print(message, file=sys.stderr)

    def _copy(self) -> Any:
        return whole_copy(self.trainer.model, share_frozen=not has_engine(self.trainer))

    def _load(self) -> Any:
        model = self._copy()
        if hasattr(model, "load_adapter") and getattr(model, "peft_config", None):
            model.load_adapter(str(self.folder), model.active_adapter)
        elif hasattr(model, "save_pretrained"):
            saved = type(model).from_pretrained(self.folder, dtype="auto")
            model.load_state_dict({name: value for name, _, value in whole_weights(saved)}, strict=False)
        else:
            model.load_state_dict(load_file(self.folder / "model.safetensors"), strict=False)
        return model

    def _train(self) -> tuple[dict[str, torch.Tensor], int]:
        """By a twin of the user's trainer, so that its loss and optimizer are the user's too."""
        args = changed(
            self.trainer.args,
            max_steps=self.schedule.end,
            eval_strategy=IntervalStrategy.NO,
            save_strategy=SaveStrategy.NO,
            logging_strategy=IntervalStrategy.NO,
            eval_on_start=False,
            load_best_model_at_end=False,
            push_to_hub=False,
            dataloader_drop_last=False,
            train_sampling_strategy="random",
        )
        twin = upstream.twin_trainer(self.trainer, self._copy(), args)
        twin.train_dataset = _Subset(self.new.rows, self.training_rows)
        twin._replay = run = Run(ReplayConfig(), None, None)
        run.trainer, run.mixer = twin, Mixer(twin, [], ReplayConfig(), 0.0)
        ranks = self.selector.ranks
        own = [self._row(int(row)) for row in self.validation_rows[ranks.index :: ranks.count]]
        twin.add_callback(run)
        twin.add_callback(_Validation(self.schedule, self.selector, own))

        def create_scheduler(num_training_steps: int, optimizer: Any = None) -> Any:
            if twin.lr_scheduler is None or optimizer is not None:
                twin.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
                    optimizer or twin.optimizer, lambda step: self.schedule.rate(step)
                )
            return twin.lr_scheduler

        twin.create_scheduler = create_scheduler
        twin.train()
        weights = {name: value.to("cpu", copy=True) for name, _, value in whole_weights(twin.model, trained_only=True)}
        weights |= {name: value.cpu() for name, value in twin.model.named_buffers()}
        upstream.release(twin)
        return weights, twin.state.global_step


class _Subset(torch.utils.data.Dataset):
    def __init__(self, rows: Any, indices: Sequence[int] | np.ndarray) -> None:
        self.rows, self.indices = rows, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.rows[int(self.indices[index])]


class _Validation(TrainerCallback):
    def __init__(self, schedule: PlateauSchedule, selector: Selector, rows: list[Candidate]) -> None:
        self.schedule, self.selector, self.rows = schedule, selector, rows

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        selector = self.selector
        if self.schedule.wants_loss(state.global_step):
            runner = selector.runner(model)
            losses = [loss for loss in selector.ranks.interleave(mean_losses(runner, self.rows)) if loss is not None]
            self.schedule.observe(state.global_step, sum(losses) / max(len(losses), 1))
        control.should_training_stop |= state.global_step >= self.schedule.end
