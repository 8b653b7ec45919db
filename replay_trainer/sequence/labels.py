"""A classifier whose labels grow."""

import re
from collections.abc import Iterable

import torch

from replay_trainer.data.model_kinds import inner_model
from replay_trainer.data.tokenizing import class_key
from replay_trainer.distributed.copies import whole_weights

_WRAPPER = re.compile(r"\.(original_module|modules_to_save\.[^.]+)")


def is_classifier(model: torch.nn.Module) -> bool:
    """Whether it gives each row one class."""
    inner = inner_model(model)
    names = (cls.__name__ for cls in type(inner).__mro__)
    by_row = any(name.endswith("Classification") and "Token" not in name for name in names)
    return by_row and len(labels_of(model)) > 1 and inner.config.problem_type in (None, "single_label_classification")


def labels_of(model: torch.nn.Module) -> list[str]:
    return [name for _, name in sorted((inner_model(model).config.id2label or {}).items())]


def with_labels(known: list[str], found: Iterable[str | int], is_untrained: bool) -> list[str]:
    """`known`, and then the labels that it lacks. Before any training, names take the places of `LABEL_0` and on."""
    labels = list(known)
    spare = [index for index, name in enumerate(labels) if is_untrained and name == f"LABEL_{index}"]
    for label in found:
        if isinstance(label, int):
            labels += [f"LABEL_{index}" for index in range(len(labels), label + 1)]
        elif class_key(label) not in map(class_key, labels):
            place = spare.pop(0) if spare else len(labels)
            labels[place : place + 1] = [label.strip()]
    return labels


def name_labels(model: torch.nn.Module, labels: list[str]) -> None:
    inner = inner_model(model)
    inner.config.id2label = dict(enumerate(labels))
    inner.config.label2id = {name: index for index, name in enumerate(labels)}
    vars(inner)["num_labels"] = len(labels)


def grow(model: torch.nn.Module, labels: list[str]) -> None:
    """New classes start as those of a new head do, the same on every rank.

    An adapter's copy of the head grows too, unless it is frozen.
    """
    inner = inner_model(model)
    linear = {name: layer for name, layer in inner.named_modules() if isinstance(layer, torch.nn.Linear)}
    heads = [name for name, layer in linear.items() if layer.out_features == inner.config.num_labels]
    if len(labels) > len(labels_of(model)) and not heads:
        raise ValueError(f"{type(inner).__name__} has no linear head to grow. Make it with all {len(labels)} labels.")
    for name in heads if len(labels) > len(labels_of(model)) else ():
        layer, is_head = linear[name], _WRAPPER.sub("", name) == _WRAPPER.sub("", heads[-1])
        if is_head and (layer.weight.requires_grad or "modules_to_save" not in name):
            for key, old, whole in list(whole_weights(layer)):
                grown = torch.cat([whole, whole.new_zeros(len(labels) - len(whole), *whole.shape[1:])])
                # Rows of zeros would pass no gradient to the layers below, and lose to the older classes for long.
                for row in range(len(whole), len(labels)) if key == "weight" else ():
                    noise = torch.randn(whole.shape[1], generator=torch.Generator().manual_seed(row))
                    grown[row] = noise * getattr(inner.config, "initializer_range", 0.02)
                setattr(layer, key, torch.nn.Parameter(grown, old.requires_grad))
            layer.out_features = len(labels)
    name_labels(model, labels)
