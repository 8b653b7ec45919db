"""Speech, image and preference tuning through their recipes, each with replay and without.

    python -m benchmarks.kinds DATA --folder outputs/kinds

It needs Debian's dataset-fashion-mnist, and asterisk-core-sounds-en and -fr with their -wav packages. Choose settings
with `--split validation`. A run that has a report is not repeated.
"""

import gzip
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

from benchmarks.common import parser, read
from replay_trainer.evaluate import Report

RECIPES = Path(__file__).parents[1] / "recipes"
CLOTHES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]
LONGEST_CLIP = 10  # Seconds. The model's work is that of 30 whatever it is given, so short prompts are joined.
COMMON = "--retention_steps 0 --save_strategy no --num_train_epochs 1 --report_to none --logging_steps 10"
# For each kind: its recipe, the flags of both runs, and those that protect.
KINDS = {
    "images": (
        "new_image_classes.py --model_name_or_path images_start --dataset_name new_classes.train.jsonl",
        "--target_dataset new_classes.{split}.jsonl --retention_dataset old_classes.{split}.jsonl --max_drop 20 "
        "--learning_rate 5e-5 --warmup_steps 10 --per_device_train_batch_size 32",
        "--replay_dataset old_classes.replay.jsonl --replay_ratio 0.33",
    ),
    "speech": (
        "speech_with_replay.py --dataset_name french.train.jsonl",
        "--target_dataset french.{split}.jsonl --retention_dataset english.{split}.jsonl --max_drop 5 "
        "--freeze_encoder --learning_rate 3e-4 --warmup_steps 4 --per_device_train_batch_size 4 --num_train_epochs 4",
        "--replay_dataset english.train.jsonl --replay_ratio 0.25 --replay_kl_weight 1",
    ),
    "dpo": (
        "dpo_with_replay.py --dataset_name pairs.train.jsonl",
        "--target_dataset pairs.{split}.jsonl --retention_dataset general.{split}.jsonl --max_drop loss=0.1 "
        "--learning_rate 3e-4 --warmup_steps 4 --per_device_train_batch_size 8",
        "--replay_dataset general.train.jsonl --replay_ratio 0.125 --replay_weight 0.5 --replay_kl_weight 1 "
        "--replay_max_length 160",
    ),
}
FIRST_CLASSES = (
    "new_image_classes.py --model_name_or_path facebook/dinov2-small --image_size 56 --dataset_name "
    "old_classes.train.jsonl --target_dataset old_classes.validation.jsonl --learning_rate 5e-5 --warmup_steps 10 "
    "--per_device_train_batch_size 32 --replay_ratio 0"
)


def write(path, rows):
    path.write_text("".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows), encoding="utf-8")


