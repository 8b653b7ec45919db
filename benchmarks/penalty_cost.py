"""What a penalty adds to the stock Trainer's step, and how many values it keeps.

    python -m benchmarks.penalty_cost DATA

Its cost does not depend on the rows in a step, so a small step shows the most of it. Estimating comes before the steps.
"""

import statistics
import tempfile
import time

from transformers import Trainer, default_data_collator

from benchmarks.common import alternate, hardware, load, parser, stepper
from benchmarks.distillation_cost import arguments
from benchmarks.frontier import ROWS, SMALL
from benchmarks.rod_cost import rows
from replay_trainer import ReplayConfig, ReplayTrainer
from replay_trainer.trainers.anchoring import Anchoring

HOOKS = Anchoring._before_step, Anchoring._after_step


def with_own_time(trainer, shares):
    """A stepper that also notes the time within the penalty's code, over the rest of that same step."""
    penalizer, spent = trainer._replay.penalizer, [0.0]

    def clocked(work):
        def call(*args, **kwargs):
            start = time.perf_counter()
            work(*args, **kwargs)
            spent[0] += time.perf_counter() - start

        return call

    for name in ("begin_step", "end_step"):
        setattr(penalizer, name, clocked(getattr(penalizer, name)))
    Anchoring._before_step, Anchoring._after_step = map(clocked, HOOKS)
    step = stepper(trainer)

    def measured():
        spent[0] = 0.0
        whole = step()
        shares.append(spent[0] / (whole - spent[0]))
        return whole

    return measured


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
            shares = []
            ours, stock = with_own_time(trainer, shares), stepper(make(Trainer))
            alternate(f"Step time, {name} / stock", ours, stock, settings.pairs)
            print(f"Its own time over the rest of the step: {statistics.median(shares):.2%}, at most {max(shares):.2%}")
            state = trainer._replay.penalizer._anchoring.state
            held = sum(tensor.numel() for tensors in state.values() for tensor in tensors)
            print(f"Values kept for each trainable parameter, {name}: {held / trainer.model.num_parameters():.2f}")


if __name__ == "__main__":
    main()
