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
    add_slice_flags(parser)
    add_several("--train-data", metavar="DATA", help="enables the checks for overlap and for its format spreading")
    add("--scope", choices=["task", "everywhere"], help="'everywhere' if a new style or language is intended")
    add_several("--replay-data", metavar="DATA", help="is also checked for overlap, and marks the replayed slices")
    add("--json", metavar="OUT", help="save the report, with examples unless OUT is in a model's folder")
    add("--html", metavar="FILE", help="save a page with every item's answers, unless FILE is in a model's folder")
    add("--jsonl", metavar="FILE", help="save both models' answer and score on every item")
    add("--card", metavar="FOLDER", help="write the report into this folder's model card")
    add("--markdown", nargs="?", const=_STANDARD_OUTPUT, metavar="FILE", help="print Markdown, or put it in a file")
    add(
        "--all-checkpoints", action="store_true", help="rank each checkpoint-N in the tuned folder, and its final model"
    )
    add("--plot", metavar="PNG", help="plot each tuned model's target score against its forgetting")
    add("--dtype", choices=["float32", "bfloat16", "float16", "auto"], help="default: float32, or bfloat16 on a GPU")
    add("--device", help="such as cpu, cuda:1 or auto (default: a GPU if there is one)")
    add("--load-in-4bit", action="store_true", help="quantize both models with bitsandbytes, as QLoRA does")
    add("--load-in-8bit", action="store_true", help="quantize both models to 8 bits with bitsandbytes")
    add("--base-revision", help="a branch, tag or commit")
    add("--tuned-revision", help="a branch, tag or commit")
    add("--merge-adapter", action="store_true", help="merge the adapter before scoring")
    add("--adapter-base", metavar="MODEL", help=ADAPTER_BASE_HELP)
    add("--tokenizer", help="one tokenizer for both models (default: each one's own)")
    add("--chat-template", metavar="FILE", help="one Jinja template for both models")
    own_rows = "for your rows that give none (%(default)s); the suite and benchmarks keep their own limits"
    add("--max-new-tokens", type=int, default=DEFAULT_MAX_NEW_TOKENS, help=own_rows)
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
    add("--endpoint-retries", type=int, metavar="N", help="how often to retry a failed request to a server (5)")
    add("--endpoint-timeout", type=float, metavar="SECONDS", help="the time limit of each request to a server (120)")


