"""A loaded model with its processor: text and images in, token ids out, and back."""

import functools
import inspect
import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from PIL.Image import Image
from tokenizers.decoders import DecodeStream
from torch import Tensor, nn

from halu.errors import BadExample, HaluError
from halu.models.activation import FAST_GELU, STOCK_GELU
from halu.models.config import ModelConfig
from halu.models.families import family_of

MAX_PROMPT_CHARACTERS = 1_000_000
PLAIN_DECODERS = ("llama", "mistral", "qwen2", "qwen2_5_vl_text")


@dataclass
class Prompt:
    """One example as the model takes it."""

    id: str
    inputs: dict[str, Tensor]
    shares: object = None
    """Equal for prompts that begin with the same image, passage or instruction."""

    @property
    def ids(self) -> Tensor:
        return self.inputs["input_ids"][0]

    @property
    def has_image(self) -> bool:
        return "pixel_values" in self.inputs


class Model:
    """Wraps stock transformers objects. `n_layers` counts the checkpoint's layers, loaded or not."""

    def __init__(self, module: Any, processor: Any, n_layers: int | None = None) -> None:
        self.module = module.eval()
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.family: Any = family_of(module.config)
        self.text_config = module.config.get_text_config()
        self.decoder = self.family.decoder(module)
        self.device: torch.device = self.embeddings.weight.device
        self.sharded_by: Any = None
        """Its ZeRO-3 engine, which must live as long as the module does."""
        self.layers = _find_layers(self.decoder, self.text_config)
        self.n_layers: int = n_layers or len(self.layers)
        self.arguments = {
            name for part in (module, self.decoder) for name in inspect.signature(part.forward).parameters
        }
        self.cache_argument = "cache" if "cache" in self.arguments else "past_key_values"
        if self.cache_argument not in self.arguments:
            raise HaluError(f"halu cannot tap a model of type {module.config.model_type!r}: it has no cache")

    @property
    def dtype(self) -> torch.dtype:
        return self.embeddings.weight.dtype

    @property
    def is_plain(self) -> bool:
        """Whether each layer adds attention, then an MLP, with no control flow that depends on the data."""
        return self.text_config.model_type in PLAIN_DECODERS

    @property
    def takes_shortcuts(self) -> bool:
        """Whether passes over a cache may skip work that changes no result. That is tested on a CPU only."""
        return self.is_plain and self.device.type == "cpu"

    @functools.cached_property
    def embeddings(self) -> Any:
        return self.decoder.get_input_embeddings()

    @functools.cached_property
    def batchable(self) -> bool:
        return is_batchable(type(self.module), self.module.config)

    @functools.cached_property
    def stop_ids(self) -> frozenset[int]:
        return frozenset(self.family.stop_ids(self))

    @functools.cached_property
    def newline_ids(self) -> frozenset[int]:
        texts = self.tokenizer.batch_decode([[i] for i in range(len(self.tokenizer))])
        return frozenset(i for i, text in enumerate(texts) if text.startswith("\n"))

    @functools.cached_property
    def words(self) -> tuple[Tensor, list[str]]:
        """The tokens that begin a lower-case word, and their letters."""
        tokens = sorted((i, token) for token, i in self.tokenizer.get_vocab().items())
        found = {i: token[1:] for i, token in tokens if re.fullmatch("[Ġ▁][a-z]{2,}", token)}
        return torch.tensor(list(found), dtype=torch.long, device=self.device), list(found.values())

    def encode(self, id: str, text: str, image: Image | None = None, reply_start: str = "", room: int = 0) -> Prompt:
        """Raises BadExample unless the prompt fits the context with `room` tokens to spare."""
        if image is not None and not self.family.sees_images:
            raise BadExample("this model takes no image")
        if len(text) > MAX_PROMPT_CHARACTERS:
            raise BadExample(f"the prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters")
        try:
            prompt = Prompt(
                id, self.family.encode(self, self._as_plain_text(text), image, self._as_plain_text(reply_start))
            )
        except ValueError as error:
            raise BadExample(f"the processor refused it: {error}") from error
        context = getattr(self.text_config, "max_position_embeddings", None)
        if context and len(prompt.ids) + room > context:
            raise BadExample(
                f"{len(prompt.ids)} prompt and {room} output tokens are past the model's context of {context}"
            )
        return prompt

    def tokenize(self, text: str, after: str = "\n") -> list[int]:
        """The ids of `text` as a continuation of the character `after`, set off by a space if need be."""
        anchor = self.tokenizer(after, add_special_tokens=False)["input_ids"]
        text = (" " if after.strip() and text[:1].strip() else "") + self._as_plain_text(text)
        joined = self.tokenizer(after + text, add_special_tokens=False)["input_ids"]
        if joined[: len(anchor)] == anchor:
            return joined[len(anchor) :]
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def detokenize(self, ids: list[int]) -> tuple[str, list[int]]:
        """The stripped text, and where each token ends in it."""
        raw = self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        text, end = raw.strip(), len(raw.lstrip()) - len(raw)
        stream, ends = DecodeStream(skip_special_tokens=True), []
        for token in ids:
            end += len(stream.step(self.tokenizer.backend_tokenizer, token) or "")
            ends.append(min(max(end, 0), len(text)))
        return text, ends

    def _as_plain_text(self, text: str) -> str:
        """Break up a control token that a user's text spells, such as `<image>`, so that it stays text."""
        return self._control_tokens.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)

    @functools.cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        spelled = [re.escape(token) for token in added if len(token) > 1]
        return re.compile("|".join(spelled) or "(?!)")


