"""The programs that `benchmarks.interfaces` times, each as a user would write it. Each imports only what it needs.

    python -m benchmarks.interface_scripts NAME MODEL

It runs in a folder that `benchmarks.interfaces.prepare` has filled. NAME is a trainer's class, or a function here.
"""

import sys


def settings(name):
    import torch

    found = {"output_dir": name, "num_train_epochs": 1, "learning_rate": 3e-4, "save_strategy": "no"}
    on_gpu = torch.cuda.is_available()
    return found | {"use_cpu": not on_gpu, "bf16": on_gpu, "gradient_checkpointing": False, "report_to": "none"}


def rows(name):
    import datasets

    return datasets.Dataset.from_json(f"{name}.jsonl")


def lora():
    import peft

    return peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")


def trainer_class(name, parent_library):
    return getattr(__import__("replay_trainer" if name.startswith(("Replay", "RoD")) else parent_library), name)


def plain_trainer(name, model):
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    trainer = trainer_class(name, "transformers")(
        peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32"), lora()),
        transformers.TrainingArguments(**settings(name)),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        rows("new").map(
            lambda row: tokenizer(row["prompt"] + row["completion"]), remove_columns=["prompt", "completion"]
        ),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()


def trl_trainer(name, model, data=None):
    import trl

    kind = name.removeprefix("Replay").removeprefix("RoD").removesuffix("Trainer")
    given, changes = {"replay_dataset": "old.jsonl"} if name.startswith("RoD") else {}, {}
    if kind == "GRPO":
        given["reward_funcs"] = lambda completions, **_: [float(len(text)) for text in completions]
        changes = {"max_completion_length": 8, "num_generations": 2, "num_train_epochs": 0.5}
    trainer = trainer_class(name, "trl")(
        model=model,
        args=getattr(trl, f"{kind}Config")(**settings(name) | changes),
        train_dataset=rows(data or ("pairs" if kind in ("DPO", "KTO") else "new")),
        peft_config=lora(),
        **given,
    )
    trainer.train()
    trainer.save_model()


def two_tunes(model):
    for data in ("new", "old"):
        trl_trainer("SFTTrainer", model, data)


def train_sequence(model):
    import trl

    from replay_trainer import Task, train_sequence

    tasks = [Task(name, f"{name}.jsonl", "held_out.jsonl") for name in ("new", "old")]
    train_sequence(model, tasks, trl.SFTConfig(**settings("sequence")), peft_config=lora())


def lm_eval(model):
    import lm_eval
    import torch

    task = {"task": "choices", "dataset_path": "json", "dataset_kwargs": {"data_files": "choices.jsonl"}}
    task |= {"test_split": "train", "output_type": "multiple_choice", "target_delimiter": "", "doc_to_text": "prompt"}
    task |= {"doc_to_choice": "choices", "doc_to_target": "answer", "metric_list": [{"metric": "acc"}]}
    device, dtype = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")
    for adapter in ({}, {"peft": "SFTTrainer"}):
        arguments = {"pretrained": model, "dtype": dtype, **adapter}
        lm_eval.simple_evaluate("hf", arguments, [task], batch_size=32, device=device, bootstrap_iters=0)


def load_and_save(model):
    import peft

    peft.AutoPeftModelForCausalLM.from_pretrained("SFTTrainer").save_pretrained("saved")


def generate(model):
    import transformers

    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    start = transformers.AutoTokenizer.from_pretrained(model)("The", return_tensors="pt")
    for _ in range(len(rows("new")) // 16):
        loaded.generate(**start, do_sample=True, top_k=0, max_new_tokens=32, num_return_sequences=16)


def tokenize(model):
    import transformers

    print(transformers.AutoTokenizer.from_pretrained(model)(rows("new")[0]["prompt"]))


if __name__ == "__main__":
    name, model = sys.argv[1:]
    if name.endswith("Trainer"):
        (plain_trainer if name in ("Trainer", "ReplayTrainer") else trl_trainer)(name, model)
    else:
        globals()[name](model)
