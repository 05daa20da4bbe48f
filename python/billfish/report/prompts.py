"""Prompts that no prefix cache has seen, of a given number of the server's tokens."""

import functools
import random
import secrets
from collections.abc import Iterator

from .client import Client, DoesNotFit, Reply, ServerError, as_user

# A sentence takes one phrase from each line. Varied text spreads over a model's experts as real text does.
_PHRASES = [
    line.split(", ")
    for line in (
        "At dawn, Before the storm, In early spring, After a long delay, Last winter, Once again, By evening",
        "the harbour pilot, a young geologist, our neighbour, the night nurse, an old printer, the orchestra",
        "repaired, measured, quietly sold, described, painted, carried off, argued about, almost forgot",
        "a copper kettle, the northern bridge, several maps, the harvest, a broken telescope, the ledger",
        "near the river, without any help, for the museum, despite the cold, on the way home, as promised",
    )
]
# The share by which a prompt's length may miss its aim.
MARGIN = 0.02


def _evenly(phrases: list[str], source: random.Random) -> Iterator[str]:
    """Each comes once in a round, so a short text has as many characters in a token as a long one."""
    while True:
        yield from source.sample(phrases, len(phrases))


def _filler(characters: int) -> list[str]:
    sentences: list[str] = []
    source = random.Random()  # lm-eval seeds the shared one
    lines = [_evenly(phrases, source) for phrases in _PHRASES]
    while True:
        sentence = " ".join(map(next, lines)) + "."
        if (characters := characters - len(sentence) - 1) < 0:
            return sentences
        sentences.append(sentence)


@functools.cache
def _tokenizer(client: Client) -> tuple[float, float]:
    """The characters in a token, and the tokens that the chat template adds. Two short requests tell both."""
    short, long = (" ".join(_filler(characters)) for characters in (200, 3000))
    few, many = (client.chat(as_user(text), 1).prompt_tokens for text in (short, long))
    if many <= few:
        raise ServerError(f"the server counts {few} tokens in a short prompt, and {many} in a long one")
    characters = (len(long) - len(short)) / (many - few)
    return characters, few - len(short) / characters


def fresh(client: Client, tokens: int, request: str, needle: str = "", depth: float = 0) -> str:
    """Notes that hold `needle` at the share `depth` of their length, and then the request."""
    # A prefix cache matches from the first token, so a random start defeats it.
    start = f"{secrets.token_hex(6)} is the name of these notes."
    characters, added = _tokenizer(client)
    sentences = _filler(round((tokens - added) * characters) - len(start + needle + request))
    sentences.insert(round(depth * len(sentences)), needle)
    return f"{' '.join([start, *filter(None, sentences)])}\n\n{request}"


def check_whole_and_uncached(reply: Reply, tokens: int) -> None:
    if reply.prompt_tokens < 0.8 * tokens:
        raise DoesNotFit(f"the server cut a prompt of about {tokens:,} tokens to {reply.prompt_tokens:,}")
    # The chat template's own first tokens may be cached.
    if reply.cached_tokens > 0.1 * tokens:
        raise ServerError(f"the server had {reply.cached_tokens:,} tokens of a new prompt in its cache")
