import json
import os
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers

from replay_trainer import ReplayConfig, ReplayTrainer, RoDConfig, RoDTrainer, load_rows
from replay_trainer.cli import main
from replay_trainer.config.weights import SELF_REPLAY
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.distributed import Ranks
from replay_trainer.replay.self_replay import writer
from replay_trainer.replay.self_replay.sampling import Request, Sampler
from tests import tiny
from tests.evaluate.test_compare import save
from tests.methods.test_distillation import SAVING
from tests.tiny import arguments, data, distance, trained
from tests.trainers.test_drop_in import Seq2Seq, causal, sft, shaped

SMALL = {"self_replay_rows": 12, "self_replay_length": 10}


def generated_rows():
    return [json.loads(line) for line in Path("out/_replay/self_replay.jsonl").read_text().splitlines()]


def given_and_written(key="text"):
    """Each row's context, and what the model wrote after it."""
    return [tuple(segment[key] for segment in row["segments"]) for row in generated_rows()]


def self_replay_trainer(model=None, args=None, replay_dataset="self", retention_dataset=None, **config):
    options = {"replay_dataset": replay_dataset, "retention_dataset": retention_dataset}
    return causal(model=model, args=args, replay_config=ReplayConfig(replay_ratio=0.3, **SMALL | config), **options)


@pytest.mark.parametrize("temperature", [0.5, 1.0])
def test_samples_follow_the_models_distribution(temperature):
    model, tokenizer = tiny.llama(), tiny.tokenizer()
    model.generation_config.top_k, model.generation_config.do_sample = 2, True
    config = ReplayConfig(self_replay_temperature=temperature, self_replay_batch_size=2000)
    sampler = Sampler(lambda: model, Encoder.for_model(model, tokenizer), config, Ranks(), None)
    counts = Counter(sample.ids[0] for sample in sampler.sample([Request([9, 10], 1, (n,)) for n in range(4000)]))
    chances = (model(torch.tensor([[9, 10]])).logits[0, -1] / temperature).softmax(0).tolist()
    for token, chance in enumerate(chances):
        assert counts[token] == pytest.approx(4000 * chance, abs=4 * (4000 * chance) ** 0.5 + 1)


def test_the_progress_bar_moves_while_a_batch_is_being_written(monkeypatch):
    model, passes, passes_at_count = tiny.llama(), [], {}
    model.register_forward_hook(lambda *_: passes.append(1))

    class Bar(writer.tqdm):
        def update(self, n=1):
            self.n += n
            passes_at_count.setdefault(self.n, len(passes))

    monkeypatch.setattr(writer, "tqdm", Bar)
    self_replay_trainer(model, self_replay_batch_size=4)
    assert max(passes_at_count) == 12 and passes_at_count[1] < passes_at_count[6] < passes_at_count[12]


def test_rows_depend_on_the_seed_and_not_on_the_batch_size():
    def rows(folder, seed=42, **config):
        trainer = self_replay_trainer(args=arguments(output_dir=folder, seed=seed), **config)
        return trainer._replay.plan.rows.parts[0].rows

    first = rows("a")
    assert len(first) == 12 and first == rows("b", self_replay_batch_size=5) != rows("c", seed=1)
    assert first[:7] == rows("d", self_replay_rows=7)


def test_a_base_model_writes_documents_on_every_topic_and_a_chat_model_turns():
    self_replay_trainer(self_replay_format="text", self_replay_rows=78)
    assert {row["topic"] for row in generated_rows()} == {"prose", "languages", "code", "maths", "formats"}
    assert not any("<user>" in given for given, _ in given_and_written())
    self_replay_trainer()
    assert sum(given.endswith("<assistant>") for given, _ in given_and_written()) > 8
    assert sorted(len(ids) for _, ids in given_and_written("ids"))[-3] == 10  # A long answer may have more.


@pytest.mark.parametrize("given", ["list", "file", "conversations"])
def test_answers_to_the_users_prompts_are_the_models_own(given):
    prompts, model = tiny.sentences(5, 1), tiny.llama()
    Path("prompts.txt").write_text("\n".join(prompts))
    rows = {"list": prompts, "file": "prompts.txt", "conversations": data("messages", 5, 1)}[given]
    with pytest.warns(UserWarning, match="wrote 5 of 12 rows.*duplicate"):
        self_replay_trainer(self_replay_prompts=rows, self_replay_temperature=0)
    assert sorted(given for given, _ in given_and_written()) == sorted(f"<user> {text} <assistant>" for text in prompts)
    for context, answer in given_and_written("ids"):
        assert context + answer == model.generate(torch.tensor([context]), max_new_tokens=10)[0].tolist()


def test_rows_that_resemble_retention_items_are_dropped():
    settings = {"self_replay_format": "text", "self_replay_length": 40}
    self_replay_trainer(**settings)
    kept = [written for _, written in given_and_written() if len(written.split()) == 40][:5]
    assert kept
    trainer = self_replay_trainer(**settings, retention_dataset={"kept": [{"text": text} for text in kept]})
    assert len(generated_rows()) == 12 and not set(kept) & {written for _, written in given_and_written()}
    assert trainer._replay.context.monitor.overlap["slices"]["kept"] == {"exact": 0, "near": 0}


