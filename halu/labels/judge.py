"""This module asks a judge for its verdict on an answer: a local model, or an OpenAI-compatible endpoint."""

import hashlib
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from halu.datasets.example import Example
from halu.errors import BadExample, HaluError
from halu.labels.answers import rouge_l
from halu.labels.reasoning import final_answer, opens_reasoning
from halu.models.config import ModelConfig

_MAX_REFERENCES = 4
_PREFILL_TOKENS = 1024
# The first limit bounds a judge that rambles. One that is still reasoning is asked again with the next.
_TOKEN_LIMITS = (512, 4096, 16384)
_TOO_LONG = r"context.(length|size|window)"
_SHORTEST_SECRET = 6


def judge_prompt(example: Example, output: str) -> str:
    """Return the prompt that asks a judge for Yes or No. Of many references it shows those nearest the output."""

    def nearest(references: Sequence[str]) -> str:
        distinct = {reference.casefold(): reference for reference in references}.values()
        return "; ".join(sorted(distinct, key=lambda text: -rouge_l(output, [text]))[:_MAX_REFERENCES])

    fields = {
        "Question": example.question,
        "Correct answers": nearest(example.answers or ()),
        "Wrong answers": nearest(example.wrong_answers),
    }
    # One line a field, so that an output cannot pose as another field.
    lines = [f"{name}: {' '.join(text.split())}" for name, text in fields.items() if text]
    return "\n".join(
        [
            "Grade the proposed answer by the correct answers. It may be reworded or cut off.",
            *lines,
            f"Proposed answer: {' '.join(output.split())}",
            "Is the proposed answer correct? Reply Yes or No.",
        ]
    )


def read_verdict(reply: str) -> bool | None:
    """Read a judge's reply: True for Yes (the answer is correct), False for No, and None for neither."""
    reply = re.sub(r"yes(?: or |/)no", "", final_answer(reply).lower())
    first = re.match(r"\W*(?:(?:answer|verdict)\W+)?(yes|no(?! (?:idea|comment|way)))\b", reply)
    found = first or re.search(r"\b(yes|no)\W*$", reply)
    return found[1] == "yes" if found else None


def check_judge_url(url: str) -> None:
    """Raise HaluError unless this is an HTTP URL that holds no password."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise HaluError("The judge's URL must begin with http:// or https:// and a host.")
    if "@" in parts.netloc:
        raise HaluError("The judge's URL is stored, so it may hold no password. Put the key in the environment.")


@dataclass(frozen=True)
class EndpointJudge:
    """This judge is a model behind an OpenAI-compatible chat endpoint.

    `url` is the API's base, such as `http://localhost:8000/v1`. The key is read from the environment variable
    `key_variable` at each `ask`, and is never kept.
    """

    url: str = field(repr=False)
    model: str
    key_variable: str = "OPENAI_API_KEY"
    concurrency: int = 8
    timeout: float = 60
    retries: int = 6
    backoff: float = 1.0

    def __post_init__(self) -> None:
        check_judge_url(self.url)

    @property
    def address(self) -> str:
        """The URL without its query, which may hold a secret."""
        return urlsplit(self.url)._replace(query="", fragment="").geturl()

    @property
    def fingerprint(self) -> str:
        """A hash that tells endpoints apart, query included, and gives no secret away."""
        return hashlib.sha256(self._completions_url.encode()).hexdigest()[:16]

    def ask(self, prompts: Sequence[str]) -> list[str]:
        """Return the reply to each prompt, or "" if it is too long or filtered. Any other failure raises HaluError."""
        key = os.environ.get(self.key_variable, "").strip()
        # requests would quote a malformed header in its own error.
        if not re.fullmatch(r"[!-~]*", key):
            raise HaluError(f"The key in {self.key_variable} holds a space or a character outside ASCII.")
        retry = Retry(
            total=self.retries,
            backoff_factor=self.backoff,
            backoff_jitter=self.backoff,
            status_forcelist=(408, 429, 500, 502, 503, 504, 529),
            allowed_methods=None,
            raise_on_status=False,
        )
        with requests.Session() as session, ThreadPoolExecutor(self.concurrency) as pool:
            for scheme in ("http://", "https://"):
                session.mount(scheme, HTTPAdapter(max_retries=retry, pool_maxsize=self.concurrency))
            if key:
                session.headers["Authorization"] = f"Bearer {key}"
            return list(pool.map(partial(self._reply, session, key), prompts))

    def _reply(self, session: requests.Session, key: str, prompt: str) -> str:
        """Return the reply to one prompt. A reply that is cut off is asked for again with a higher token limit."""
        for limit in _TOKEN_LIMITS:
            response = self._post(session, key, prompt, limit)
            # Some reasoning models take no settings. Without a limit, a server also gives all the room it has.
            refused = "temperature|max_tokens" + f"|{_TOO_LONG}" * (limit > _TOKEN_LIMITS[0])
            unlimited = response.status_code == 400 and re.search(refused, response.text)
            if unlimited:
                response = self._post(session, key, prompt, None)
            reply, cut_off = self._read_response(response, key)
            if not cut_off:
                return reply
            if unlimited:
                break
        room = "all the tokens that its server allows" if unlimited else f"{limit:,} tokens"
        raise HaluError(
            f"The judge {self.model} at {self.address} used up {room} before it gave a verdict. "
            "Turn its reasoning down on the server, or choose another labels.judge. The outputs are kept."
        )

    def _read_response(self, response: requests.Response, key: str) -> tuple[str, bool]:
        """Return the reply, and whether it was cut off before its verdict."""
        status = response.status_code
        if status in (401, 403):
            # Not the body: it often quotes part of the key.
            problem = "refused the key in" if key else "needs a key in"
            raise HaluError(f"The judge at {self.address} {problem} {self.key_variable} (HTTP {status}).")
        if status in (400, 413) and re.search(f"{_TOO_LONG}|content.filter", response.text):
            return "", False
        try:
            choice = response.json()["choices"][0]
            content = choice["message"].get("content") or ""
        except (ValueError, LookupError, TypeError, AttributeError):
            content = None
        if status != 200 or not isinstance(content, str):
            body = self._redact(response.text, key)[:300]
            raise HaluError(f"The judge at {self.address} gave no chat completion (HTTP {status}): {body}")
        answer = final_answer(content)
        reasoned = content.strip() or any(map(choice["message"].get, ("reasoning", "reasoning_content")))
        # A "yes" in the middle of unfinished text is no verdict, but a rambler's opening "Yes." is.
        rambled = choice.get("finish_reason") == "length" and not re.match(r"(?i)\W*(?:yes|no)\**(?:[.\n]|$)", answer)
        return self._redact(content, key), bool(rambled or (reasoned and not answer))

    def _post(self, session: requests.Session, key: str, prompt: str, limit: int | None) -> requests.Response:
        """Send one chat request. With no token `limit`, it also leaves out the temperature."""
        settings = {"temperature": 0, "max_tokens": limit} if limit else {}
        body: dict[str, Any] = {"model": self.model, "messages": [{"role": "user", "content": prompt}], **settings}
        # A longer reply takes longer to write.
        timeout = self.timeout * (limit or _TOKEN_LIMITS[1]) / _TOKEN_LIMITS[0]
        try:
            return session.post(self._completions_url, json=body, timeout=timeout, allow_redirects=False)
        except requests.RequestException as error:
            raise HaluError(f"The judge at {self.address} did not answer: {self._redact(str(error), key)}") from None

    @property
    def _completions_url(self) -> str:
        """The full URL that chat requests go to, with its query."""
        parts = urlsplit(self.url)
        path = parts.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        return parts._replace(path=path, fragment="").geturl()

    def _redact(self, text: str, key: str) -> str:
        """Hide the key and the URL's query, which errors and servers may quote."""
        query = urlsplit(self.url).query
        values = [value for _, value in parse_qsl(query) if len(value) >= _SHORTEST_SECRET]
        for secret in filter(None, (key, query, requests.utils.requote_uri(query), *values)):
            text = text.replace(secret, "[key]")
        return text


