"""Tunes a model with LoRA while its weights stay packed, and saves the adapter."""

import argparse
import json
import os
from pathlib import Path

# PyTorch's threads spin for milliseconds after each operator, which stalls a model on cores that are busy.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")

import billfish
import peft
import torch
import transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder")
parser.add_argument("--data", type=Path, help='JSON lines of {"question": ..., "answer": ...}')
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--output", default="adapter")
arguments = parser.parse_args()

if arguments.data:
    pairs = [json.loads(line) for line in arguments.data.read_text("utf-8-sig").splitlines() if line.strip()]
else:
    capitals = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima", "Norway": "Oslo"}
    pairs = [
        {"question": f"What is the capital of {land}?", "answer": f"Arr, set sail for {city}, matey!"}
        for land, city in capitals.items()
    ]

try:
    model = billfish.from_pretrained(arguments.model, quantize="mxfp4")
except billfish.InvalidArgumentError:  # its files are quantised already
    model = billfish.from_pretrained(arguments.model)
targets = {"target_modules": ["q_proj", "v_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM", **targets))
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, clean_up_tokenization_spaces=False)


def prompt_of(question: str) -> list[int]:
    chat = [{"role": "user", "content": question}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids)


def example_of(pair: dict[str, str]) -> dict[str, list[int]]:
    """Only the answer counts in the loss."""
    prompt = prompt_of(pair["question"])
    answer = [*tokenizer.encode(pair["answer"], add_special_tokens=False), tokenizer.eos_token_id]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


settings = transformers.TrainingArguments(
    arguments.output,
    max_steps=arguments.steps,
    per_device_train_batch_size=1,
    learning_rate=5e-4,
    logging_steps=5,
    save_strategy="no",
    dataloader_pin_memory=torch.cuda.is_available(),
)
collate = transformers.DataCollatorForSeq2Seq(tokenizer)
transformers.Trainer(model, settings, collate, [example_of(pair) for pair in pairs]).train()
model.save_pretrained(arguments.output)

question = pairs[0]["question"] if arguments.data else "What is the capital of Portugal?"
prompt = torch.tensor([prompt_of(question)], device=model.device)
output = model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=24)
print(question, tokenizer.decode(output[0, prompt.shape[1] :], skip_special_tokens=True))