def test_a_model_that_only_loops_is_an_error():
    model = tiny.llama(max_position_embeddings=256)
    model.lm_head = torch.nn.Linear(16, 64)
    model.lm_head.bias.data[20] = 100
    with pytest.raises(ValueError, match=r"no usable replay row.*repetitive"):
        self_replay_trainer(model, self_replay_length=100)


def test_the_cache_serves_the_same_model_only_and_survives_damage(monkeypatch):
    self_replay_trainer()
    rows, calls, draw = generated_rows(), [], Sampler._draw
    monkeypatch.setattr(Sampler, "_draw", lambda *given, **named: calls.append(1) or draw(*given, **named))
    self_replay_trainer()
    assert generated_rows() == rows and not calls
    for path in Path("out/_replay/samples").glob("*/*.json"):
        path.write_text(path.read_text().replace("true", "false"))
    self_replay_trainer()
    assert generated_rows() == rows and calls
    self_replay_trainer(tiny.llama(1))
    assert generated_rows() != rows


@pytest.mark.parametrize("build", [causal, sft])
def test_it_trains_as_the_commands_file_does(build, capsys):
    save(tiny.llama(), "tiny")
    assert main(["self-replay", "tiny", "--output", "own.jsonl", "--rows", "12", "--length", "10"]) == 0
    assert "Wrote 12 rows" in capsys.readouterr().out and len(load_rows("own.jsonl")) == 12
    weights = {"replay_weight": SELF_REPLAY.label, "replay_kl_weight": SELF_REPLAY.kl, "replay_max_length": 64}
    from_file = trained(build(replay_dataset="own.jsonl", replay_config=ReplayConfig(**weights)))
    config = ReplayConfig(**SMALL, replay_max_length=64)
    assert torch.equal(trained(build(replay_dataset="self", replay_config=config)), from_file)
    before = Path("own.jsonl").read_text()
    assert main(["self-replay", "tiny", "--output", "own.jsonl"]) == 2 and Path("own.jsonl").read_text() == before


def test_accumulation_and_resuming_do_not_change_the_weights():
    whole = trained(self_replay_trainer(args=arguments(**SAVING)))
    split = arguments(output_dir="split", per_device_train_batch_size=2, gradient_accumulation_steps=4)
    assert distance(trained(self_replay_trainer(args=split)), whole) < 1e-5
    os.rename("out/_replay", "lost")
    resumed = self_replay_trainer(args=arguments(**SAVING))
    assert distance(trained(resumed, resume_from_checkpoint="out/checkpoint-3"), whole) < 1e-6


def test_it_mixes_with_other_sources_and_with_rod():
    sources = {"mine": "self", "old": data("tokens", 4, 2)}
    trainer = self_replay_trainer(replay_dataset=sources, replay_source_weights={"mine": 3, "old": 1})
    assert trainer._replay.policy.settings()["replay_source_weights"] == {"old": 0.25, "mine": 0.75}
    rod = causal(RoDTrainer, replay_dataset="self", replay_config=RoDConfig(**SMALL), reference_model=tiny.llama(1))
    rod.train()
    assert rod.state.log_history[-1]["replay/kl_replay"] > 0


def test_by_default_it_writes_what_the_run_draws_and_nothing_at_ratio_0():
    self_replay_trainer(args=arguments(max_steps=40), self_replay_rows=None, self_replay_format="text")
    assert len(generated_rows()) == 40 * 8 * 0.3
    causal(args=arguments(output_dir="none"), replay_dataset="self", replay_config=ReplayConfig(replay_ratio=0)).train()
    assert not Path("none/_replay/samples").exists()


def test_a_sequence_to_sequence_model_answers_your_prompts_or_the_built_in_ones():
    def build(**config):
        args, model = arguments(transformers.Seq2SeqTrainingArguments), tiny.t5()
        model.generation_config.eos_token_id = None
        options = {"replay_dataset": "self", "replay_config": ReplayConfig(auto=False, **SMALL, **config)}
        return Seq2Seq(model, args, tiny.collator(), data("pairs", 9, 1), None, tiny.tokenizer(chat=False), **options)

    build(self_replay_prompts=tiny.sentences(30, 1)).train()
    assert len(generated_rows()) == 12
    assert {given for given, _ in given_and_written()} <= set(tiny.sentences(30, 1))
    build().train()
    assert all("<unk>" in given for given, _ in given_and_written())


def test_bad_input():
    with pytest.raises(ValueError, match="needs a model that generates"):
        ReplayTrainer(
            tiny.bert(), arguments(), None, data("classes", 8, 1), None, tiny.tokenizer(), replay_dataset="self"
        )
    with pytest.raises(ValueError, match='self_replay_rows=9 has no effect without replay_dataset="self"'):
        shaped("llama", 8, 1, self_replay_rows=9)
    Path("prompts.jsonl").write_text('{"prompt": "w1"}\n{"label": 2}\n')
    with pytest.raises(ValueError, match=r"prompts\.jsonl, line 2: the row needs a 'prompt'"):
        self_replay_trainer(self_replay_prompts="prompts.jsonl")
    for name, value in (("rows", 0), ("length", 1.5), ("temperature", -1), ("format", "poem")):
        with pytest.raises(ValueError, match=f"self_replay_{name}"):
            ReplayConfig(**{f"self_replay_{name}": value})
