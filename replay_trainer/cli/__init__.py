"""The `replay-trainer` command. Heavy imports wait until a subcommand runs."""

import argparse
import io
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from replay_trainer import evaluate
from replay_trainer.cli.compare import ADAPTER_BASE_HELP, add_compare
from replay_trainer.cli.repair import add_repair
from replay_trainer.config.replay import SelfReplaySettings
from replay_trainer.config.values import check_number
from replay_trainer.config.weights import SELF_REPLAY
from replay_trainer.files import json_lines, write_atomically
from replay_trainer.versions import ALWAYS_USED, check_versions

BAD_INPUT = 2
TRAINING_COMMANDS = {"sft": "supervised fine-tuning", "dpo": "preference tuning"}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="replay-trainer", description="Fine-tune without forgetting, and measure or repair what a tune forgot."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    _add_example(commands)
    for name, meaning in TRAINING_COMMANDS.items():
        commands.add_parser(name, help=f"protected {meaning}, with the flags and YAML files of `trl {name}`")
    add_compare(commands)
    add_repair(commands)
    _add_preview(commands)
    _add_publish(commands)
    _add_interpolate(commands)
    _add_self_replay(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    if words and words[0] in TRAINING_COMMANDS:  # Their flags are known only once TRL is imported.
        args = argparse.Namespace(run=_train, command=words[0], words=words[1:])
    else:
        args = make_parser().parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A Windows pipe cannot encode most of Unicode.
    try:
        check_versions(*ALWAYS_USED)
        return args.run(args)
    except (ValueError, OSError, ImportError) as error:
        print(f"replay-trainer: {error}", file=sys.stderr)
    except Exception:  # An uncaught exception would exit with 1, which means a failed budget.
        traceback.print_exc()
    return BAD_INPUT


def _add_example(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("example", help="tune a small model plainly and with protection, and show its answers")
    parser.set_defaults(run=_example)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model (%(default)s)")
    parser.add_argument("--out", default="outputs/example", metavar="DIR", help="where to save it (%(default)s)")


def _add_preview(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("preview", help="print the first rows of some data as a model will see them")
    parser.set_defaults(run=_preview)
    add = parser.add_argument
    add("data", metavar="DATA", help="a file, a glob, a dataset folder or a Hub id")
    add("--model", required=True, help="a folder or Hub id; only its config and tokenizer are loaded")
    add("--rows", type=int, default=3, help="rows to show from each source or slice (%(default)s)")
    add("--max-length", type=int, help="the most tokens of a row (default: the model's context)")
    add("--retention", action="store_true", help="show the rows as they are scored, not as they are trained")
    add("--trust-remote-code", action="store_true", help="allow a model's own code to run")


def _add_publish(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("publish", help="put a report in the card of an existing Hub repo")
    parser.set_defaults(run=_publish)
    parser.add_argument("report", help="a JSON report, from `compare --json` or a trainer's retention/report.json")
    parser.add_argument("repo_id", help="such as owner/model")
    parser.add_argument("--create-pr", action="store_true", help="open a pull request instead of committing")
    parser.add_argument("--revision", help="the branch to commit to")
    parser.add_argument("--include-examples", action="store_true", help="also publish the items that the report quotes")


def _add_interpolate(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("interpolate", help="move a tuned model or adapter part of the way back to its base")
    parser.set_defaults(run=_interpolate)
    parser.add_argument("base", help="the folder or Hub id of the model before fine-tuning")
    parser.add_argument("tuned", help="the folder or Hub id of a model, checkpoint or PEFT adapter")
    parser.add_argument("--weight", type=float, required=True, help="from 0, the base model, to 1, the tuned one")
    parser.add_argument("--output", required=True, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--adapter-base", metavar="MODEL", help=ADAPTER_BASE_HELP)
    parser.add_argument("--trust-remote-code", action="store_true", help="allow a model's own code to run")


def _add_self_replay(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("self-replay", help="have a model write replay rows, to read and to reuse")
    parser.set_defaults(run=_self_replay)
    defaults = SelfReplaySettings()
    add = parser.add_argument
    add("model", help="the folder or Hub id of the model before fine-tuning")
    add("--output", required=True, metavar="FILE", help="a new .jsonl file")
    add("--rows", type=int, default=1000, help="how many to write (%(default)s)")
    add("--length", type=int, default=defaults.value_of("self_replay_length"), help="the most new tokens (%(default)s)")
    add("--temperature", type=float, default=defaults.self_replay_temperature, help="0 is greedy (%(default)s)")
    add("--prompts", metavar="DATA", help="a file or Hub id of prompts to answer")
    add("--format", choices=["chat", "text"], help="default: chat, if the tokenizer has a chat template")
    add("--retention", metavar="DATA", nargs="+", action="extend", help="drop rows that resemble these items")
    add("--seed", type=int, default=42, help="default: %(default)s, as in TrainingArguments")
    add(
        "--batch-size", type=int, default=defaults.value_of("self_replay_batch_size"), help="rows at once (%(default)s)"
    )
    add("--dtype", choices=["float32", "bfloat16", "float16", "auto"], help="default: float32, or bfloat16 on a GPU")
    add("--device", help="such as cpu, cuda:1 or auto (default: a GPU if there is one)")
    add("--trust-remote-code", action="store_true", help="allow a model's own code to run")


def _example(args: argparse.Namespace) -> int:
    from replay_trainer.cli import example

    return example.run(args.model, Path(args.out))


def _train(args: argparse.Namespace) -> int:
    from replay_trainer.cli import launch

    return launch.run(args.command, args.words)


def _preview(args: argparse.Namespace) -> int:
    from replay_trainer.cli.preview import preview
    from replay_trainer.models.loading import StoredModel
    from replay_trainer.models.location import Location

    check_number("--rows", args.rows, minimum=1, whole=True)
    if args.max_length is not None:
        check_number("--max-length", args.max_length, minimum=1, whole=True)
    stored = StoredModel("--model", Location(os.path.expanduser(args.model), None, args.trust_remote_code))
    for line in preview(args.data, stored, args.rows, args.max_length, args.retention):
        print(line)
    return 0


def _interpolate(args: argparse.Namespace) -> int:
    from replay_trainer import interpolate

    interpolate(
        args.base,
        args.tuned,
        args.weight,
        args.output,
        adapter_base=args.adapter_base,
        trust_remote_code=args.trust_remote_code,
    )
    print(f"Saved to {args.output}.")
    return 0


def _self_replay(args: argparse.Namespace) -> int:
    if os.path.exists(args.output) or Path(args.output).suffix.lower() != ".jsonl":
        raise ValueError(f"--output must name a .jsonl file that does not exist yet, not {args.output}.")
    check_number("--seed", args.seed, whole=True)
    names = ("rows", "length", "temperature", "prompts", "format", "batch_size")
    config = SelfReplaySettings(**{f"self_replay_{name}": getattr(args, name) for name in names})

    from replay_trainer.data.overlap import OverlapIndex
    from replay_trainer.data.tokenizing import Encoder
    from replay_trainer.distributed import Ranks
    from replay_trainer.evaluate.slices import load_slices
    from replay_trainer.models.loading import StoredModel, loading_options
    from replay_trainer.models.location import Location
    from replay_trainer.replay.self_replay.given_prompts import load_prompts
    from replay_trainer.replay.self_replay.sampling import Sampler
    from replay_trainer.replay.self_replay.writer import SelfReplayWriter

    stored = StoredModel("model", Location(os.path.expanduser(args.model), None, args.trust_remote_code))
    tokenizer = stored.tokenizer()
    prompts = None if args.prompts is None else load_prompts(args.prompts)
    slices = load_slices(args.retention, "--retention") if args.retention else []
    model = stored.load(**loading_options([stored], args.dtype, args.device, merge=False))
    writer = SelfReplayWriter(Encoder.for_model(model, tokenizer), config, prompts, args.seed)
    sampler = Sampler(lambda: model, writer.encoder, config, Ranks(), None)
    retention_index = OverlapIndex((found.data.rows for found in slices), tokenizer)
    rows = writer.write(args.rows, sampler, retention_index, True)
    write_atomically(args.output, json_lines(rows))
    dropped = ", ".join(f"{count} {fault}" for fault, count in writer.dropped.items()) or "none"
    weights = "replay_weight={:g} and replay_kl_weight={:g}".format(*SELF_REPLAY)
    print(f"Wrote {len(rows):,} rows to {args.output}. Dropped: {dropped}. Replay them with {weights}.")
    return 0


def _publish(args: argparse.Namespace) -> int:
    commit = evaluate.publish(
        evaluate.Report.load(args.report),
        args.repo_id,
        create_pr=args.create_pr,
        revision=args.revision,
        include_examples=args.include_examples,
    )
    print(commit.pr_url or commit.commit_url)
    return 0
