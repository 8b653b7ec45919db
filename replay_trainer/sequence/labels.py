"""Adds classes to a classifier's head as new tasks bring them."""

import re
from collections.abc import Iterable

import torch

from replay_trainer.data.model_kinds import inner_model
from replay_trainer.data.tokenizing import class_key
from replay_trainer.distributed.copies import whole_weights

_WRAPPER = re.compile(r"\.(original_module|modules_to_save\.[^.]+)")


def is_classifier(model: torch.nn.Module) -> bool:
    """Return whether the model predicts one class for each row."""
    inner = inner_model(model)
    names = (cls.__name__ for cls in type(inner).__mro__)
    by_row = any(name.endswith("Classification") and "Token" not in name for name in names)
    return by_row and len(labels_of(model)) > 1 and inner.config.problem_type in (None, "single_label_classification")


def labels_of(model: torch.nn.Module) -> list[str]:
    return [name for _, name in sorted((inner_model(model).config.id2label or {}).items())]


def with_labels(known: list[str], new: Iterable[str | int], is_untrained: bool) -> list[str]:
    """Return `known`, followed by the labels in `new` that it lacks.

    If the model `is_untrained`, new names first replace the placeholders `LABEL_0`, `LABEL_1` and so on.
    """
    labels = list(known)
    placeholders = [index for index, name in enumerate(labels) if is_untrained and name == f"LABEL_{index}"]
    for label in new:
        if isinstance(label, int):
            labels += [f"LABEL_{index}" for index in range(len(labels), label + 1)]
        elif class_key(label) not in map(class_key, labels):
            place = placeholders.pop(0) if placeholders else len(labels)
            labels[place : place + 1] = [label.strip()]
    return labels


def name_labels(model: torch.nn.Module, labels: list[str]) -> None:
    """Write the labels into the model's config."""
    inner = inner_model(model)
    inner.config.id2label = dict(enumerate(labels))
    inner.config.label2id = {name: index for index, name in enumerate(labels)}
    vars(inner)["num_labels"] = len(labels)


def _grow_layer(layer: torch.nn.Linear, size: int, std: float) -> None:
    """Add outputs to a layer, initialized as a new head's would be, and the same on every rank."""
    for key, old, whole in list(whole_weights(layer)):
        grown = torch.cat([whole, whole.new_zeros(size - len(whole), *whole.shape[1:])])
        if key == "weight":
            # Rows of zeros would pass no gradient to the layers below, and lose to the older classes for long.
            for row in range(len(whole), size):
                grown[row] = torch.randn(whole.shape[1], generator=torch.Generator().manual_seed(row)) * std
        setattr(layer, key, torch.nn.Parameter(grown, old.requires_grad))
    layer.out_features = size


def grow(model: torch.nn.Module, labels: list[str]) -> None:
    """Extend the classifier's head to `labels`, in place. An adapter's copy of the head grows too, unless frozen."""
    inner = inner_model(model)
    if len(labels) > len(labels_of(model)):
        linear = {name: layer for name, layer in inner.named_modules() if isinstance(layer, torch.nn.Linear)}
        heads = [name for name, layer in linear.items() if layer.out_features == inner.config.num_labels]
        if not heads:
            raise ValueError(
                f"{type(inner).__name__} has no linear head to grow. Make it with all {len(labels)} labels."
            )
        for name in heads:
            is_head = _WRAPPER.sub("", name) == _WRAPPER.sub("", heads[-1])
            if is_head and (linear[name].weight.requires_grad or "modules_to_save" not in name):
                _grow_layer(linear[name], len(labels), getattr(inner.config, "initializer_range", 0.02))
    name_labels(model, labels)
