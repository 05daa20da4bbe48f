"""Lets LMDeploy's engine, which insists on CUDA, run on the CPU."""

import contextlib
import inspect
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

_MEMORY = 2**32


class _Finished:
    """A stream or an event. The CPU's work is always complete."""

    def __init__(self, *_, **__):
        pass

    def query(self):
        return True

    record = synchronize = wait = wait_event = wait_stream = __init__


def _on_cpu(argument):
    is_gpu = isinstance(argument, str | torch.device) and str(argument).partition(":")[0] == "cuda"
    return torch.device("cpu") if is_gpu else argument


class OnCpu(TorchFunctionMode):
    """Holds for the thread that enters it."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        # LMDeploy asks before some of its Triton kernels. Billfish and torch must hear the truth.
        if function == torch.Tensor.is_cuda.__get__:
            return inspect.currentframe().f_back.f_globals["__name__"].startswith("lmdeploy.")
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        kwargs = {name: _on_cpu(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = "cpu"
        return function(*map(_on_cpu, args), **kwargs)


def install(capability):
    """For the rest of the process. `capability` is as in 86."""
    major, minor = divmod(capability, 10)
    properties = SimpleNamespace(
        name="pretend",
        gcnArchName="pretend",
        major=major,
        minor=minor,
        multi_processor_count=108,
        total_memory=_MEMORY,
        warp_size=32,
    )
    answers = {
        "is_available": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": properties,
        "mem_get_info": (_MEMORY, _MEMORY),
        "current_stream": _Finished(),
        "stream": contextlib.nullcontext(),
    }
    for name in ("empty_cache", "graph_pool_handle", "set_device", "synchronize"):
        answers[name] = None
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, _answer=answer, **__: _answer)
    torch.cuda.Stream = torch.cuda.Event = _Finished
    torch.Tensor.record_stream = lambda *_: None
