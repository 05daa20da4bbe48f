"""Times decoding and prefill as a client sees them."""

from statistics import median

from . import prompts
from .client import Client, Reply, ServerError, as_user
from .finding import Finding

STREAMS = (1, 16)
PREFILL = 65536
_PROMPT, _ANSWER, _WARM_UP_ANSWER, _RUNS = 1024, 512, 16, 3
_REQUEST = "Write a long story that uses these notes."
METHOD = (
    f"Each time is the median of {_RUNS} runs after a warm-up, at the client, with new prompts and the "
    f"server's token counts. A stream has a prompt of about {_PROMPT:,} tokens and generates {_ANSWER}. "
    "The rate of all streams includes their prefill; that of each runs from its first token. "
    "A prefill generates one token."
)


def _run_streams(client: Client, streams: int, tokens: int) -> list[Reply]:
    chats = [as_user(prompts.fresh(client, _PROMPT, _REQUEST)) for _ in range(streams)]
    replies = client.chat_many(chats, streams, tokens, ignore_eos=True)
    for reply in replies:
        prompts.check_whole_and_uncached(reply, _PROMPT)
        if reply.tokens < tokens:
            raise ServerError(f"a stream ended after {reply.tokens} of {tokens} tokens, despite ignore_eos")
    return replies


def _total_rate(replies: list[Reply]) -> float:
    seconds = max(each.ended for each in replies) - min(each.sent for each in replies)
    return sum(each.tokens for each in replies) / seconds


def time_streams(client: Client, streams: int) -> Finding:
    _run_streams(client, streams, _WARM_UP_ANSWER)
    runs = [_run_streams(client, streams, _ANSWER) for _ in range(_RUNS)]
    totals, replies = [_total_rate(run) for run in runs], [reply for run in runs for reply in run]
    summary = f"{median(totals):,.1f} tokens/s in all ({min(totals):,.1f} to {max(totals):,.1f})"
    # A server or proxy that holds the answer back would seem to decode in no time.
    if any(each.ended - each.first_token < 0.01 * (each.ended - each.sent) for each in replies):
        return Finding(f"{summary}; the answers came in one piece")
    own_rate = median((each.tokens - 1) / (each.ended - each.first_token) for each in replies)
    wait = median(each.first_token - each.sent for each in replies)
    return Finding(f"{summary}; {own_rate:,.1f} for each, after {wait:.2f} s to the first token")


def time_prefill(client: Client) -> Finding:
    replies = []
    for _ in range(1 + _RUNS):
        chat = as_user(prompts.fresh(client, PREFILL, _REQUEST))
        replies.append(client.chat(chat, 1))
        prompts.check_whole_and_uncached(replies[-1], PREFILL)
    timed = sorted((each.ended - each.sent, each.prompt_tokens) for each in replies[1:])
    seconds, tokens = timed[_RUNS // 2]
    again = client.chat(chat, 1)
    return Finding(
        f"{seconds:.2f} s for {tokens:,} tokens ({timed[0][0]:.2f} to {timed[-1][0]:.2f} s); "
        f"{again.ended - again.sent:.2f} s for a repeat, of which {again.cached_tokens:,} tokens were cached"
    )
