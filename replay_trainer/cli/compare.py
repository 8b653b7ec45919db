"""`replay-trainer compare`. Heavy imports wait until it runs."""

import argparse
import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path

from replay_trainer import evaluate
from replay_trainer.config import DEFAULT_BATCH_SIZE, DEFAULT_MAX_NEW_TOKENS

EXIT_HELP = (
    "Exit code, by the worst verdict: 0 pass or no budget, 1 fail, 2 bad input or another error, 3 inconclusive."
)
ADAPTER_BASE_HELP = "the model that an adapter was trained on, where the one that it names has moved"
_STANDARD_OUTPUT = "-"


def add_compare(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("compare", help="score a base and a tuned model on the same items", epilog=EXIT_HELP)
    parser.set_defaults(run=_compare)
    add, add_several = parser.add_argument, partial(parser.add_argument, nargs="+", action="extend")
    add("base", help="the folder or Hub id of the model before fine-tuning, or a server's URL[#MODEL]")
    add("tuned", help="the folder or Hub id of a model, checkpoint or PEFT adapter, or a server's URL[#MODEL]")
    add("more", nargs="*", default=[], help="further tuned models, to rank in one table")
    add_slice_flags(parser, is_required=True)
    add_several("--train-data", metavar="DATA", help="enables the overlap check")
    add_several("--replay-data", metavar="DATA", help="joins the overlap check, and names the replayed slices")
    add("--json", metavar="OUT", help="save the report, with examples unless OUT is in a model's folder")
    add("--card", metavar="FOLDER", help="write the report into this folder's model card")
    add("--markdown", nargs="?", const=_STANDARD_OUTPUT, metavar="FILE", help="print Markdown, or put it in a file")
    add(
        "--all-checkpoints", action="store_true", help="rank each checkpoint-N in the tuned folder, and its final model"
    )
    add("--plot", metavar="PNG", help="draw each tuned model's target against its forgetting")
    add("--dtype", choices=["float32", "bfloat16", "float16", "auto"], help="default: float32, or bfloat16 on a GPU")
    add("--device", help="such as cpu, cuda:1 or auto (default: a GPU if there is one)")
    add("--base-revision", help="a branch, tag or commit")
    add("--tuned-revision", help="a branch, tag or commit")
    add("--merge-adapter", action="store_true", help="merge the adapter before scoring")
    add("--adapter-base", metavar="MODEL", help=ADAPTER_BASE_HELP)
    add("--tokenizer", help="one tokenizer for both models (default: each one's own)")
    add("--chat-template", metavar="FILE", help="one Jinja template for both models")
    add("--max-new-tokens", type=int, default=DEFAULT_MAX_NEW_TOKENS, help="for rows that give none (%(default)s)")
    add_several("--stop", metavar="TEXT", help="strings that end a generation")
    add("--max-length", type=int, help="the most tokens of an item (default: the model's context)")
    add("--batch-size", type=int, default=DEFAULT_BATCH_SIZE, help="the most rows in a forward pass (%(default)s)")
    add("--cache-dir", help="where base scores are kept (default: replay_trainer in the Hugging Face cache)")
    add("--no-cache", action="store_true", help="neither read nor write base scores")
    add("--trust-remote-code", action="store_true", help="allow a model's own code to run")
    add(
        "--endpoint-key-variable",
        action="append",
        metavar="[URL=]NAME",
        help="the environment variable of a server's key; with several servers, give each one's URL",
    )
    add("--endpoint-concurrency", type=int, metavar="N", help="the most requests to a server at once (8)")
    add("--endpoint-retries", type=int, metavar="N", help="of each request to a server (5)")
    add("--endpoint-timeout", type=float, metavar="SECONDS", help="of each request to a server (120)")


def add_slice_flags(parser: argparse.ArgumentParser, is_required: bool) -> None:
    add, add_several = parser.add_argument, partial(parser.add_argument, nargs="+", action="extend")
    add_several(
        "--retention",
        required=is_required,
        metavar="[NAME=]DATA",
        help="'standard', files, Hub ids, 'smoke' or 'lm-eval:TASK'",
    )
    add_several(
        "--max-drop", metavar="BUDGET", help="such as 0.05, 10%%, or loss=0.05 accuracy=2 math=1 overall_accuracy=1"
    )
    add_several("--target", metavar="SLICE", help="slices that were meant to change", default=[])
    add_several(
        "--metric",
        metavar="SLICE=METRIC",
        help="such as qa=contains, logs=drift or sum=evaluate:rouge#rougeL",
        default=[],
    )
    add("--limit", type=int, help="use the first so many rows of each slice")


def budget_of(args: argparse.Namespace) -> str | None:
    return args.max_drop and ",".join(entry.strip(",") for entry in args.max_drop)


def _named(entry: str) -> tuple[str, str]:
    """`NAME=DATA` as the two, where `DATA` may have options of its own, as in `owner/name:split=test`."""
    name, _, location = entry.partition("=")
    is_whole = (
        os.path.exists(entry) or not location or re.search(r":(streaming,)?(config|split|revision|streaming)$", name)
    )
    return ("", entry) if is_whole else (name, location)


def slices_of(args: argparse.Namespace) -> list["evaluate.Slice"]:
    from replay_trainer.evaluate.slices import load_slices

    metrics = {name: metric for name, _, metric in (entry.partition("=") for entry in args.metric)}
    slices = []
    for entry in args.retention:
        name, location = _named(entry)
        data = evaluate.Slice(location, limit=args.limit, stop=vars(args).get("stop"))
        slices += load_slices({name: data} if name else [data], "--retention")
    slices = load_slices(slices, "--retention")  # Together, for the names to be distinct.
    names = [found.data.name for found in slices]
    for flag, wanted in (("--target", args.target), ("--metric", metrics)):
        if unknown := [name for name in wanted if name not in names]:
            raise ValueError(f"{flag} names {unknown}, but the slices are {names}.")
    for index, name in enumerate(names):
        metric, _, key = metrics.get(name, "").partition("#")
        if name in metrics and not metric:
            raise ValueError(f"--metric should look like {name}=contains.")
        slices[index] = replace(
            slices[index], target=name in args.target, metric=metric or None, metric_key=key or None
        )
    return slices


def _check_outputs(args: argparse.Namespace) -> None:
    """An output may replace an earlier report, but nothing that the command reads."""
    from replay_trainer.data.locations import matching_files, with_options
    from replay_trainer.report.card import card_files

    named = {
        "--json": args.json,
        "--plot": args.plot,
        "--markdown": args.markdown != _STANDARD_OUTPUT and args.markdown,
    }
    for flag, path in named.items():
        if path and Path(path).is_dir():
            raise ValueError(f"{flag} needs a file's name, and {path} is a folder.")
    if args.plot and Path(args.plot).suffix.lower() != ".png":
        raise ValueError(f"--plot must name a .png file, not {args.plot}.")
    if args.card and (args.more or args.all_checkpoints):
        raise ValueError("--card is for one model. Compare the best one alone, with --card.")
    readme, *attachments = card_files(args.card) if args.card else [None]
    data = [_named(entry)[1] for entry in args.retention] + (args.train_data or []) + (args.replay_data or [])
    names = [with_options(name.removeprefix("lm-eval:"))[0] for name in data]
    files = [path for name in names for path in matching_files(name)]
    files += [Path(args.chat_template)] if args.chat_template and os.path.isfile(args.chat_template) else []
    folders = [Path(name).expanduser() for name in (*names, args.base, args.tuned, *args.more, args.tokenizer) if name]
    folders = [folder.resolve() for folder in folders if folder.is_dir()]
    for flag, path in [*named.items(), *(("--card", path) for path in (readme, *attachments))]:
        if path and os.path.isfile(path):
            is_inside = flag in ("--json", "--markdown") and any(
                folder in Path(path).parent.resolve().joinpath("_").parents for folder in folders
            )
            if any(map(Path(path).samefile, files)) or (is_inside and not _is_ours(path)):
                raise ValueError(f"{flag} would write over {path}, which is one of the inputs. Name another file.")
    outputs = [(flag, Path(path).resolve()) for flag, path in (*named.items(), ("--card", readme)) if path]
    for (flag, path), (other, same) in combinations(outputs, 2):
        if path == same:
            raise ValueError(
                f"{flag} and {other} both name {readme if other == '--card' else path}. Give each its own file."
            )
    if (
        readme
        and readme.name == "README.md"
        and Path(args.base).resolve() == readme.parent.resolve() != Path(args.tuned).resolve()
    ):
        raise ValueError(
            f"--card names the base model's card, but the verdict is about {args.tuned}. Name that folder."
        )


def _is_ours(path: "str | Path") -> bool:
    """An earlier report, ranking or summary."""
    from replay_trainer.report.card import START

    with open(path, "rb") as file:
        opening = file.read(200).decode(errors="replace")
    return opening.startswith(START) or bool(re.match(r'\{\s*"format": "replay_trainer\.(report|ranking)"', opening))


def _models(args: argparse.Namespace) -> "list[str | Path | evaluate.Endpoint]":
    """The base, and then the tuned ones."""
    from replay_trainer.evaluate.comparison import checkpoints_in
    from replay_trainer.inference.endpoint import host_of, is_url

    names = ("concurrency", "retries", "timeout")
    given = {name: value for name in names if (value := getattr(args, f"endpoint_{name}")) is not None}
    tuned = [args.tuned, *args.more]
    hosts = {host_of(model) for model in (args.base, *tuned) if is_url(model)}
    if (given or args.endpoint_key_variable) and not hosts:
        raise ValueError("The --endpoint flags are for a served model, and no model is a URL.")
    keys: dict[str, str] = {}
    for url, _, variable in (entry.rpartition("=") for entry in args.endpoint_key_variable or ()):
        named = {host_of(url)} if url else hosts
        if len(named) > 1 or not named <= hosts:
            raise ValueError(
                f"--endpoint-key-variable must say which of {sorted(hosts)} its key is for. Give it as URL=NAME, once "
                "for each server that needs a key."
            )
        keys |= dict.fromkeys(named, variable)
    tuned = [found for run in tuned for found in checkpoints_in(run)] if args.all_checkpoints else tuned
    return [
        evaluate.Endpoint(model, key_variable=keys.get(host_of(model)), **given) if is_url(model) else model
        for model in (args.base, *tuned)
    ]


def _compare(args: argparse.Namespace) -> int:
    from replay_trainer.report.card import write_summary

    _check_outputs(args)
    passed_on = "train_data replay_data dtype device base_revision tuned_revision merge_adapter chat_template"
    passed_on += " adapter_base max_new_tokens max_length batch_size trust_remote_code"
    base, *tuned = _models(args)
    ranking = evaluate.compare_all(
        base,
        tuned,
        slices_of(args),
        processing_class=args.tokenizer,
        max_drop=budget_of(args),
        cache=not args.no_cache and (args.cache_dir or True),
        **{name: getattr(args, name) for name in passed_on.split()},
    )
    report = next(iter(ranking.reports.values()))
    result = ranking if args.more or args.all_checkpoints else report
    try:
        if args.json:
            result.save(args.json)
        if args.card:
            evaluate.write_model_card(report, args.card)
        if args.markdown not in (None, _STANDARD_OUTPUT):
            write_summary(result.markdown(), args.markdown)
        if args.plot:
            ranking.plot(args.plot)
    finally:  # The table took long to make, even if a file cannot be written.
        with suppress(BrokenPipeError):
            print(result.markdown() if args.markdown == _STANDARD_OUTPUT else result, flush=True)
    return result.exit_code
