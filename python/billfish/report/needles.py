"""Asks for a number that is stated once in a long prompt."""

import secrets

from . import prompts
from .client import Client, as_user
from .finding import Finding

LENGTHS = (4096, 32768, 131072)
_DEPTHS = (0.1, 0.5, 0.9)
_ANSWER_TOKENS = 512  # room for a model that thinks first
METHOD = (
    "A random six-digit number is stated once, at 10%, 50% or 90% of the prompt, and asked for at its end."
)


def find(client: Client, length: int) -> Finding:
    # A little short, so that it fits a context of just this length.
    tokens = round(length * (1 - prompts.MARGIN))
    counts, misses = [], []
    for depth in _DEPTHS:
        number = str(100_000 + secrets.randbelow(900_000))
        request = "What is the code of the safe? Answer with the number alone."
        text = prompts.fresh(client, tokens, request, f"The code of the safe is {number}.", depth)
        reply = client.chat(as_user(text), _ANSWER_TOKENS)
        prompts.check_whole_and_uncached(reply, tokens)
        counts.append(reply.prompt_tokens)
        if number not in reply.text.replace(",", ""):
            misses.append(f"At {depth:.0%}, in place of {number}: {' '.join(reply.text.split())}")
    found = f"{len(_DEPTHS) - len(misses)} of {len(_DEPTHS)} found"
    return Finding(f"{found}, in prompts of {min(counts):,} to {max(counts):,} tokens", "\n".join(misses))
