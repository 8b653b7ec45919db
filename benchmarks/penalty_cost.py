"""What a penalty adds to the stock Trainer's step, and how many values it keeps.

    python -m benchmarks.penalty_cost DATA

Its cost does not depend on the rows in a step, so a small step shows the most of it. Estimating comes before the steps.
"""

import tempfile

from transformers import Trainer, default_data_collator

from benchmarks.common import alternate, hardware, load, parser, stepper
from benchmarks.distillation_cost import arguments
from benchmarks.frontier import ROWS, SMALL
from benchmarks.rod_cost import rows
from replay_trainer import ReplayConfig, ReplayTrainer


def main():
    flags = parser(__doc__)
    flags.add_argument("--pairs", type=int, default=12)
    flags.add_argument("--rows", type=int, default=ROWS, help="in a step")
    settings = flags.parse_args()
    print(f"{SMALL}, {settings.rows} rows of 128 tokens; {hardware()}")
    new, replay = rows(settings.data)
    with tempfile.TemporaryDirectory() as folder:
        still = arguments(folder, 0, 1, learning_rate=0)
        timed = arguments(folder, settings.pairs + 1, settings.rows)

        def make(cls=ReplayTrainer, args=timed, **config):
            options = {"replay_config": ReplayConfig(ewc_lambda=1, **config)} if config else {}
            return cls(load(SMALL), args, default_data_collator, new, **options)

        # SI needs an earlier task to have a penalty. One step at a rate of 0 leaves the model that the file is for.
        first = make(args=still, ewc_importance="si")
        first.train()
        first.save_importance(f"{folder}/si")
        for name, trainer in {
            "Fisher": make(ewc_dataset=replay, ewc_rows=6),
            "SI": make(ewc_importance="si", ewc_importance_file=f"{folder}/si"),
        }.items():
            alternate(f"Step time, {name} / stock", stepper(trainer), stepper(make(Trainer)), settings.pairs)
            state = trainer._replay.penalizer._anchoring.state
            held = sum(tensor.numel() for tensors in state.values() for tensor in tensors)
            print(f"Values kept for each trainable parameter, {name}: {held / trainer.model.num_parameters():.2f}")


if __name__ == "__main__":
    main()
