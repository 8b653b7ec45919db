"""Train tasks one after another, print how each one fared, and write a model and a card for each.

    accelerate launch recipes/task_sequence.py   # the example
    accelerate launch recipes/task_sequence.py --model_name_or_path MODEL --task_folder data --tasks march april \\
        --metric exact_match --buffer_size 200

A task's rows are `NAME.train.*` and `NAME.test.*` in the folder, and `NAME.validation.*` if there is one. Run it again
to resume, or with another task to add that. It takes TRL's flags, or `--config FILE.yaml`, and exits with the
worst verdict of its tasks. With no model or tasks of yours, or with `--example`, it runs the example, whose rows are
generated.
"""

import random
from dataclasses import dataclass, field
from pathlib import Path

import torch
from trl import SFTConfig, TrlParser

from replay_trainer import ReplayConfig, SequenceConfig, Task, train_sequence
from replay_trainer.evaluate import Ranking, Report, Slice

DEFAULTS = {"model_name_or_path": "EleutherAI/pythia-14m", "output_dir": "outputs/task_sequence"}
if not torch.cuda.is_available():
    DEFAULTS |= {"use_cpu": True, "bf16": False, "pad_to_multiple_of": None}
    DEFAULTS[f"{'activation' if hasattr(SFTConfig, 'activation_checkpointing') else 'gradient'}_checkpointing"] = False
EXAMPLE = {"metric": "greedy_match", "buffer_size": 30, "replay_ratio": 0.25, "plain_baseline": True}
EXAMPLE |= {"learning_rate": 2e-4, "num_train_epochs": 1, "save_strategy": "no"}
# For each of the example's tasks: its prompt, and the endings that each answer stands for.
KINDS = {
    "files": ("report_{}.{}\nLanguage:", {"Python": "py pyi", "C": "c h", "Markdown": "md", "shell": "sh bash"}),
    "units": ("{} {}\nQuantity:", {"length": "km mm ft", "mass": "kg mg oz", "time": "ms min h"}),
    "replies": ("GET /item/{} {}\nOutcome:", {"fine": "200 204", "moved": "301 302", "failed": "404 500 503"}),
}


@dataclass
class DataArguments:
    model_name_or_path: str | None = field(default=None, metadata={"help": "The model to start from."})
    tasks: list[str] | None = field(default=None, metadata={"help": "Their names, in order."})
    task_folder: str = field(default=".", metadata={"help": "Where their files are."})
    metric: str | None = field(default=None, metadata={"help": "How to score them, such as exact_match."})
    replay_dataset: list[str] | None = field(default=None, metadata={"help": "General rows to replay, or 'self'."})
    retention_dataset: list[str] | None = field(default=None, metadata={"help": "Files, Hub ids or 'standard'."})
    example: bool = field(default=False, metadata={"help": "Run the example on --model_name_or_path."})


def parse(defaults):
    parser = TrlParser((DataArguments, SFTConfig, ReplayConfig, SequenceConfig))
    parser.set_defaults_with_config(**defaults)
    data, *configs = parser.parse_args_and_config()
    data.tasks = [data.tasks] if isinstance(data.tasks, str) else data.tasks
    has_own = data.model_name_or_path != DEFAULTS["model_name_or_path"] or data.task_folder != "."
    if data.tasks is None and has_own and not data.example:
        parser.error("Give --tasks, the datasets to train on. To train on the example's, give --example.")
    return data, *configs


def example_task(name, metric):
    prompt, answers = KINDS[name]
    rng, endings = random.Random(name), [(end, answer) for answer, ends in answers.items() for end in ends.split()]
    drawn = zip(rng.sample(range(1000), 300), rng.choices(endings, k=300), strict=True)
    rows = [{"prompt": prompt.format(number, end), "completion": f" {answer}"} for number, (end, answer) in drawn]
    return Task(name, rows[60:], Slice(rows[:60], metric=metric))


def own_task(name, data):
    def file(side):
        found = [path for path in Path(data.task_folder).iterdir() if path.stem.lower() == f"{name}.{side}".lower()]
        if len(found) > 1 or (side == "test" and not found):
            raise SystemExit(f"{data.task_folder} should have one file {name}.{side}.*, and has {len(found)}.")
        return found[0] if found else None

    return Task(name, file("train"), Slice(file("test"), metric=data.metric), validation=file("validation"))


def main():
    data, training, replay, sequence = parse(DEFAULTS)
    if data.tasks is None:
        data, training, replay, sequence = parse(DEFAULTS | EXAMPLE)
    tasks = [own_task(name, data) for name in data.tasks or ()] or [example_task(name, data.metric) for name in KINDS]
    report = train_sequence(
        data.model_name_or_path,
        tasks,
        training,
        replay_config=replay,
        sequence_config=sequence,
        replay_dataset=data.replay_dataset,
        retention_dataset=data.retention_dataset,
    )
    if training.process_index == 0:
        print(f"{report}\n\nThe last model and its card are in {Path(training.output_dir, report.sequence.tasks[-1])}.")
    paths = {task.name: Path(training.output_dir, task.name, "retention/report.json") for task in tasks}
    others = {name: Report.load(path) for name, path in paths.items() if path.exists()}
    for name in (name for name, own in others.items() if own.exit_code and training.process_index == 0):
        print(f"The model after the task {name} has the verdict: {others[name].verdict}.")
    return Ranking(others | {"last": report}).exit_code


if __name__ == "__main__":
    if exit_code := main():
        raise SystemExit(exit_code)
