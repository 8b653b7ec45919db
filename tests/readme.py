"""The README's swap and commands as one script. As a command, it writes that for a cut-down model."""

import re
import shlex
import sys
from pathlib import Path

import transformers

ROOT, MODEL = Path(__file__).parents[1], "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(page):
    """The arguments of each `replay-trainer` command, with a short suite for the standard one."""
    text = re.sub(r"standard[:\w]*", "smoke", "".join(blocks(page, "bash|console")).replace("\\\n", ""))
    return [shlex.split(line) for line in re.findall(r"^(?:\$ |\S*/)?replay-trainer (.*)", text, re.MULTILINE)]


def script(model):
    """The commands take the swap's model and output, and its rows."""
    (swap,), names = blocks(ROOT / "README.md", "python"), {"BASE": model, "TUNED": "tickets"}
    lines = [swap.replace(MODEL, model).replace('"tickets",', '"tickets", max_steps=4,')]
    lines += ["import json", "from replay_trainer import cli", "print(cli.__file__)"]
    lines += ["rows = [json.loads(line) for line in open(example_path('tickets.train'))]"]
    # A tiny tokenizer knows few of their words, and a repair needs rows that differ.
    lines += ["for at, row in enumerate(rows): row['prompt'][0]['content'] += f' w{at % 30}'"]
    lines += ["with open('new.jsonl', 'w') as file: print(*map(json.dumps, rows), sep='\\n', file=file)"]
    settings = f"model_name_or_path: {model}\ndataset_name: new.jsonl\noutput_dir: by_command\nmax_steps: 2\n"
    lines += [f"with open('run.yaml', 'w') as file: file.write({settings!r})"]
    for command in commands(ROOT / "README.md"):
        briefly = ["--retention", "smoke", "--limit", "2", *["--distill-steps", "2"] * (command[0] == "repair")]
        briefly *= command[0] != "sft"
        lines.append(f"assert cli.main({[names.get(word, word) for word in command + briefly]}) != 2")
    return "\n".join(lines)


if __name__ == "__main__":
    transformers.AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=2).save_pretrained(sys.argv[1])
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(sys.argv[1])
    Path(sys.argv[2]).write_text(script(sys.argv[1]), "utf-8")