def add_slice_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that choose slices and budgets."""
    add, add_several = parser.add_argument, partial(parser.add_argument, nargs="+", action="extend")
    add_several(
        "--retention",
        metavar="[NAME=]DATA",
        help="what to score: 'standard:quick' (the default), 'standard', 'smoke', 'ifeval', 'gsm8k', 'mmlu', "
        "'arc_challenge', 'public' for those four, 'lm-eval:TASK', files or Hub ids",
    )
    add_several(
        "--max-drop",
        metavar="BUDGET",
        help="the drop to accept, such as 0.05, 10%%, or loss=0.05 accuracy=2 math=1 overall_accuracy=1",
    )
    add_several("--target", metavar="SLICE", help="slices that were meant to change", default=[])
    add_several(
        "--metric",
        metavar="SLICE=METRIC",
        help="such as qa=contains, logs=drift or sum=evaluate:rouge#rougeL",
        default=[],
    )
    add("--limit", type=int, help="use only this many rows from the start of each slice")
    add("--num-fewshot", type=int, metavar="N", help="worked examples in a benchmark's prompts (default: lm-eval's)")


def budget_of(args: argparse.Namespace) -> str | None:
    """Return the values of `--max-drop` as one comma-separated string."""
    return args.max_drop and ",".join(entry.strip(",") for entry in args.max_drop)


def _split_name(entry: str) -> tuple[str, str]:
    """Split `NAME=DATA` into `(name, data)`. The name is empty if there is none.

    `DATA` may itself contain `=`, in a path or in an option such as `owner/name:split=test`.
    """
    name, _, location = entry.partition("=")
    is_option = re.search(r":(streaming,)?(config|split|revision|streaming)$", name)
    if os.path.exists(entry) or not location or is_option:
        return "", entry
    return name, location


def slices_of(args: argparse.Namespace) -> list["evaluate.Slice"]:
    """Load the slices of `--retention`, and apply `--limit`, `--stop`, `--target` and `--metric` to them."""
    from replay_trainer.evaluate.slices import is_from_lm_eval, load_slices
    from replay_trainer.evaluate.standard_suite import DEFAULT_SUITE

    metrics = {name: metric for name, _, metric in (entry.partition("=") for entry in args.metric)}
    slices = []
    entries = list(map(_split_name, args.retention or [DEFAULT_SUITE]))
    if args.num_fewshot is not None and not any(is_from_lm_eval(location) for _, location in entries):
        raise ValueError("--num-fewshot is for a public benchmark or an lm-eval task, and --retention names none.")
    for name, location in entries:
        num_fewshot = args.num_fewshot if is_from_lm_eval(location) else None
        data = evaluate.Slice(location, limit=args.limit, stop=vars(args).get("stop"), num_fewshot=num_fewshot)
        slices += load_slices({name: data} if name else [data], "--retention")
    slices = load_slices(slices, "--retention")  # Once more as one list, to check that the names are distinct.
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
    """Raise if an output path is invalid or would overwrite an input. An earlier report may be replaced."""
    from replay_trainer.report.card import card_files
    from replay_trainer.report.report import check_may_save_items

    markdown_file = None if args.markdown == _STANDARD_OUTPUT else args.markdown
    given = {
        "--json": args.json,
        "--plot": args.plot,
        "--markdown": markdown_file,
        "--html": args.html,
        "--jsonl": args.jsonl,
    }
    outputs: list[tuple[str, str | Path]] = [(flag, path) for flag, path in given.items() if path]
    for flag, path in outputs:
        if Path(path).is_dir():
            raise ValueError(f"{flag} needs a file's name, and {path} is a folder.")
    if args.plot and Path(args.plot).suffix.lower() != ".png":
        raise ValueError(f"--plot must name a .png file, not {args.plot}.")
    for flag in ("card", "html", "jsonl"):
        if getattr(args, flag) and (args.more or args.all_checkpoints):
            raise ValueError(f"--{flag} is for one model. Compare the best one alone, with --{flag}.")
    if args.jsonl:
        check_may_save_items(args.jsonl)

    card_paths = card_files(args.card) if args.card else []
    _check_inputs_are_kept(args, outputs + [("--card", path) for path in card_paths])

    readme = card_paths[0] if card_paths else None
    if readme:
        outputs.append(("--card", readme))
    for (flag, path), (other_flag, other_path) in combinations(outputs, 2):
        if Path(path).resolve() == Path(other_path).resolve():
            shown = readme if other_flag == "--card" else Path(path).resolve()
            raise ValueError(f"{flag} and {other_flag} both name {shown}. Give each its own file.")
    if readme and readme.name == "README.md":
        card_folder = readme.parent.resolve()
        if card_folder == Path(args.base).resolve() and card_folder != Path(args.tuned).resolve():
            raise ValueError(
                f"--card names the base model's card, but the verdict is about {args.tuned}. Name that folder."
            )


def _check_inputs_are_kept(args: argparse.Namespace, outputs: list[tuple[str, str | Path]]) -> None:
    """Raise if one of the `(flag, path)` outputs is an input file, or another tool's file in an input folder."""
    from replay_trainer.data.locations import matching_files, parse_location

    data = (
        [_split_name(entry)[1] for entry in args.retention or ()] + (args.train_data or []) + (args.replay_data or [])
    )
    data_names = [parse_location(name.removeprefix("lm-eval:"))[0] for name in data]
    input_files = [path for name in data_names for path in matching_files(name)]
    if args.chat_template and os.path.isfile(args.chat_template):
        input_files.append(Path(args.chat_template))
    input_names = [*data_names, args.base, args.tuned, *args.more, args.tokenizer]
    input_paths = [Path(name).expanduser() for name in input_names if name]
    input_folders = [path.resolve() for path in input_paths if path.is_dir()]

    for flag, path in outputs:
        if not os.path.isfile(path):
            continue
        parent = Path(path).parent.resolve()
        is_in_input_folder = flag not in ("--card", "--plot") and any(map(parent.is_relative_to, input_folders))
        if any(map(Path(path).samefile, input_files)) or (is_in_input_folder and not _is_earlier_report(path)):
            raise ValueError(f"{flag} would write over {path}, which is one of the inputs. Name another file.")


