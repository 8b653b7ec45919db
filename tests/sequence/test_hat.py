import math
import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import SFTConfig

from replay_trainer import GatedAdapter, SequenceConfig, train_sequence
from replay_trainer.methods.hat.method import MAX_SHARPNESS, embedding_gradient, sharpness
from tests import tiny
from tests.evaluate.test_compare import save
from tests.sequence.test_labels import classifier
from tests.sequence.test_labels import tasks as class_tasks
from tests.sequence.test_training import run, task

IDS = torch.arange(8, 20)[None]
HAT = {"hat": True, "hat_rank": 6}
ADAMW = {"optim": "adamw_torch", "weight_decay": 0.3, "learning_rate": 0.02}


@pytest.mark.parametrize("s", [1 / MAX_SHARPNESS, 0.7, 8])
def test_the_embeddings_gradient_is_the_papers_compensated_one(s):
    torch.manual_seed(0)
    embeddings, slopes = torch.randn(3, 5, dtype=torch.float64, requires_grad=True), torch.randn(3, 5).double()
    owned, gates = torch.rand(3, 5) < 0.4, (s * embeddings).sigmoid()
    ((gates * slopes).sum() + 0.75 * (gates * ~owned).sum() / (~owned).sum()).backward()
    factor = MAX_SHARPNESS / s * ((s * embeddings).clamp(-50, 50).cosh() + 1) / (embeddings.cosh() + 1)
    torch.testing.assert_close(
        embedding_gradient(embeddings, slopes, owned, 0.75), embeddings.grad * factor, rtol=1e-5, atol=1e-5
    )


def test_the_gates_sharpen_within_each_epoch():
    assert [sharpness(step, 3) for step in range(4)] == pytest.approx([1 / 400, 200.00125, 400, 1 / 400])


@pytest.mark.parametrize("make", [tiny.llama, tiny.gpt2])
def test_earlier_tasks_outputs_never_change_under_adamw_and_each_is_a_plain_adapter(make):
    class Watching(TrainerCallback):
        def on_train_end(self, args, state, control, model, **_):
            gated.append(model.eval()(IDS).logits)

    save(make(), "tiny")
    gated, before = [], {}
    for name in "abc":
        report = run(
            [task(name, "prompt")], sequence=HAT, args=tiny.arguments(SFTConfig, **ADAMW), callbacks=[Watching]
        )
        before[name] = GatedAdapter("out").use(name)(IDS).logits
    adapter, base = GatedAdapter("out"), AutoModelForCausalLM.from_pretrained("tiny")
    for (name, logits), trained in zip(before.items(), gated, strict=True):
        model = adapter.use(name)
        model.save_pretrained("exported")
        for folder in ("exported", f"out/{name}"):
            plain = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("tiny"), folder)
            assert tiny.distance(plain(IDS).logits, logits) < 1e-6
        assert tiny.distance(model(IDS).logits, logits) < 1e-6 and tiny.distance(logits, base(IDS).logits) > 0.1
        assert tiny.distance(logits, trained) < 1e-5
    with adapter.use("c").disable_adapter():
        assert adapter.use("c")(IDS).logits.equal(base(IDS).logits)
    with pytest.raises(ValueError, match=r"not trained on a task 'd'. Choose from \['a', 'b', 'c'\]"):
        adapter.use("d")

    units = [
        torch.cat([value.any(0) for key, value in peft.load_peft_weights(f"out/{name}").items() if "lora_B" in key])
        for name in "abc"
    ]
    assert (
        units[0] & units[2]
    ).any()  # The last task reads units of the first, and weight decay could have moved them.
    new = [units[0], units[1] & ~units[0], units[2] & ~units[1] & ~units[0]]
    settings = report.training["settings"]
    assert settings["capacity taken"] == pytest.approx(
        {name: float(own.float().mean()) for name, own in zip("abc", new, strict=True)}
    )
    assert settings["capacity left"]["free units"] == pytest.approx(1 - float(sum(new).float().mean()), abs=1e-6)
    assert "| capacity taken | a " in Path("out/c/README.md").read_text()


def test_more_sparsity_takes_fewer_units_and_used_up_capacity_warns_before_the_next_task():
    def left(names, **settings):
        shutil.rmtree("out", ignore_errors=True)
        report = run(names, sequence=HAT | settings, model=tiny.llama(), args=tiny.arguments(**ADAMW))
        return report.training["settings"]["capacity left"]["free units"]

    assert left("a", hat_sparsity=30) > left("a", hat_sparsity=0) + 0.1
    saved = peft.load_peft_weights("out/a")
    save_file({name: value + 1 for name, value in saved.items()}, "out/a/adapter_model.safetensors")
    with pytest.warns(UserWarning, match=r"used up its capacity: 0\.0% of its units are left for the task 'b'"):
        run("b", sequence=HAT, model=None)


def test_a_classifier_has_each_tasks_own_head_and_labels():
    options, before = {"processing_class": tiny.tokenizer(), "sequence_config": SequenceConfig(**HAT)}, {}
    for own in class_tasks():
        train_sequence(None if before else classifier(), [own], tiny.arguments(**ADAMW), **options)
        before[own.name] = GatedAdapter("out").use(own.name)(IDS).logits
    adapter = GatedAdapter("out")
    for name, logits in before.items():
        model = adapter.use(name)
        assert tiny.distance(model(IDS).logits, logits) < 1e-6 and len(model.config.id2label) == logits.shape[1]
    assert len({logits.shape[1] for logits in before.values()}) > 1


def test_the_best_checkpoint_comes_with_its_own_gates():
    def trained(folder, **settings):
        args = tiny.arguments(output_dir=folder, num_train_epochs=3, eval_strategy="epoch", **ADAMW | settings)
        run(
            [replace(task("a"), validation=task("a").train)],
            sequence=HAT | {"hat_sparsity": 5},
            model=tiny.llama(),
            args=args,
        )
        return GatedAdapter(folder).use("a")(IDS).logits

    worst = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    assert (
        tiny.distance(
            trained("best", save_strategy="epoch", **worst),
            trained("short", max_steps=math.ceil(len(task("a").train) / 8)),
        )
        < 1e-6
    )


@pytest.mark.parametrize(
    ("sequence", "config", "message"),
    [
        ({"hat": True, "column_rank": 2}, {}, "each give a task its own model"),
        ({"hat": True, "buffer_size": 4}, {}, "buffer_size has no effect with hat"),
        ({"hat_rank": 4}, {}, "hat_rank has no effect without hat"),
        ({"hat": True}, {"lora_rank": 2}, "hat adds the adapter itself"),
    ],
)
def test_bad_input_is_refused(sequence, config, message):
    with pytest.raises(ValueError, match=message):
        run(sequence=sequence, config=config, model=tiny.llama())
    with pytest.raises(ValueError, match="holds no gated adapter"):
        GatedAdapter("out")