def images(folder, _):
    def stored(name, offset):
        with gzip.open(f"/usr/share/datasets/fashion-mnist/{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=offset)

    (folder / "images").mkdir(exist_ok=True)
    parts = {"train": slice(2000), "replay": slice(200), "validation": slice(2000, 2300), "test": slice(500)}
    for part, chosen in parts.items():
        side = "t10k" if part == "test" else "train"
        pixels, labels = stored(f"{side}-images-idx3", 16).reshape(-1, 28, 28), stored(f"{side}-labels-idx1", 8)
        for name, is_among in (("old", labels < 5), ("new", labels >= 5)):
            paths = {index: f"images/{side}-{index}.png" for index in np.flatnonzero(is_among)[chosen]}
            for index, path in paths.items():
                Image.fromarray(pixels[index]).save(folder / path)
            rows = [{"image": path, "label": CLOTHES[labels[index]]} for index, path in paths.items()]
            write(folder / f"{name}_classes.{part}.jsonl", rows)


def prompts(code):
    """The sentences, without those that have digits, symbols or notes, which can be written in several ways."""
    with gzip.open(f"/usr/share/doc/asterisk-core-sounds-{code}/core-sounds-{code}.txt.gz", "rt") as file:
        lines = re.findall(r"^([\w/-]+): *(.+)$", file.read(), re.MULTILINE)
    found = {}
    for name, text in lines:
        path = Path(f"/usr/share/asterisk/sounds/{code}/{name}.wav")
        if path.exists() and len(text.split()) > 1 and not re.search(r"[\d*#\[(<]", text):
            found[" ".join(re.findall(r"\w+", text.lower()))] = (text.strip(), *soundfile.read(path))
    return [one for one in found.values() if len(one[1]) / one[2] <= LONGEST_CLIP]


def speech(folder, _):
    (folder / "sounds").mkdir(exist_ok=True)
    for language, code in (("english", "en"), ("french", "fr")):
        found, clips = prompts(code), [[]]
        random.Random(0).shuffle(found)
        for text, samples, rate in found:
            clips += [[]] * (sum(len(own) for _, own in clips[-1]) + len(samples) > LONGEST_CLIP * rate)
            clips[-1].append((text, np.append(samples, np.zeros(rate // 5))))
        for part, chosen in {"test": slice(24), "validation": slice(24, 32), "train": slice(32, None)}.items():
            is_judged = code == "en" and part != "train"  # More items give a narrower interval.
            rows, own = [], [[one] for clip in clips[chosen] for one in clip] if is_judged else clips[chosen]
            for index, clip in enumerate(own):
                texts, sounds = zip(*clip, strict=True)
                soundfile.write(folder / (path := f"sounds/{code}-{part}-{index}.wav"), np.concatenate(sounds), rate)
                rows.append({"audio": path, "text": " ".join(texts), "language": code})
            write(folder / f"{language}.{part}.jsonl", rows)


def dpo(folder, data):
    """A question's right type is preferred to the type of another question."""
    rng, system = random.Random(0), {"role": "system", "content": "Name the type of the answer."}
    for part, count in {"train": 240, "validation": 60, "test": 150}.items():
        rows, pairs = read(data / f"sequence/trec.{part}.jsonl")[:count], []
        for row in rows:
            wrong = rng.choice([other for other in rows if other["completion"] != row["completion"]])
            answers = ([{"role": "assistant", "content": one["completion"].strip()}] for one in (row, wrong))
            asked = {"role": "user", "content": row["prompt"].removesuffix("\nAnswer type:")}
            pairs.append({"prompt": [system, asked], **dict(zip(("chosen", "rejected"), answers, strict=True))})
        write(folder / f"pairs.{part}.jsonl", pairs)
    general = read(data / "sft/replay.jsonl")
    rng.shuffle(general)
    write(folder / "general.train.jsonl", general[24:])
    write(folder / "general.validation.jsonl", [{"slice": row.pop("source"), **row} for row in general[:24]])
    write(folder / "general.test.jsonl", read(data / "sft/retention.jsonl")[::4])


def run(folder, name, flags):
    recipe, *rest = flags.split()
    if not (path := folder / name / "retention/report.json").exists():
        command = [*COMMON.split(), *rest, "--output_dir", name]
        done = subprocess.run([sys.executable, RECIPES / recipe, *command], cwd=folder, check=False)
        if not path.exists():  # An arm that misses its budget exits with an error too, and is a result.
            done.check_returncode()
        (folder / name / "command.txt").write_text(" ".join([f"recipes/{recipe}", *command]))
    return Report.load(path)


def lost_and_gained(report):
    """The mean drop over the retention slices, with gains as 0, and the gain on the target."""
    lost = np.mean([max(found.drop, 0) for found in report.slices.values() if not found.is_target])
    return lost, -next(found.drop for found in report.slices.values() if found.is_target)


def main():
    options = parser(__doc__)
    options.add_argument("--folder", type=Path, default=Path("outputs/kinds"))
    options.add_argument("--split", choices=("test", "validation"), default="test")
    options.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    given = options.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    lines = ["| Kind | Lost, plain | with replay | Ratio | Gained, plain | with replay | Ratio |"]
    for kind in given.kinds:
        {"images": images, "speech": speech, "dpo": dpo}[kind](given.folder, given.data)
        if kind == "images":
            run(given.folder, "images_start", FIRST_CLASSES)
        recipe, both, protecting = KINDS[kind]
        flags, ending = f"{recipe} {both.format(split=given.split)}", "_validation" * (given.split != "test")
        plain = lost_and_gained(run(given.folder, f"{kind}_plain{ending}", f"{flags} --replay_ratio 0"))
        ours = lost_and_gained(run(given.folder, f"{kind}_with_replay{ending}", f"{flags} {protecting}"))
        cells = (f"{one:.3f} | {other:.3f} | {other / one:.2f}" for one, other in zip(plain, ours, strict=True))
        lines.append(f"| {kind} | {' | '.join(cells)} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
