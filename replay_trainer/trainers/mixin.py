"""The hooks that add replay and retention to a `Trainer` subclass."""

import inspect
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from transformers import Trainer, TrainingArguments, set_seed

from replay_trainer.config import ReplayConfig, RoDConfig
from replay_trainer.data.batching import MixedLoader, Pass
from replay_trainer.data.sources import Truncation
from replay_trainer.distributed import accumulating
from replay_trainer.evaluate.report import Report
from replay_trainer.files import PathLike
from replay_trainer.methods.lora import Adapter
from replay_trainer.scoped import patched
from replay_trainer.trainers import checkpoints, sft_data, upstream
from replay_trainer.trainers.run import Run

_Base = Trainer if TYPE_CHECKING else object


def given(scope: dict[str, Any]) -> dict[str, Any]:
    """An `__init__`'s arguments from its `locals()`, to pass on without listing them twice."""
    return {name: value for name, value in scope.items() if name not in ("self", "__class__")}


class ReplayMixin(_Base):  # type: ignore[misc,valid-type]
    """Adds replay and a retention report to the trainer that follows it: `class Mine(ReplayMixin, Seq2SeqTrainer)`.

    With none of its arguments, the trainer is its parent, bit for bit.

    Args:
        replay_dataset: Rows to mix into training: a dataset, a path, a Hub id, or a dict of those by source name.
        retention_dataset: Held-out rows to measure forgetting on, given likewise; also `"smoke"` or a `Slice`.
        replay_config: The settings.
        peft_config: A PEFT adapter to add to the model.
    """

    _config_class: type[ReplayConfig] = ReplayConfig

    def __init__(
        self,
        *args: Any,
        replay_dataset: Any = None,
        retention_dataset: Any = None,
        replay_config: ReplayConfig | None = None,
        **kwargs: Any,
    ) -> None:
        self.replay_config = self._own_config(replay_config)
        self._replay = self._make_run(replay_dataset, retention_dataset, kwargs)
        self._replay_adapter = Adapter(self.replay_config.lora_rank, kwargs.pop("peft_config", None))
        if self._replay_adapter.is_wanted:
            args, kwargs = self._with_adapter(list(args), kwargs)
        super().__init__(*args, **kwargs)
        self._replay.attach(self)

    @classmethod
    def _own_config(cls, config: ReplayConfig | None) -> ReplayConfig:
        """A `RoDConfig` is a `ReplayConfig` too, but another trainer would ignore its further settings."""
        wanted = cls._config_class
        config = wanted() if config is None else config
        if not isinstance(config, wanted) or isinstance(config, RoDConfig) != (wanted is RoDConfig):
            raise TypeError(f"{cls.__name__}'s replay_config is a {wanted.__name__}, not a {type(config).__name__}.")
        return config

    def _make_run(self, replay_dataset: Any, retention_dataset: Any, kwargs: dict[str, Any]) -> Run:
        return Run(self.replay_config, replay_dataset, retention_dataset)

    def _with_adapter(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        holder, key = (args, 0) if args and "model" not in kwargs else (kwargs, "model")
        model = args[0] if holder is args else kwargs.get("model")
        if kwargs.get("optimizers", (None,))[0] is not None:
            raise ValueError("An optimizer made beforehand would miss the new adapter. Use optimizer_cls_and_kwargs.")
        if upstream.is_sft(self) or "peft_config" in inspect.signature(super().__init__).parameters:
            kwargs["peft_config"] = self._replay_adapter.config_for(model)
        elif model is not None:
            training = next(
                (found for found in (*args, *kwargs.values()) if isinstance(found, TrainingArguments)), None
            )
            set_seed(TrainingArguments.seed if training is None else training.seed)  # The same start on every rank.
            holder[key] = self._replay_adapter.add_to(model, training)  # type: ignore[index]
        return tuple(args), kwargs

    def call_model_init(self, trial: Any = None) -> torch.nn.Module:
        model = super().call_model_init(trial)
        model = self._replay_adapter.add_to(model, self.args) if self._replay_adapter.is_wanted else model
        if self._replay.is_training:
            self._replay.start_from(model)
        return model

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's hook. For what is trained on, it also counts the rows that truncation cuts or drops."""
        run = self._replay
        if len(args) != 5 or not upstream.is_sft(self):
            return self._prepare_as_parent(dataset, *args, **kwargs)
        tokenizer, settings, packing, formatting_func, name = args
        if is_trained := name == "train" and run.raw_new_rows is None:
            run.raw_new_rows = dataset
        if not run.is_on:
            return self._prepare_as_parent(dataset, *args, **kwargs)
        run.stop_clock(tokenizer, settings)
        truncation = Truncation("train_dataset", settings.max_length) if is_trained else None
        run.truncations += [truncation] if truncation else []
        preparer = sft_data.Preparer(self, tokenizer, settings, packing, name, run.template_time)
        return preparer.given(dataset, formatting_func, truncation)

    def _prepare_as_parent(self, *args: Any, **kwargs: Any) -> Any:
        return super()._prepare_dataset(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        """With replay on, each item is a micro-batch as a list of passes, whose `inputs` are the collated rows."""
        return self._replay.mixer.loader() if self._replay.mixer else super().get_train_dataloader()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, MixedLoader):
            return dataloader.skip(num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def num_examples(self, dataloader: Any) -> int:
        return dataloader.sampler.size or 0 if isinstance(dataloader, MixedLoader) else super().num_examples(dataloader)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        mixer = self._replay.mixer
        if mixer is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        if not isinstance(self.callback_handler.train_dataloader, MixedLoader):
            raise RuntimeError("Replay happens in get_train_dataloader, so an override must return super()'s loader.")
        weighted, tokens = mixer.next_step(epoch_iterator, num_batches)
        self._replay.pending = deque(weighted)
        return [passes[0][0].inputs for passes in weighted], torch.tensor(tokens)

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """Rows that differ in weight or collator take separate passes. `inputs` is the first."""
        if not self._replay.pending:
            return super().training_step(model, inputs, num_items_in_batch)
        projector = self._replay.projector
        if projector:
            with accumulating(self, model), patched(self._replay, distiller=None), upstream.unlogged(self):
                projector.take_memories(lambda batch, share: self._weighted_pass(model, batch.inputs, batch, share))
        (first, share), *others = self._replay.pending.popleft()
        losses = []
        for batch, own_share in others:
            with accumulating(self, model):
                losses.append(self._weighted_pass(model, batch.inputs, batch, own_share))
            upstream.count_extra_pass(self, batch.inputs)
        loss = sum(losses, self._weighted_pass(model, inputs, first, share))
        if projector and not self._replay.pending:
            projector.project()
        return loss

    def _weighted_pass(self, model: torch.nn.Module, inputs: Any, batch: Pass, share: float) -> torch.Tensor:
        """Scale whatever `compute_loss` is in force, so that users' losses and models need know nothing of replay.

        It is told that this pass is the whole step on a single process. Then it returns the pass's mean, whether or
        not the model heeds `num_items_in_batch`.
        """
        compute_loss, distiller = self.compute_loss, self._replay.distiller

        def weighted(model: torch.nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
            def own() -> torch.Tensor:
                loss = compute_loss(model, inputs, *args, **kwargs)
                return loss * share if share else loss.nan_to_num(0, 0, 0) * 0  # A mean over no tokens is NaN.

            return distiller.with_kl(batch, inputs, own) if distiller else own()

        takes_count = "labels" in inputs and (self.model_accepts_loss_kwargs or self.compute_loss_func is not None)
        count = torch.full((), max(sum(batch.tokens), 1), device=self.args.device) if takes_count else None
        with (
            patched(self, compute_loss=weighted, current_gradient_accumulation_steps=1),
            patched(self.args, average_tokens_across_devices=False),
            upstream.only_labelled_positions(self),
        ):
            return super().training_step(model, inputs, count)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update(self._replay.logs())
        super().log(logs, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """With the retention figure that `metric_for_best_model` names, if it names one."""
        figure = self._replay.figure_for(kwargs.get("metric_key_prefix", "eval"))  # First: logging flushes TRL's means.
        output = super().evaluation_loop(*args, **kwargs)
        output.metrics.update(figure)
        return output

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train as the parent does, and then measure the weights that it leaves."""
        run = self._replay
        if run.is_on:
            resume_from_checkpoint = checkpoints.to_resume(self, resume_from_checkpoint)
            run.prepare(resume_from_checkpoint)
        with run.training():
            result = super().train(resume_from_checkpoint, *args, **kwargs)
        run.finish()
        return result

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """Trainer takes one step too many if it resumes a run that reached `max_steps` within an epoch."""
        if self._replay.is_on and self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)

    def retention_report(self) -> Report:
        """The drop on each slice, from the starting model to the weights that training left or that were last saved."""
        if self._replay.tracker is None:
            raise ValueError("There is no retention report without retention_dataset. Pass one to the trainer.")
        if self.args.world_size == 1:  # With more ranks, a call from one alone would hang.
            self._replay.measure_current_weights()
        if self._replay.tracker.tuned is None:
            raise ValueError("There is no retention report yet. Call train() first.")
        return self._replay.report()

    def save_importance(self, path: PathLike) -> None:
        """Write the penalty's importance to a file, for `ewc_importance_file`. All ranks must call this.

        Before `train` it is estimated now. After it, SI's and online EWC's include the task that was just trained.
        """
        if self._replay.penalizer is None:
            raise ValueError("There is no importance without a penalty. Set ewc_lambda, ewc_pull or ewc_gamma.")
        self._replay.penalizer.save_importance(path)

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        with checkpoints.writing(self, trial) if self._replay.is_on else nullcontext():
            super()._save_checkpoint(model, trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save as the parent does, with the retention section in the folder's card."""
        if _internal_call and output_dir is not None:
            if self._replay.is_training:  # A checkpoint.
                self._replay.save_state(output_dir)
            super().save_model(output_dir, _internal_call)
            return
        folder = output_dir or self.args.output_dir
        self._measure_or_save(folder)
        self._replay.cards.before_saving(self, folder, has_report=self._replay.is_on)
        super().save_model(output_dir, _internal_call)
        self._replay.write_card(folder)

    def _measure_or_save(self, folder: str) -> None:
        try:
            self._replay.measure_current_weights()
        except BaseException as error:
            if self._replay.can_save():
                self._replay.cards.before_saving(self, folder, has_report=False)
                super().save_model(folder, _internal_call=True)
                error.add_note(f"The weights are saved in {folder}, with no report, and were not pushed.")
            raise

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write the parent's card, and add the retention section."""
        super().create_model_card(*args, **kwargs)
        self._replay.write_card(self.args.output_dir)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """Push as the parent does. With `push_on_budget_miss=False`, a model that failed stays here, with a warning."""
        if not self.replay_config.push_on_budget_miss:
            self._measure_or_save(self.args.output_dir)
            if self._replay.report().verdict in ("fail", None):
                warnings.warn(
                    "Nothing was pushed: the model failed its retention budget, or has no verdict yet.", stacklevel=2
                )
                return None
        return super().push_to_hub(*args, **kwargs)