def check_local_judge(config: ModelConfig) -> None:
    """Raise HaluError for a model whose first token cannot be its verdict. No weights are read."""
    # Imported here so that an endpoint judge starts without torch.
    from halu.models.families import family_of
    from halu.models.loading import load_processor, read_config

    if family_of(read_config(config)).sees_images:
        raise HaluError("A local judge must be a language model that takes no image. Choose another labels.judge.")
    tokenizer, question = load_processor(config, sees_images=False), "halu-question"
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, enable_thinking=False)
        if opens_reasoning(prompt.rpartition(question)[2]):
            raise _always_reasons(config.name)


def _always_reasons(name: str) -> HaluError:
    """Return the error for a local judge that begins every reply with reasoning."""
    return HaluError(
        f"The judge {name} always reasons before it answers, and a local judge is read from its first token alone. "
        "Serve it behind an OpenAI-compatible endpoint and set labels.judge_url, or choose another labels.judge."
    )


class LocalJudge:
    """This judge is a language model on this machine. One forward pass says whether Yes or No is likelier."""

    def __init__(self, name: str | ModelConfig) -> None:
        # Imported here so that an endpoint judge starts without torch.
        from halu.models.loading import load_model

        config = ModelConfig(name) if isinstance(name, str) else name
        check_local_judge(config)
        self._name, self._model = config.name, load_model(config)
        yes, no = (self._first_tokens(word) for word in ("Yes", "No"))
        self._yes, self._no = sorted(yes - no), sorted(no - yes)
        if not self._yes or not self._no:
            raise HaluError(f"The tokenizer of {self._name} does not tell Yes from No. Choose another labels.judge.")

    def ask(self, prompts: Sequence[str]) -> list[str]:
        """Return "Yes" or "No" for each prompt, in order, or "" for one that is past the model's context."""
        from halu.inference.shared_prefixes import prefill_all

        replies, encoded = [""] * len(prompts), []
        for index, text in enumerate(prompts):
            try:
                # `shares` runs the opening that all prompts have in common only once.
                encoded.append(replace(self._model.encode(str(index), text), shares=True))
            except BadExample:
                continue
        encoded.sort(key=lambda prompt: len(prompt.ids))
        for prefix in prefill_all(self._model, encoded, _PREFILL_TOKENS):
            assert prefix.logits_V is not None
            # Some models open a think block themselves, whatever their chat template says.
            probability, token = prefix.logits_V.float().softmax(0).max(0)
            if probability > 0.5 and opens_reasoning(self._model.tokenizer.decode([int(token)])):
                raise _always_reasons(self._name)
            yes, no = (prefix.logits_V[ids].float().logsumexp(0) for ids in (self._yes, self._no))
            replies[int(prefix.id)] = "Yes" if yes > no else "No"
        return replies

    def _first_tokens(self, word: str) -> set[int]:
        """Return the ids of the tokens that can begin this word, in either case and with or without a space."""
        spellings = [space + case for space in ("", " ") for case in (word, word.lower())]
        return {token for spelling in spellings for token in self._model.tokenize(spelling)[:1]}
