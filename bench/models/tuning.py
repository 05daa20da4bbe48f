"""Tunes a trained model with LoRA, packed and dequantised, and compares the losses and the adapter's logits.

python3 -m bench.models.tuning [--steps 30] [--tokens 128] [--format mxfp4] [--device cpu]
"""

import argparse
import copy
import tempfile
from typing import Any

import billfish
import peft
import torch
import transformers
from transformers.initialization import no_init_weights

from . import text


def lora_settings(**changes: Any) -> Any:
    targets = {"target_modules": ["q_proj", "v_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
    return peft.LoraConfig(**{"r": 8, "lora_alpha": 16, "task_type": "CAUSAL_LM"} | targets | changes)


def dequantised(packed: Any, dtype: torch.dtype) -> Any:
    """transformers' own model, with the values that the packed one's weights stand for."""
    config = copy.deepcopy(packed.config)
    del config.quantization_config
    with no_init_weights(), torch.device(packed.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.requires_grad_(False).tie_weights()
    left = dict(model.state_dict())

    def fill(
        name: str, weights: list[Any], place: Any = ..., interleaved: bool = False, flip: bool = False
    ) -> None:
        def joined(tensors: list[torch.Tensor]) -> torch.Tensor:
            return torch.stack(tensors, int(interleaved)).flatten(0, 1)

        values = joined([billfish.dequantize(each, torch.float32) for each in weights])
        model.get_parameter(name)[place] = values.T if flip else values
        left.pop(name, None)
        if weights[0].bias is not None:
            name = name.removesuffix("weight") + ("bias" if name.endswith(".weight") else "_bias")
            model.get_parameter(name)[place] = joined([each.bias for each in weights])
            left.pop(name, None)

    for name, module in packed.named_modules():
        if isinstance(module, billfish.Linear):
            fill(f"{name}.weight", [module.export()])
        elif isinstance(module, billfish.Experts):
            for number in range(module.num_experts):
                gate, up, down = module.export(number)
                for stack, weights in zip(module.stacks, ([gate, up] if gate else [up], [down]), strict=True):
                    fill(f"{name}.{stack.parameter}", weights, number, module.interleaved, stack.inputs_first)
    own = dict(packed.named_parameters(remove_duplicate=False)) | dict(packed.named_buffers())
    for name, tensor in left.items():
        tensor.copy_(own[name].detach())
    return model.eval()


def tune(model: Any, rows: torch.Tensor, steps: int, folder: str, **changes: Any) -> tuple[Any, list[float]]:
    """The model with its adapter, which is saved in `folder`, and each step's loss."""
    torch.manual_seed(0)
    model = peft.get_peft_model(model, lora_settings())
    settings = {
        "max_steps": steps,
        "per_device_train_batch_size": 1,
        "learning_rate": 3e-4,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": model.device.type == "cpu",
    }
    examples = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(folder, **settings | changes), train_dataset=examples
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    model.save_pretrained(folder)
    return model.eval(), [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def _logits(model: Any, rows: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return model(rows.to(model.device), use_cache=False).logits.float().cpu()


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> str:
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    same = (actual.argmax(-1) == expected.argmax(-1)).float().mean()
    return f"{errors.median():.2%} of a token's norm in the median, and the same best token for {same:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=text.MODEL)
    parser.add_argument("--format", default="mxfp4")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--tokens", type=int, default=128, help="in each step")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    windows = text.windows(arguments.model, 12 * text.CONTEXT)[:, : arguments.tokens]
    rows, unseen = windows[:10], windows[10:]

    packed = billfish.from_pretrained(arguments.model, quantize=arguments.format, device=arguments.device)
    plain = dequantised(packed, torch.float32)
    untuned = _logits(plain, unseen)
    print("Packed against dequantised, untuned:", _distance(_logits(packed, unseen), untuned), flush=True)
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        packed, losses = tune(packed, rows, arguments.steps, ours)
        plain, their_losses = tune(plain, rows, arguments.steps, theirs)
        print(f"{'steps':>8} {'packed':>8} {'dequantised':>12}")
        for first in range(0, arguments.steps, len(rows)):
            own, other = (torch.tensor(each[first : first + len(rows)]) for each in (losses, their_losses))
            print(f"{f'{first + 1}-{first + len(own)}':>8} {own.mean():8.4f} {other.mean():12.4f}")
        gap = max(abs(own - other) for own, other in zip(losses, their_losses, strict=True))
        print(f"Largest difference in one step: {gap:.4f}")
        tuned = _logits(peft.PeftModel.from_pretrained(plain.unload(), ours), unseen)
    print("The packed model's adapter, on both:", _distance(_logits(packed, unseen), tuned))
    print("What that adapter changes:", _distance(untuned, tuned))


if __name__ == "__main__":
    main()
