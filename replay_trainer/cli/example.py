"""`replay-trainer example`: tunes a small model twice, plainly and with protection, and shows what each then says."""

from pathlib import Path
from typing import Any

import torch
from transformers import ProgressCallback
from transformers.models.auto.modeling_auto import AutoModelForCausalLM
from trl import SFTConfig

from replay_trainer.cli.hardware import cpu_defaults, has_fast_bfloat16
from replay_trainer.data.examples import example_path
from replay_trainer.data.loading import load_rows
from replay_trainer.data.rows import without_progress_bars
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.distributed import Ranks
from replay_trainer.inference.requests import Generation
from replay_trainer.inference.runner import Runner
from replay_trainer.methods.config import ReplayConfig
from replay_trainer.report.display import verdict_line
from replay_trainer.report.text import one_line
from replay_trainer.run.cards import PRIVATE_PAGE
from replay_trainer.trainers.sft import ReplaySFTTrainer

QUESTIONS = ("What is the capital of France?", "Can you help me capture a screenshot?")
_PROTECTED_EPOCHS, _PLAIN_EPOCHS = 2, 0.5  # Half of one is enough for plain training to do its damage.
_ANSWER_TOKENS = 20


class _BarOnly(ProgressCallback):
    def on_log(self, *_: Any, **__: Any) -> None:
        """Print no metrics, which would bury the answers."""


def _trainer(name: str, folder: Path, epochs: float, config: ReplayConfig, retention: object) -> ReplaySFTTrainer:
    is_half = has_fast_bfloat16()
    model = AutoModelForCausalLM.from_pretrained(
        name,
        dtype=torch.bfloat16 if is_half else torch.float32,
        # On a CPU, SDPA's backward pass in bfloat16 is far slower.
        attn_implementation=None if torch.accelerator.is_available() else "eager",
    )
    settings: dict[str, Any] = cpu_defaults(SFTConfig) | {"bf16": is_half, "num_train_epochs": epochs}
    settings |= {"learning_rate": 1e-3, "per_device_train_batch_size": 4}
    args = SFTConfig(str(folder), save_strategy="no", logging_strategy="no", report_to="none", **settings)
    rows = load_rows(example_path("tickets.train"))
    with without_progress_bars():
        trainer = ReplaySFTTrainer(model, args, train_dataset=rows, retention_dataset=retention, replay_config=config)
    trainer.remove_callback(ProgressCallback)
    trainer.add_callback(_BarOnly)
    return trainer


def _answers(trainer: ReplaySFTTrainer) -> list[str]:
    model = trainer.model
    assert model is not None
    encoder = Encoder.for_model(model, trainer.processing_class)
    prompts = (encoder.prompt_ids([{"role": "user", "content": question}], {}) for question in QUESTIONS)
    answers = Runner(model, encoder, len(QUESTIONS), Ranks()).answer(
        [Generation(ids, _ANSWER_TOKENS) for ids in prompts]
    )
    return [one_line(answer["text"]) + "..." * answer["cut"] for answer in answers]


def run(model: str, folder: Path) -> int:
    """Run the example, and return 1 if the protected model fails its check, or else 0."""
    if folder.exists() and any(folder.iterdir()) and not (folder / PRIVATE_PAGE).exists():
        raise ValueError(f"--out is {folder}, which is not empty. Name a new folder, so that nothing is lost.")
    print(f"Teaching {model} to route support tickets, in JSON.\n\n1. Plain training", flush=True)
    plain = _trainer(model, folder, _PLAIN_EPOCHS, ReplayConfig(lora_rank=16, replay_ratio=0), retention=False)
    plain.train()
    ruined = _answers(plain)
    del plain

    print("\n2. The same trainer, with its default protection", flush=True)
    retention = [example_path("tickets.test"), "smoke:tiny"]
    trainer = _trainer(model, folder, _PROTECTED_EPOCHS, ReplayConfig(lora_rank=16, retention_steps=0), retention)
    trainer.train()
    trainer.create_model_card(model_name=folder.name)
    trainer.save_model()
    report = trainer.retention_report()

    for question, before, after in zip(QUESTIONS, ruined, _answers(trainer), strict=True):
        print(f"\n{question}\n  plain:      {before}\n  protected:  {after}")
    task = report.slices["tickets"]
    print(f"\nOn {task.n} unseen tickets the protected model scores {task.score:.0f}, and the base {task.base:.0f}.")
    print(one_line(verdict_line(report)))
    if report.verdict == "inconclusive":
        print(f"This check is too short to show a pass. For a longer one: replay-trainer compare {model} {folder}")
    print(f"The model and its card are in {folder}. Every answer is in {folder / PRIVATE_PAGE}.")
    return int(report.verdict == "fail")
