"""Pretend accelerators, for finding on a CPU the faults that only several devices show.

Each tensor is computed on the CPU, and its memory is tagged with the device that it claims to be on. An operation on
two devices raises, as CUDA's does. Reading a value on the host counts as a wait. Backward passes are not checked.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import PropertyMock, patch

import accelerate
import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

HOST, FIRST = torch.device("cpu"), torch.device("cuda:0")
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
SIZED_BY_VALUES = {"nonzero", "unique", "masked_select", "bincount"}
ACROSS_DEVICES = {"copy_", "__set__", "backward", "grad", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}


def tensors_in(value):
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, torch.Tensor)]


def as_device(name):
    device = torch.device(f"cuda:{name}" if isinstance(name, int) else name)
    return FIRST if device == torch.device("cuda") else device


def device_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.device if tensor.is_meta else vars(tensor.untyped_storage()).get("claims", HOST)


def tagged(result, device):
    with torch._C.DisableTorchFunction():
        for tensor in tensors_in(result):
            if not tensor.is_meta:
                tensor.untyped_storage().claims = device
    return result


class PretendDevices(TorchFunctionMode):
    """`waits` counts, by operation, the times that the host would have waited for a device."""

    def __init__(self):
        super().__init__()
        self.waits = Counter()

    def __torch_function__(self, function, _, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self.read_attribute(function, args[0])
        if name in ("to", "cuda", "cpu", "type_as"):
            return self.move(name, args[0], args[1:], kwargs)
        if name in ("device", "_parse_to"):
            return function(
                *(as_device(one) if type(one) is int and not at else one for at, one in enumerate(args)), **kwargs
            )
        if name in ACROSS_DEVICES:
            return function(*args, **kwargs)
        if name.startswith("_foreach_"):
            results = function(*args, **kwargs)
            return results and [tagged(new, device_of(old)) for new, old in zip(results, args[0], strict=True)]
        device = self.only_device(name, args, kwargs)
        if kwargs.get("device") is not None:
            device = as_device(kwargs["device"])
            kwargs["device"] = HOST if device.type == "cuda" else device
        result = function(*args, **kwargs)
        if name == "as_tensor" and result is args[0]:
            return self.move("to", result, [device], {})
        return tagged(result, device)

    def read_attribute(self, getter, tensor):
        name, device = getattr(getter.__self__, "__name__", None), device_of(tensor)
        if name == "device":
            return device
        if name in ("is_cuda", "is_cpu"):
            return name == f"is_{device.type}"
        return tagged(getter(tensor), device) if name == "grad" else getter(tensor)

    def move(self, name, tensor, args, kwargs):
        source = device_of(tensor)
        target = kwargs.pop("device", None)
        rest = []
        for value in args:
            if isinstance(value, torch.Tensor):
                target = device_of(value)
                rest.append(value.dtype)
            elif isinstance(value, torch.dtype):
                rest.append(value)
            elif isinstance(value, str | torch.device) or type(value) is int:
                target = value
        target = as_device(target if target is not None else {"cuda": FIRST, "cpu": HOST}.get(name, source))
        if source.type == "cuda" and target == HOST:
            self.waits["cpu"] += 1
        if kwargs.get("dtype", 1) is None:
            del kwargs["dtype"]
        moved = tensor.to(HOST if target.type == "cuda" else target, *rest, **kwargs)
        return tagged(moved.clone() if moved is tensor and target != source else moved, target)

    def only_device(self, name, args, kwargs):
        """Return the device of an operation's inputs. Indices and single numbers may also be on the host."""
        inputs = tensors_in(args[0] if name == "__deepcopy__" else [args, kwargs])
        is_indexing = name in ("__getitem__", "__setitem__")
        indices = tensors_in(args[1]) if is_indexing else []
        if is_indexing:  # A slice may be filled from any device.
            inputs = [
                args[0],
                *(one for one in indices if device_of(one) != HOST),
                *(tensors_in(args[2:]) * bool(indices)),
            ]
        is_written = name.endswith("_") and (not name.endswith("__") or name.startswith("__i"))
        devices = {
            device_of(one)
            for at, one in enumerate(inputs)
            if one.ndim or device_of(one) != HOST or (is_written and not at)
        }
        if len(devices) > 1:
            raise RuntimeError(f"{name} got tensors on {sorted(map(str, devices))}.")
        device = devices.pop() if devices else HOST
        if device.type == "cuda":
            if name in ("numpy", "__array__"):
                raise TypeError(f"A tensor on {device} cannot become a NumPy array.")
            is_masked = name == "__getitem__" and any(one.dtype == torch.bool for one in indices)
            self.waits[name] += name in READS | SIZED_BY_VALUES or is_masked
        return device


@contextmanager
def pretend_gpus():
    """Within the block a trainer is on the first pretend GPU, and a model may be moved to any."""
    real_device = transformers.TrainingArguments.device.fget
    with ExitStack() as stack:
        devices = stack.enter_context(PretendDevices())
        # Reading the real device sets Accelerate up.
        on_first = property(lambda args: real_device(args) and FIRST)
        stack.enter_context(patch.object(transformers.TrainingArguments, "device", on_first))
        stack.enter_context(patch.object(accelerate.Accelerator, "device", PropertyMock(return_value=FIRST)))
        stack.enter_context(patch("torch.cuda.get_device_name", return_value="Pretend"))
        stack.enter_context(patch("torch.cuda.get_device_capability", return_value=(8, 0)))
        stack.enter_context(patch("torch.cuda.device", nullcontext))
        yield devices


def split_in_two(model):
    """Put the second half of a two-layer Llama on the second GPU. A tied output layer stays with the embeddings."""
    places = {"embed_tokens": 0, "rotary_emb": 0, "layers.0": 0, "layers.1": 1, "norm": 1}
    head = int(not model.config.tie_word_embeddings)
    return accelerate.dispatch_model(model, {"lm_head": head} | {f"model.{name}": at for name, at in places.items()})
