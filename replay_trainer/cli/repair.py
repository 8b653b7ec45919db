"""`replay-trainer repair`. Heavy imports wait until it runs."""

import argparse
from contextlib import suppress
from functools import partial

from replay_trainer.cli.compare import ADAPTER_BASE_HELP, EXIT_HELP, add_slice_flags, budget_of, slices_of
from replay_trainer.config import DEFAULT_BATCH_SIZE


def add_repair(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the `repair` subcommand and its flags."""
    parser = commands.add_parser(
        "repair",
        help="bring back what a tuned model or adapter forgot",
        description="Trains briefly, with the base model as the teacher. For several GPUs, start it as `accelerate "
        "launch -m replay_trainer repair ...`.",
        epilog=EXIT_HELP,
    )
    parser.set_defaults(run=_repair)
    add = parser.add_argument
    add_several = partial(parser.add_argument, nargs="+", action="extend", metavar="DATA")
    add("base", help="the folder or Hub id of the model before fine-tuning")
    add("tuned", help="the folder or Hub id of a model, checkpoint or PEFT adapter")
    add_several("--new-data", required=True, help="a sample of what it was tuned on")
    add("--out", required=True, metavar="DIR", help="a new or empty folder, or that of an interrupted repair")
    add_several("--replay", help="rows of what the base knew (default: 'self', rows that the base generates)")
    add_slice_flags(parser)
    add("--scope", choices=["task", "everywhere"], help="'everywhere' keeps a new style or language (default: chosen)")
    add("--distill-steps", type=int, help="steps of training (default: until forgetting stops falling); 0 only filters")
    add("--filter-strength", type=float, help="higher removes more of the change; 0 only trains (default: chosen)")
    add("--learning-rate", type=float, help="default: chosen from the size of the tune's weight change")
    add(
        "--keep-gain",
        type=float,
        default=0.97,
        help="without --max-drop, the share of the improvement on --new-data to keep (%(default)s)",
    )
    add("--adapter-base", metavar="MODEL", help=ADAPTER_BASE_HELP)
    add("--tokenizer", help="one tokenizer for both models (default: each one's own)")
    add(
        "--max-length",
        type=int,
        help="the most tokens of a row to learn from (default: 2048, or the context if shorter)",
    )
    add("--batch-size", type=int, default=DEFAULT_BATCH_SIZE, help="the most rows scored in a pass (%(default)s)")
    add("--dtype", choices=["float32", "bfloat16", "float16", "auto"], help="default: float32, or bfloat16 on a GPU")
    add("--device", help="such as cpu, cuda:1 or auto (default: a GPU if there is one)")
    add("--load-in-4bit", action="store_true", help="quantize the model beneath an adapter, as QLoRA does")
    add("--seed", type=int, default=42, help="for the rows that are drawn and written (%(default)s)")
    add("--trust-remote-code", action="store_true", help="allow a model's own code to run")


def _repair(args: argparse.Namespace) -> int:
    from replay_trainer import repair
    from replay_trainer.distributed.launched import launched_ranks

    for flag in ("target", "metric", "limit", "num_fewshot"):
        if getattr(args, flag) not in (None, []) and not args.retention:
            raise ValueError(f"--{flag.replace('_', '-')} has no effect without --retention. Give that, or drop it.")
    report = repair(
        args.base,
        args.tuned,
        new_data=args.new_data,
        replay_dataset=args.replay or "self",
        retention_dataset=slices_of(args) if args.retention else None,
        max_drop=budget_of(args),
        output_dir=args.out,
        processing_class=args.tokenizer,
        distill_steps=args.distill_steps,
        adapter_base=args.adapter_base,
        filter_strength=args.filter_strength,
        learning_rate=args.learning_rate,
        keep_gain=args.keep_gain,
        max_length=args.max_length,
        batch_size=args.batch_size,
        dtype=args.dtype,
        device=args.device,
        load_in_4bit=args.load_in_4bit,
        scope=args.scope,
        seed=args.seed,
        trust_remote_code=args.trust_remote_code,
    )
    if launched_ranks().index:
        return 0  # The launcher would stop the first rank, before it has printed, as soon as another failed.
    with suppress(BrokenPipeError):
        print(f"{report}\n\nSaved to {args.out}.", flush=True)
    return report.exit_code
