"""Target loss against forgetting for each method, at equal trained tokens: pythia-14m on German law.

    python -m benchmarks.frontier DATA [ARM ...]

Each arm's result is saved as it ends, and an arm that has one is skipped. The table and the plot cover the saved arms.
Choose settings with `--split validation`.
"""

import json
import sysconfig
import time
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoTokenizer, PrinterCallback, TrainingArguments, default_data_collator

from benchmarks.common import Plain, blocks, by_name, hardware, load, parser, read
from benchmarks.frontier_report import budget_table, plot, table
from benchmarks.peers import Shield, Weighted, with_corda, with_osf
from replay_trainer import ReplayConfig, ReplayTrainer, RoDConfig, RoDTrainer, interpolate
from replay_trainer.distributed.copies import readers
from replay_trainer.evaluate import compare
from replay_trainer.files import write_atomically
from replay_trainer.methods.filtering import FILTER_ROWS, filtered_blocks, unpadded_batches
from replay_trainer.methods.filtering.streaming import BlockwiseModel

SMALL, LARGE = "EleutherAI/pythia-14m", "EleutherAI/pythia-70m"
STEPS, ROWS, LEARNING_RATE, CHEAP_FRACTION = 200, 16, 4e-5, 0.2
MIXED_AUTO = {"auto": True, "replay_mode": "mixed", "step_scale": 1}
NEW_BLOCKS, SOURCE_BLOCKS, SLICE_BLOCKS = 1600, 800, 64
# The same two epochs over a quarter of the data, since a step of the larger model costs five times as much.
SHORT = {"steps": STEPS // 4, "blocks": NEW_BLOCKS // 4}


def distilled(kind, ratio, kl, own):
    """An arm named by its replay percentage, its KL weight and the weight of the replay rows' own loss."""
    config = {"replay_kl_weight": kl, "replay_weight": own}
    return {f"{kind}_{100 * ratio:g}_{kl:g}_{own:g}": {"ratio": ratio, "config": config, "self": kind == "self"}}


def taught(kl):
    return {"replay_kl_weight": kl, "replay_weight": 0.5}


def faster(name, times, **arm):
    """An arm at so many times the learning rate."""
    return {f"{name}_x{times}": arm | {"learning_rate": times * LEARNING_RATE}}


ARMS = {
    "no_replay": {},
    "lower_rate": {"learning_rate": LEARNING_RATE / 4},
    "fewer_steps": {"steps": STEPS // 4},
    **{f"merge_{weight}": {"merge": weight} for weight in (0.2, 0.4, 0.6, 0.8)},
    **{f"fixed_{100 * ratio:g}": {"ratio": ratio} for ratio in (0.0625, 0.125, 0.25)},
    "rod": {"rod": {}},
    "cheap_rod": {"rod": {"score_fraction": CHEAP_FRACTION}},
    "rod_preference_1.25": {"rod": {"replay_preference": 1.25}},
    **{
        f"ablation_{rule}": {"rod": {"selection": rule, "replay_ratio": 0.125}}
        for rule in ("uniform", "within_replay", "each_side")
    },
    **{name: arm for kl in (1, 2, 3, 4, 20, 28) for name, arm in distilled("kl", 0.125, kl, 0.5).items()},
    **distilled("kl", 0.25, 10, 0.5),
    **distilled("self", 0.125, 3, 0),
    **{f"budget_{budget}": {"ratio": 0.125, "budget": budget} for budget in (0.05, 0.1, 0.2)},
    **{
        f"{name}_{pull:g}": {"penalty": {"ewc_importance": kind, "ewc_pull": pull}}
        for name, kind, pulls in [("ewc", "fisher", (0.1, 0.5)), ("mas", "mas", (0.1, 0.5))]
        for pull in pulls
    },
    # Adapters are usually trained at ten times the rate of whole weights.
    **{f"lora_{rank}": {"config": {"lora_rank": rank}, "learning_rate": 10 * LEARNING_RATE} for rank in (2, 8, 32)},
    **{name: arm for times in (0.125, 1) for name, arm in faster("dft", times, weighting="chance").items()},
    **{name: arm for times in (0.5, 1, 2) for name, arm in faster("eaft", times, weighting="entropy").items()},
    **{name: arm for times in (4, 16) for name, arm in faster("osf", times, osf=0.75).items()},
    **{name: arm for times in (4, 16) for name, arm in faster("corda", times, corda=32).items()},
    **{
        name: arm
        for strength, kl, times in [(4, 10, 4), (1, 6, 2), (16, 10, 8)]
        for name, arm in faster(
            f"shield_{strength}_{kl}", times, shield=strength, ratio=0.125, config=taught(kl)
        ).items()
    },
    **{
        name: arm
        for kl, times in [(12, 2), (30, 4)]
        for name, arm in faster(f"kl_12.5_{kl}_0.5", times, ratio=0.125, config=taught(kl)).items()
    },
    "auto_added": {"config": {"auto": True}, "rows": 14},  # Two replay rows are added to each step.
    "auto": {"config": MIXED_AUTO},
    **{f"auto_budget_{budget}": {"config": MIXED_AUTO, "budget": budget} for budget in (0.05, 0.1, 0.2)},
    # What a budget's fallback could do with a protected run.
    **{f"back_merge_{weight}": {"merge": weight, "of": "kl_12.5_3_0.5"} for weight in (0.6, 0.8)},
    **{f"back_filter_{strength}": {"filter": strength, "of": "kl_12.5_3_0.5"} for strength in (0.25, 1)},
    "short_no_replay": SHORT,
    "short_rod": {**SHORT, "rod": {}, "specialist": "short_no_replay"},
    "70m_curriculum": {**SHORT, "model": LARGE, "follows": "short_rod"},
    "70m_fixed_12.5": {**SHORT, "model": LARGE, "ratio": 0.125},
}
HEADLINE = ("fixed_12.5", "rod", "kl_12.5_3_0.5", "self_12.5_3_0", "budget_0.05", "budget_0.1", "budget_0.2")
ARMS = {
    name + suffix: arm | seed
    for name, arm in ARMS.items()
    for suffix, seed in [("", {}), ("@1", {"seed": 1}), ("@2", {"seed": 2})]
    if not seed or name in (HEADLINE if suffix == "@1" else ()) or name in ("rod", "auto")
}


def sample(rows, count):
    return rows.shuffle(seed=0).select(range(min(count, len(rows))))


def training_data(folder, tokenizer):
    new = blocks((row["text"] for row in read(folder / "german_law.train.jsonl")), tokenizer)
    replay = by_name(read(folder / "replay.jsonl"), "source", tokenizer)
    return sample(new, NEW_BLOCKS), {name: sample(rows, SOURCE_BLOCKS) for name, rows in replay.items()}


def held_out(folder, tokenizer):
    """Slices named `split/name`. Python source, which no replay source covers, comes from the standard library."""
    modules, slices = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")), {}
    for start, (split, file) in enumerate({"validation": "retention.validation", "test": "retention"}.items()):
        found = by_name(read(folder / f"{file}.jsonl"), "slice", tokenizer)
        found["uncovered"] = blocks((path.read_text("utf-8")[:8000] for path in modules[start::6]), tokenizer)
        slices |= {f"{split}/{name}": sample(rows, SLICE_BLOCKS) for name, rows in found.items()}
        target = blocks((row["text"] for row in read(folder / f"german_law.{split}.jsonl")), tokenizer)
        slices[f"{split}/target"] = sample(target, 2 * SLICE_BLOCKS)
    return slices


class Frontier:
    """The no-replay arm is also RoD's specialist and the merges' tuned model."""

    def __init__(self, data, work):
        self.work, self.tokenizer = work, AutoTokenizer.from_pretrained(SMALL)
        self.new, self.replay = training_data(data / "cpt", self.tokenizer)
        self.slices = held_out(data / "cpt", self.tokenizer)

    def trainer(self, name, arm):
        steps = arm.get("steps", STEPS)
        args = TrainingArguments(
            self.work / name,
            max_steps=steps,
            per_device_train_batch_size=arm.get("rows", ROWS),
            learning_rate=arm.get("learning_rate", LEARNING_RATE),
            lr_scheduler_type="warmup_stable_decay",
            lr_scheduler_kwargs={"num_decay_steps": steps // 5},
            seed=arm.get("seed", 0),
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            disable_tqdm=True,
        )
        new = self.new.select(range(arm["blocks"])) if "blocks" in arm else self.new
        model, old = load(arm.get("model", SMALL)), [row for rows in self.replay.values() for row in sample(rows, 42)]
        model = with_osf(model, arm["osf"]) if "osf" in arm else model
        model = with_corda(model, arm["corda"], old) if "corda" in arm else model
        shared = (model, args, default_data_collator, new, None, self.tokenizer)
        if "follows" in arm:
            trace = self.trained(arm["follows"]) / "_replay/selection_trace.safetensors"
            return RoDTrainer(*shared, replay_dataset=self.replay, replay_config=RoDConfig(selection_trace=str(trace)))
        if "rod" not in arm:
            settings, retention = arm.get("config", {}) | arm.get("penalty", {}), None
            if "budget" in arm:
                settings = settings | {"max_drop": arm["budget"], "keep_budget": True, "retention_steps": 0}
                settings = {"on_budget_miss": "repair"} | settings
                retention = {name: self.slices[f"test/{name}"] for name in self.replay}
            if settings.get("auto"):  # Every arm is scored afterwards.
                settings = settings | {"retention_steps": 0}
                retention = retention or {"any": sample(self.slices["validation/web"], 2)}
            trainer = (Weighted if "weighting" in arm else ReplayTrainer)(
                *shared,
                replay_dataset="self" if arm.get("self") else self.replay,
                retention_dataset=retention,
                replay_config=ReplayConfig(
                    replay_ratio=None if settings.get("auto") else arm.get("ratio", 0), **settings
                ),
                methods=[Shield(arm["shield"], list(sample(new, len(old))), old)] if "shield" in arm else [Plain()],
            )
            trainer.weighting = arm.get("weighting")
            return trainer
        rule = arm["rod"].get("selection", "joint")
        config = RoDConfig(**arm["rod"], reference_cache_dir=None if rule == "uniform" else str(self.work / "cache"))
        reference = self.trained(arm.get("specialist", "no_replay")) if rule in ("joint", "each_side") else None
        return RoDTrainer(*shared, replay_dataset=self.replay, replay_config=config, reference_model=reference)

    def trained(self, name):
        """The folder of an arm's model, which is trained now unless it is there."""
        folder = self.work / name
        if not (folder / "trained.json").exists():
            trainer = self.trainer(name, ARMS[name])
            trainer.remove_callback(PrinterCallback)
            trainer.train()
            if ARMS[name].keys() & {"osf", "corda"}:  # Both have rewritten the model beneath them.
                trainer.model.merge_and_unload().save_pretrained(folder)
            else:
                trainer.save_model()
            trainer.state.save_to_json(folder / "trainer_state.json")
            training = trainer._replay.reporter.report().training
            write_atomically(folder / "trained.json", json.dumps({**training, "compute": compute(trainer, ARMS[name])}))
        return folder

    def filtered(self, tuned, strength):
        base = load(SMALL)
        old = [row for rows in zip(*self.replay.values(), strict=False) for row in rows]
        old, new = (
            BlockwiseModel(model, unpadded_batches(list(islice(rows, FILTER_ROWS)), model), model.device)
            for model, rows in ((base, old), (tuned, self.new))
        )
        parts = filtered_blocks(old, new, readers(base), readers(tuned), [strength])
        tuned.load_state_dict({name: value for _, weights in parts for name, value in weights.items()})
        return tuned

    def result(self, name):
        arm = ARMS[name]
        folder = self.trained(arm.get("of", "no_replay" if "merge" in arm else name))
        tuned = interpolate(SMALL, folder, arm["merge"]) if "merge" in arm else folder
        if "filter" in arm:
            tuned = self.filtered(load(folder), arm["filter"])
        options = {"dtype": "float32", "cache": self.work / "cache", "progress": False}
        report = compare(arm.get("model", SMALL), tuned, self.slices, self.tokenizer, **options)
        scores = {
            key: {"loss": round(found.score, 4), "drop": round(found.drop, 4), "high": round(found.high, 4)}
            for key, found in report.slices.items()
        }
        training = json.loads((folder / "trained.json").read_text())
        if "follows" in arm:  # The small run's cost, in the large model's terms.
            sizes = [
                load(model).num_parameters() - load(model).get_input_embeddings().weight.numel()
                for model in (SMALL, LARGE)
            ]
            small = json.loads((self.trained(arm["follows"]) / "trained.json").read_text())
            training["compute"] += small["compute"] * sizes[0] / sizes[1]
        shares = [round(sum(w["shares"].values()), 4) for w in training.get("selection", {}).get("windows", [])]
        share = training["trained"].get("row_share", 0)
        return {
            "arm": arm,
            "hardware": hardware(),
            "compute": training["compute"],
            "share": share,
            "shares": shares,
            "slices": scores,
            **({"lambda": training["settings"]["ewc_lambda"]} if "penalty" in arm else {}),
            **({"fallback": training["steering"]["fallback"]} if "budget" in arm else {}),
        }


def compute(trainer, arm):
    """Rows through the model, a forward pass counting a third of a trained row, over the plain arm's.

    It counts the specialist, reference losses as if none were cached, the teacher, writing rows, importance and
    steering.
    """
    rows, run = trainer.state.global_step * ROWS, trainer._replay
    plain = (SHORT["steps"] if "blocks" in arm else STEPS) * ROWS
    if "rod" in arm:
        selector = run.policy
        scored = sum(selector.is_scored) * sum(step.offered for step in selector.trace.steps)
        scored += sum(map(len, selector.references))
        rows += scored * selector.config.score_fraction / 3 + selector.is_scored[0] * plain
    if "distillation" in run.methods:
        rows += sum(run.policy.ledger.state_dict()["rows"][1:]) / 3
    rows += (run.plan.rows.written or 0) / 3
    if "penalty" in arm:
        rows += run.plan.config.ewc_rows
    if run.plan.config.lora_rank or "corda" in arm:  # Frozen weights get no gradient.
        rows *= 2 / 3
    if items := run.context.validation_items:
        checks = len(run.reporter.report().training["steering"]["history"])
        rows += (1 + checks) * len(items.suite.requests) / 3
    return rows / plain


def main():
    flags = parser(__doc__)
    flags.add_argument("arms", nargs="*", default=list(ARMS), help=f"by default all: {', '.join(ARMS)}")
    flags.add_argument("--work", type=Path, default=Path("outputs/frontier"), help="for models and caches")
    flags.add_argument("--results", type=Path, default=Path(__file__).parent / "frontier_results")
    flags.add_argument("--split", choices=["validation", "test"], default="test")
    settings = flags.parse_intermixed_args()
    if unknown := set(settings.arms) - ARMS.keys():
        flags.error(f"There is no arm {unknown.pop()}.")
    paths, frontier = {name: settings.results / f"{name}.json" for name in ARMS}, None
    for name in settings.arms:
        if not paths[name].exists():
            frontier, start = frontier or Frontier(settings.data, settings.work), time.perf_counter()
            write_atomically(paths[name], json.dumps(frontier.result(name)) + "\n")
            print(f"{name} took {time.perf_counter() - start:.0f} s", flush=True)
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    print(table(results, settings.split))
    if any("fallback" in result for result in results.values()):
        print(f"\n{budget_table(results)}")
    write_atomically(settings.results / f"{settings.split}.png", plot(results, settings.split))


if __name__ == "__main__":
    main()
