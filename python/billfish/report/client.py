"""Requests to an OpenAI-compatible server."""

import contextlib
import functools
import http.client
import json
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

Messages = list[dict[str, str]]
# The API has no code for a prompt that is too long. These are LMDeploy's, vLLM's and SGLang's words.
_TOO_LONG = re.compile(r"context.length|maximum (model|allowed) length|too long", re.IGNORECASE)


class ServerError(Exception):
    pass


class DoesNotFit(ServerError):
    """The prompt is longer than the server's context."""


@dataclass(frozen=True)
class Reply:
    """The counts are the server's own, and the times are of time.perf_counter."""

    text: str
    is_cut_off: bool
    prompt_tokens: int
    cached_tokens: int
    tokens: int
    sent: float
    first_token: float
    ended: float


def as_user(text: str) -> Messages:
    return [{"role": "user", "content": text}]


class Client:
    """It talks to the URL's host alone: a proxy or a redirect would be timed, and would see the key."""

    def __init__(self, url: str, model: str | None, key: str | None, timeout: float) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("the URL must be like http://127.0.0.1:23333")
        if "@" in parts.netloc or parts.query:
            raise ValueError("the URL must have no user, password or query. A key goes in BILLFISH_API_KEY")
        if key and not (key.isascii() and key.isprintable()):
            raise ValueError("BILLFISH_API_KEY must be printable ASCII")
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self.host, self.model = parts.hostname, model
        self._connect = functools.partial(kind, self.host, parts.port or kind.default_port, timeout=timeout)
        self._root = parts.path.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {key}"} if key else {}
        )

    def find_model(self) -> str:
        """Takes the server's only model, or checks that it has the one that was named."""
        with self._response("/models") as response:
            models = [str(each["id"]) for each in json.load(response)["data"]]
        if self.model is None and len(models) == 1:
            self.model = models[0]
        if self.model is None or self.model not in models:
            raise ServerError(f"--model must name one of the server's models: {', '.join(models)}")
        return self.model

    def chat(self, messages: Messages, max_tokens: int, **settings: Any) -> Reply:
        """Decodes greedily."""
        body = {
            "model": self.model,
            "messages": messages,
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **settings,
        }
        sent = time.perf_counter()
        with self._response("/chat/completions", json.dumps(body).encode()) as response:
            return _read_stream(response, sent)

    def chat_many(
        self, chats: Sequence[Messages], at_once: int, max_tokens: int, **settings: Any
    ) -> list[Reply]:
        """After a failure, the requests that have not been sent are dropped."""
        with ThreadPoolExecutor(at_once) as pool:
            return list(pool.map(lambda messages: self.chat(messages, max_tokens, **settings), chats))

    @contextlib.contextmanager
    def _response(self, path: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        try:
            with contextlib.closing(self._connect()) as connection:
                connection.request("GET" if body is None else "POST", self._root + path, body, self._headers)
                with connection.getresponse() as response:
                    if response.status != http.HTTPStatus.OK:
                        raise _refusal(f"HTTP {response.status}: {response.read().decode(errors='replace')}")
                    yield response
        except (OSError, http.client.HTTPException) as error:
            raise ServerError(f"the connection failed: {error}") from error
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ServerError(f"the answer is not in OpenAI's format: {error!r}") from error


def _refusal(message: str) -> ServerError:
    return DoesNotFit(message) if _TOO_LONG.search(message) else ServerError(message)


def _read_stream(response: http.client.HTTPResponse, sent: float) -> Reply:
    text, first_token, finish, usage = "", None, None, None
    for line in response:
        if not line.startswith(b"data:"):
            continue
        if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
            break
        event = json.loads(data)
        if event.get("error"):
            raise _refusal(json.dumps(event["error"], ensure_ascii=False))
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            text += delta.get("content") or ""
            finish = choice.get("finish_reason") or finish
            if first_token is None and any(map(delta.get, ("content", "reasoning_content", "reasoning"))):
                first_token = time.perf_counter()
    ended = time.perf_counter()
    if finish not in ("stop", "length"):
        raise ServerError(f"the answer broke off, with finish_reason {finish}")
    if usage is None:
        raise ServerError("the server does not count tokens: its stream has no usage")
    return Reply(
        text=text,
        is_cut_off=finish == "length",
        prompt_tokens=int(usage["prompt_tokens"]),
        cached_tokens=int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
        tokens=int(usage["completion_tokens"]),
        sent=sent,
        first_token=first_token or ended,
        ended=ended,
    )
