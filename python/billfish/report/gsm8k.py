"""Scores GSM8K. The prompts, the examples and the marking are lm-eval's, and the requests are ours."""

import importlib.util
import json
from importlib.resources import files
from pathlib import Path
from typing import Any

from .client import Client, Messages
from .finding import Finding

_AT_ONCE, _ANSWER_TOKENS = 16, 1024
_EXAMPLES_SEED = 1234  # that of lm-eval's command line
DATA_FILES = {"train": "train.jsonl", "test": "test.jsonl"}
METHOD = (
    "GSM8K is lm-eval's task `gsm8k`: five examples as turns of a chat, greedy, "
    f"with up to {_ANSWER_TOKENS:,} tokens for an answer."
)


def _task(data: Path | None) -> Any:
    import yaml
    from lm_eval.api.task import ConfigurableTask

    config = yaml.safe_load((files("lm_eval") / "tasks" / "gsm8k" / "gsm8k.yaml").read_text())
    if data is not None:
        paths = {split: str(data / name) for split, name in DATA_FILES.items()}
        config |= {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": paths}}
    task = ConfigurableTask(config=config)
    task.set_fewshot_seed(_EXAMPLES_SEED)
    return task


def score(client: Client, data: Path | None, limit: int | None) -> Finding:
    if importlib.util.find_spec("lm_eval") is None:
        return Finding("Failed: it needs lm-eval, which Billfish's extra `report` installs", failed=True)
    from lm_eval.api.model import LM
    from lm_eval.evaluator import evaluate

    replies = []

    class Served(LM):
        loglikelihood = loglikelihood_rolling = None
        tokenizer_name = "server"

        def apply_chat_template(self, chat_history: Messages, **_: Any) -> str:
            """lm-eval wants a prompt to be a string. The server applies the template."""
            return json.dumps(chat_history)

        def generate_until(self, requests: list[Any]) -> list[str]:
            chats, stop = [json.loads(each.args[0]) for each in requests], requests[0].args[1]["until"]
            replies.extend(client.chat_many(chats, _AT_ONCE, _ANSWER_TOKENS, stop=stop))
            return [each.text for each in replies]

    task = _task(data)
    results = evaluate(
        Served(), {"tasks": {"gsm8k": task}}, limit=limit, apply_chat_template=True, fewshot_as_multiturn=True
    )["results"]["gsm8k"]
    asked, total = len(replies), len(task.eval_docs)
    shares = {name: results[f"exact_match,{name}"] for name in ("flexible-extract", "strict-match")}
    notes = [
        f"{share:.2%} ({round(share * asked):,} of {asked:,}) by {name}" for name, share in shares.items()
    ]
    if cut_off := sum(each.is_cut_off for each in replies):
        notes.append(f"{cut_off:,} answers were cut off")
    if asked < total:
        notes.append(f"only the first {asked:,} of {total:,} problems")
    if data is not None:
        notes.append("problems from local files")
    return Finding("; ".join(notes))
