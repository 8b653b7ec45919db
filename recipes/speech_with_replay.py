"""Teach Whisper a language or a domain, print what it lost, and write the model and its card.

    accelerate launch recipes/speech_with_replay.py --dataset_name new.jsonl --target_dataset new.test.jsonl \\
        --replay_dataset old.jsonl --retention_dataset old.test.jsonl --replay_ratio 0.25 --replay_kl_weight 1

A row has `audio`, the path of a sound of at most 30 seconds, its `text` and its `language`. It needs the `speech`
extra, and takes the flags of `Seq2SeqTrainingArguments` and `ReplayConfig`. With `--replay_ratio 0` it only
measures.
"""

from dataclasses import dataclass, field
from pathlib import Path

import soundfile
import torch
from scipy.signal import resample_poly
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor, Seq2SeqTrainingArguments
from trl import TrlParser

from replay_trainer import ReplayConfig, ReplaySeq2SeqTrainer, load_rows
from replay_trainer.evaluate import Slice


@dataclass
class DataArguments:
    dataset_name: str = field(metadata={"help": "The rows to learn from."})
    target_dataset: str = field(metadata={"help": "Held-out rows like them."})
    retention_dataset: list[str] = field(metadata={"help": "Held-out rows of what the model knows."})
    replay_dataset: list[str] | None = field(default=None, metadata={"help": "Rows of what the model knows."})
    model_name_or_path: str = field(default="openai/whisper-tiny", metadata={"help": "The model to start from."})
    metric: str = field(default="wer", metadata={"help": "Or cer, for a language without spaces."})
    freeze_encoder: bool = field(default=False, metadata={"help": "Train the decoder alone, in a third of the time."})


def collator(processor):
    rate = processor.feature_extractor.sampling_rate

    def sound(path):
        samples, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
        if len(samples) / own_rate > processor.feature_extractor.chunk_length:
            raise ValueError(f"{path} is longer than the model hears. Split it.")
        return resample_poly(samples.mean(1), rate, own_rate)

    def labels(row):
        processor.tokenizer.set_prefix_tokens(language=row["language"], task="transcribe")
        return torch.tensor(processor.tokenizer(row["text"]).input_ids[1:])  # The model adds the first itself.

    def collate(rows):
        heard = processor.feature_extractor([sound(row["audio"]) for row in rows], sampling_rate=rate)
        said = pad_sequence(list(map(labels, rows)), batch_first=True, padding_value=-100)
        return {"input_features": torch.as_tensor(heard.input_features), "labels": said}

    return collate


def main():
    parser = TrlParser((DataArguments, Seq2SeqTrainingArguments, ReplayConfig))
    parser.set_defaults_with_config(output_dir="outputs/speech_with_replay", remove_unused_columns=False)
    data, training, replay = parser.parse_args_and_config()
    model = AutoModelForSpeechSeq2Seq.from_pretrained(data.model_name_or_path)
    if data.freeze_encoder:
        model.freeze_encoder()
    retention = [data.retention_dataset] if isinstance(data.retention_dataset, str) else data.retention_dataset
    trainer = ReplaySeq2SeqTrainer(
        model=model,
        args=training,
        data_collator=collator(AutoProcessor.from_pretrained(data.model_name_or_path)),  # It changes its own.
        train_dataset=load_rows(data.dataset_name),
        processing_class=AutoProcessor.from_pretrained(data.model_name_or_path),
        replay_dataset=data.replay_dataset,
        retention_dataset=[
            *(Slice(rows, metric=data.metric) for rows in retention),
            Slice(data.target_dataset, metric=data.metric, target=True),
        ],
        replay_config=replay,
    )
    trainer.train(resume_from_checkpoint=training.resume_from_checkpoint)
    trainer.create_model_card(model_name=Path(training.output_dir).name)
    trainer.save_model()
    trainer.accelerator.print(f"{trainer.retention_report()}\n\nThe model and its card are in {training.output_dir}.")
    trainer.accelerator.wait_for_everyone()  # On a CPU, a rank that exits straight after a collective can abort.
    return trainer.exit_code


if __name__ == "__main__":
    if exit_code := main():
        raise SystemExit(exit_code)
