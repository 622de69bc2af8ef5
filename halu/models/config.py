"""Which model, and how it is asked. Imports without torch."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from halu.errors import HaluError
from halu.store.records import without_defaults
from halu.tasks import Task, find_task


@dataclass(frozen=True)
class ModelConfig:
    name: str
    """A name on the Hugging Face hub, or a folder."""
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is bfloat16 on a GPU and float32 on a CPU."""
    processor: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    prompt: str | None = None
    """This model's prompt, where it differs from the experiment's."""

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def short_name(self) -> str:
        """What results call the model: its name on the hub, or the name of its folder."""
        return Path(self.name).name if self.is_folder else self.name

    @property
    def hub_arguments(self) -> dict[str, Any]:
        revision = None if self.is_folder else self.revision
        return {"revision": revision, "trust_remote_code": self.trust_remote_code}

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that decide the model's states, once `revision` is resolved. Its location is not among them.

        A setting at its default is None, which a recipe leaves out.
        """
        return {"revision": self.revision, "dtype": self.dtype, "processor": self.processor or None}


@dataclass(frozen=True)
class Prompting:
    task: Task
    prompt: str
    """May hold `{question}` and `{context}`. A context that it does not place goes first."""
    max_new_tokens: int
    reply_start: str = ""
    """The words that the model's reply is begun with. They may hold `{question}`, to go on from a sentence's stem."""

    def to_json(self) -> dict[str, Any]:
        """Return the settings that are not at their defaults, with the task by name."""
        return without_defaults(self) | {"task": self.task.name}

    @staticmethod
    def from_json(record: dict[str, Any]) -> "Prompting":
        return Prompting(find_task(record["task"]), **{key: value for key, value in record.items() if key != "task"})

    def text(self, question: str | None, context: str | None) -> str:
        template = self.prompt
        if context and "{context}" not in template:
            template = "{context}\n" + template
        values = {"question": question or "", "context": context or ""}
        return re.sub(r"\{(question|context)\}", lambda match: values[match[1]], template)

    def reply(self, question: str | None) -> str:
        return self.reply_start.replace("{question}", question or "")


def resolve_revision(config: ModelConfig) -> str:
    """The commit of a hub model (from the local cache when offline), or a digest of a folder's files."""
    if config.is_folder:
        files = sorted(p for p in Path(config.name).iterdir() if p.is_file() and _decides_model(p))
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
        cause = str(error).strip().splitlines()[0]
        raise HaluError(f"model {config.name} is not a folder, and the hub did not give it: {cause}") from error


def _decides_model(path: Path) -> bool:
    return path.suffix in (".json", ".safetensors", ".bin", ".jinja", ".model", ".txt", ".py")


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
