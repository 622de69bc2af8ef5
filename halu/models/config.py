"""This module holds the settings that name a model and say how it is prompted. It imports without torch."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from halu.models.hub_errors import hub_error
from halu.store.records import without_defaults
from halu.tasks import Task, find_task


@dataclass(frozen=True)
class ModelConfig:
    """A model config names a checkpoint, and says how it is loaded."""

    name: str
    """The model's name on the Hugging Face hub, or the path of its folder."""
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is bfloat16 on a GPU and float32 on a CPU."""
    processor: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    prompt: str | None = None
    """This model's prompt, where it differs from the experiment's."""

    @property
    def is_folder(self) -> bool:
        """Return whether the model is a local folder rather than a name on the hub."""
        return Path(self.name).is_dir()

    @property
    def short_name(self) -> str:
        """Return the name that results show: the model's name on the hub, or the name of its folder."""
        return Path(self.name).name if self.is_folder else self.name

    @property
    def hub_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that every `from_pretrained` call for this model takes."""
        revision = None if self.is_folder else self.revision
        return {"revision": revision, "trust_remote_code": self.trust_remote_code}

    @property
    def identity(self) -> dict[str, Any]:
        """Return the settings that decide the model's states, for use in a recipe once `revision` is resolved.

        The model's location is not among them. An empty `processor` is given as None, which a recipe leaves out.
        """
        return {"revision": self.revision, "dtype": self.dtype, "processor": self.processor or None}


@dataclass(frozen=True)
class Prompting:
    """A prompting says how an example becomes a prompt, and how long the model's reply may be."""

    task: Task
    prompt: str
    """The template, which may hold `{question}` and `{context}`. Without `{context}`, any context goes first."""
    max_new_tokens: int
    reply_start: str = ""
    """The model's reply is made to begin with these words. With `{question}` in them, it completes the question."""

    def to_json(self) -> dict[str, Any]:
        """Return the settings that are not at their defaults, with the task by name."""
        return without_defaults(self) | {"task": self.task.name}

    @staticmethod
    def from_json(record: dict[str, Any]) -> "Prompting":
        """Rebuild a prompting from the record that `to_json` returned."""
        return Prompting(find_task(record["task"]), **{key: value for key, value in record.items() if key != "task"})

    def text(self, question: str | None, context: str | None) -> str:
        """Return the prompt template filled in with an example's question and context."""
        template = self.prompt
        if context and "{context}" not in template:
            template = "{context}\n" + template
        values = {"question": question or "", "context": context or ""}
        return re.sub(r"\{(question|context)\}", lambda match: values[match[1]], template)

    def reply(self, question: str | None) -> str:
        """Return `reply_start` filled in with an example's question."""
        return self.reply_start.replace("{question}", question or "")


def resolve_revision(config: ModelConfig) -> str:
    """Return a hub model's commit, from the local cache when offline, or a digest of a local model's files."""
    if config.is_folder:
        files = sorted(p for p in Path(config.name).iterdir() if p.is_file() and _affects_outputs(p))
        with ThreadPoolExecutor() as pool:
            return hashlib.sha256(b"".join(pool.map(_file_digest, files))).hexdigest()[:40]
    return checkpoint_folder(config).name


def checkpoint_folder(config: ModelConfig) -> Path:
    """Return the model's own folder, or for a hub model the cache's folder for its commit."""
    if config.is_folder:
        return Path(config.name)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(config.name, "config.json", revision=config.revision)).parent
    except Exception as error:
        raise hub_error(config.name, config.revision, error) from error


def _affects_outputs(path: Path) -> bool:
    """Return whether a checkpoint's file can change the model's outputs, as weights can and a README cannot."""
    return path.suffix in (".json", ".safetensors", ".bin", ".jinja", ".model", ".txt", ".py")


def _file_digest(path: Path) -> bytes:
    """Return the SHA-256 digest of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