def _is_earlier_report(path: str | Path) -> bool:
    """Return whether a file is a report, in any form, that this package wrote."""
    from replay_trainer.report.card import START

    with open(path, "rb") as file:
        opening = file.read(200).decode(errors="replace")
    is_stored = re.match(r'\{\s*"format": "replay_trainer\.(report|ranking|items)"', opening)
    return opening.startswith(START) or bool(is_stored) or '"generator" content="replay_trainer"' in opening


def _resolve_models(args: argparse.Namespace) -> "list[str | Path | evaluate.Endpoint]":
    """Return the base model followed by the tuned ones, with each URL turned into an `Endpoint`."""
    from replay_trainer.evaluate.comparison import checkpoints_in
    from replay_trainer.inference.endpoint import host_of, is_url

    flags = {
        "concurrency": args.endpoint_concurrency,
        "retries": args.endpoint_retries,
        "timeout": args.endpoint_timeout,
    }
    endpoint_options = {name: value for name, value in flags.items() if value is not None}
    tuned = [args.tuned, *args.more]
    hosts = {host_of(model) for model in (args.base, *tuned) if is_url(model)}
    if (endpoint_options or args.endpoint_key_variable) and not hosts:
        raise ValueError("The --endpoint flags are for a served model, and no model is a URL.")
    key_variables: dict[str, str] = {}
    for entry in args.endpoint_key_variable or ():
        url, _, variable = entry.rpartition("=")
        key_hosts = {host_of(url)} if url else hosts
        if len(key_hosts) > 1 or not key_hosts <= hosts:
            raise ValueError(
                f"--endpoint-key-variable must say which of {sorted(hosts)} its key is for. Give it as URL=NAME, once "
                "for each server that needs a key."
            )
        key_variables |= dict.fromkeys(key_hosts, variable)
    if args.all_checkpoints:
        tuned = [checkpoint for run in tuned for checkpoint in checkpoints_in(run)]
    models = []
    for model in (args.base, *tuned):
        if is_url(model):
            model = evaluate.Endpoint(model, key_variable=key_variables.get(host_of(model)), **endpoint_options)
        models.append(model)
    return models


def _compare(args: argparse.Namespace) -> int:
    from replay_trainer.report.card import write_summary

    _check_outputs(args)
    base, *tuned = _resolve_models(args)
    ranking = evaluate.compare_all(
        base,
        tuned,
        slices_of(args),
        processing_class=args.tokenizer,
        max_drop=budget_of(args),
        cache=not args.no_cache and (args.cache_dir or True),
        scope=args.scope,
        train_data=args.train_data,
        replay_data=args.replay_data,
        dtype=args.dtype,
        device=args.device,
        load_in_4bit=args.load_in_4bit,
        load_in_8bit=args.load_in_8bit,
        base_revision=args.base_revision,
        tuned_revision=args.tuned_revision,
        merge_adapter=args.merge_adapter,
        chat_template=args.chat_template,
        adapter_base=args.adapter_base,
        max_new_tokens=args.max_new_tokens,
        max_length=args.max_length,
        batch_size=args.batch_size,
        trust_remote_code=args.trust_remote_code,
    )
    report = next(iter(ranking.reports.values()))
    result = ranking if args.more or args.all_checkpoints else report
    try:
        if args.card:  # First, since it marks its folder as one that may be uploaded.
            evaluate.write_model_card(report, args.card)
        if args.json:
            result.save(args.json)
        if args.html:
            report.save_html(args.html)
        if args.jsonl:
            report.save_jsonl(args.jsonl)
        if args.markdown not in (None, _STANDARD_OUTPUT):
            write_summary(result.markdown(), args.markdown)
        if args.plot:
            ranking.plot(args.plot)
    finally:  # Scoring was slow, so print the result even if a file cannot be written.
        with suppress(BrokenPipeError):
            print(result.markdown() if args.markdown == _STANDARD_OUTPUT else result, flush=True)
    return result.exit_code