def is_batchable(model_class: Any, config: Any) -> bool:
    """Whether every layer is plain attention over a cache that we may lay out. Others run row by row."""
    text = config.get_text_config()
    kinds = set(getattr(text, "layer_types", None) or ())
    return (
        bool(model_class._supports_attention_backend)
        and config.model_type != "blip"
        and kinds <= {"full_attention", "sliding_attention"}
        and not getattr(text, "num_kv_shared_layers", 0)
        and not getattr(model_class, "_is_stateful", False)
    )


def read_config(config: ModelConfig) -> Any:
    """The transformers config. No weights are read."""
    try:
        return transformers.AutoConfig.from_pretrained(config.name, **config.hub_arguments)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise HaluError(
                f"{config.name} needs to run code of its own. To allow that, set model.trust_remote_code=true"
            ) from error
        raise HaluError(f"cannot read the model {config.name}: {error}") from error


def load_model(config: ModelConfig, depth: int | None = None, device: str | None = "auto") -> Model:
    """Load a checkpoint, with no decoder layer past `depth`.

    `device="auto"` takes the visible GPUs, spreading over them if there are several, else the CPU.
    None leaves the placement to DeepSpeed.
    """
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    architecture = read_config(config)
    family, text = family_of(architecture), architecture.get_text_config()
    n_layers = text.num_hidden_layers
    if depth is not None and depth < n_layers:
        text.num_hidden_layers = depth
        if getattr(text, "layer_types", None):
            text.layer_types = text.layer_types[:depth]
    gpus = torch.cuda.device_count()
    if device == "auto" and gpus < 2:
        device = "cuda" if gpus else "cpu"
    dtype = config.dtype if config.dtype != "auto" else "bfloat16" if gpus and device != "cpu" else "float32"
    vision = getattr(architecture, "vision_config", None)
    if (device, dtype, getattr(vision, "hidden_act", None)) == ("cpu", "float32", STOCK_GELU):
        architecture.vision_config.hidden_act = FAST_GELU
    module, found = getattr(transformers, family.auto_class).from_pretrained(
        config.name,
        config=architecture,
        dtype=dtype,
        device_map=device,
        output_loading_info=True,
        **config.hub_arguments,
    )
    if missing := sorted(found["missing_keys"]):
        raise HaluError(f"{config.name} lacks {len(missing)} weights of {type(module).__name__}: {missing[0]}, ...")
    if {"cpu", "disk"} & set(getattr(module, "hf_device_map", {}).values()) and device == "auto":
        raise HaluError(f"{config.name} does not fit {gpus} GPUs: raise resources.gpus_per_worker")
    return Model(module.requires_grad_(False), load_processor(config, family.sees_images), n_layers)


def load_processor(config: ModelConfig, sees_images: bool) -> Any:
    loader = transformers.AutoProcessor if sees_images else transformers.AutoTokenizer
    try:
        processor = loader.from_pretrained(config.name, **config.hub_arguments, **config.processor)
    except ImportError as error:
        raise HaluError(f"{config.name} needs another package: {str(error).strip()}") from error
    # transformers drops a setting that it does not know without a word.
    parts = [processor, getattr(processor, "image_processor", None), getattr(processor, "tokenizer", None)]
    for key in config.processor:
        if key not in ("min_pixels", "max_pixels") and not any(hasattr(part, key) for part in parts):
            raise HaluError(f"model.processor.{key} is not a setting of {type(processor).__name__}")
    return processor


def _find_layers(decoder: nn.Module, text_config: Any) -> nn.ModuleList:
    for part in decoder.modules():
        if isinstance(part, nn.ModuleList) and len(part) == text_config.num_hidden_layers:
            return part
    raise HaluError(f"halu cannot find the decoder layers of a model of type {text_config.model_type!r}")
