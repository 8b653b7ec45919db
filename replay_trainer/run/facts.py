"""The facts about the model, the new rows and the machine that `AutoRule` decides by."""

import re
from collections.abc import Mapping
from functools import cached_property
from itertools import islice
from statistics import median

import psutil
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from replay_trainer.data.columns import Row
from replay_trainer.data.model_kinds import IGNORED, inner_model, is_regression
from replay_trainer.data.rows import can_be_read_twice, each_row, size_of
from replay_trainer.distributed import whole_shape
from replay_trainer.models.lora import has_fresh_adapter
from replay_trainer.replay.self_replay.given_prompts import Exchange, training_exchanges
from replay_trainer.run.scope import ChatProfile, chat_profile
from replay_trainer.scoped import private_rng
from replay_trainer.training.backend import TrainerBackend

_SAMPLED_ROWS = 128
_TOKEN_COLUMNS = ("input_ids", "prompt_ids", "completion_ids", "chosen_ids", "rejected_ids")
_ADAM_BYTES = 8  # For each weight that trains.
_ACTIVATION_SHARE = 0.25  # Of the device's memory.


def device_memory(device: torch.device, processes: int) -> int:
    """Return a process's total memory in bytes. Free memory varies, and a resumed run must choose as before."""
    if device.type == "cuda" and torch.cuda.is_available():
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // processes


class RunFacts:
    """Sizes and capabilities of a run. All ranks must read the properties together."""

    def __init__(self, backend: TrainerBackend) -> None:
        self.backend = backend
        args = backend.args
        self.encoder = backend.encoder()
        self.step_rows = backend.micro_batch_size * args.gradient_accumulation_steps * backend.ranks.count
        self.is_language_model = self.encoder.kind == "causal" and backend.tokenizer is not None
        # A module of the user's own may return nothing but its loss.
        returns_logits = self.encoder.kind != "other" or isinstance(inner_model(backend.model), PreTrainedModel)
        self.can_distil = backend.has_logits and returns_logits and not is_regression(backend.model)
        self.model_name = type(inner_model(backend.model)).__name__

    @cached_property
    def can_write_rows(self) -> bool:
        """Whether the model can continue or answer the built-in prompts."""
        answers_text = self.encoder.kind == "seq2seq" and "input_ids" in self.encoder.inputs
        return self.is_language_model or (answers_text and isinstance(self.backend.tokenizer, PreTrainedTokenizerBase))

    @cached_property
    def has_outputs_to_keep(self) -> bool:
        """Whether the model's probabilities on the new rows mean something, which a new head's do not."""
        model = inner_model(self.backend.model)
        if not self.can_distil or self.backend.keeps_own_batches:
            return False
        if self.model_name not in (getattr(getattr(model, "config", None), "architectures", None) or ()):
            return False
        if self.encoder.kind == "seq2seq":
            return True
        if not self.model_name.endswith("Classification") or model.config.problem_type == "multi_label_classification":
            return False
        # A head that was replaced to fit another number of labels still has the zero bias that it was made with.
        head = [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-1]
        return head.bias is None or bool(head.bias.any())

    @cached_property
    def divides_by_gradient_size(self) -> bool:
        """Whether the optimizer is known to be Adam or one of its variants."""
        trainer = self.backend.trainer
        name = str(getattr(self.backend.args.optim, "value", self.backend.args.optim))
        if trainer.optimizer is not None:
            name = type(trainer.optimizer).__name__
        elif trainer.optimizer_cls_and_kwargs is not None:
            name = getattr(trainer.optimizer_cls_and_kwargs[0], "__name__", "")
        # Layer-wise optimizers step in the backward pass, and schedule-free ones average by the learning rate.
        return "adam" in name.lower() and not re.search("layerwise|schedule", name.lower())

    @cached_property
    def exchanges(self) -> list[Exchange]:
        """The first prompt and answer of some new rows, if they are text and the model is a causal one."""
        return training_exchanges(self.backend.original_train_rows) if self.is_language_model else []

    @cached_property
    def chat_profile(self) -> ChatProfile:
        """What the starting model shows of itself and of the training prompts, in a few forward passes."""
        if not (self.is_language_model and self.encoder.has_chat_template):
            return ChatProfile(knows_template=False, has_broad_prompts=False)
        engine = self.backend.engine
        with private_rng(0), engine.ready_to_score(self.backend.base_model) as model, engine.autocast():
            profile = chat_profile(model, self.encoder, self.exchanges)
        return engine.ranks.gather(profile)[0]

    @cached_property
    def steps(self) -> int:
        """The number of steps that the run would take without replay, or 0 if the trainer will refuse to start."""
        args = self.backend.args
        size = size_of(self.backend.trainer.train_dataset or []) or 0
        return args.max_steps if args.max_steps > 0 else round(args.num_train_epochs * size / self.step_rows)

    @cached_property
    def _sampled_rows(self) -> list[Row]:
        rows = self.backend.trainer.train_dataset
        if rows is None or not can_be_read_twice(rows) or not self.is_language_model:
            return []
        with private_rng(0):
            return [row for row in islice(each_row(rows), _SAMPLED_ROWS) if isinstance(row, Mapping)]

    @cached_property
    def row_tokens(self) -> float:
        """The median number of tokens in a new row or a preference pair. It is 0 unless the rows are tokenized."""
        return median([sum(len(row.get(name, ())) for name in _TOKEN_COLUMNS) for row in self._sampled_rows] or [0])

    @cached_property
    def labelled_tokens(self) -> float:
        """The median number of labelled tokens in a new row. It is 0 unless the rows have `input_ids`."""
        labels = [row.get("labels", row["input_ids"]) for row in self._sampled_rows if "input_ids" in row]
        return median([sum(int(label != IGNORED) for label in row) for row in labels] or [0])

    @cached_property
    def _sizes(self) -> tuple[int, int, int]:
        """The bytes of all weights, the bytes of the trainable weights, and the number of trainable weights."""
        total_bytes = trainable_bytes = trainable_count = 0
        for weight in self._weights:
            count = whole_shape(weight).numel()
            total_bytes += count * weight.element_size()
            if weight.requires_grad:
                trainable_bytes += count * weight.element_size()
                trainable_count += count
        return total_bytes, trainable_bytes, trainable_count

    @property
    def _weights(self) -> list[torch.nn.Parameter]:
        return list(self.backend.model.parameters())

    @cached_property
    def teacher_bytes(self) -> int:
        """The memory that a distillation teacher adds on each device."""
        backend = self.backend
        total_bytes, trainable_bytes, _ = self._sizes
        if backend.reference_model is not None or (has_fresh_adapter(backend.model) and not backend.base.is_given):
            return 0
        if backend.engine.manages_weights or backend.base.is_given:
            return total_bytes // (backend.ranks.count if backend.engine.shards_weights else 1)
        return trainable_bytes

    @cached_property
    def teacher_fits(self) -> bool:
        """Whether the teacher fits on every rank, beside the weights, their gradients and Adam's moments."""
        engine = self.backend.engine
        total_bytes, trainable_bytes, count = self._sizes
        ranks = engine.ranks.count
        used = total_bytes / (ranks if engine.shards_weights else 1)
        used += (trainable_bytes + _ADAM_BYTES * count) / (ranks if engine.manages_weights else 1)
        devices = {weight.device for weight in self._weights if weight.device.type == "cuda"} or {engine.device}
        available = (1 - _ACTIVATION_SHARE) * sum(device_memory(device, ranks) for device in devices)
        return not self.teacher_bytes or all(engine.ranks.gather(used + self.teacher_bytes <= available))
