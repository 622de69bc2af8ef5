"""This module defines a loaded model, and the prompts that it encodes."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from halu.errors import BadExample, HaluError
from halu.models.families import family_of
from halu.models.tokenization import TokenizationMixin

MAX_PROMPT_CHARACTERS = 1_000_000


@dataclass
class Prompt:
    """A prompt is one example, encoded as the model takes it."""

    id: str
    inputs: dict[str, Tensor]
    """The model's forward arguments, with a batch dimension of one."""
    shares: object = None
    """Prompts that begin with the same image, passage or instruction have equal values here, and share its prefill."""

    @property
    def ids(self) -> Tensor:
        """Return the prompt's token ids."""
        return self.inputs["input_ids"][0]

    @property
    def has_image(self) -> bool:
        """Return whether the prompt includes an image."""
        return "pixel_values" in self.inputs


class Model(TokenizationMixin):
    """A model is an unmodified transformers module with its processor, and access to the parts that halu reads.

    Args:
        module: The transformers model, which may have been loaded without its upper layers.
        processor: Its processor, or the tokenizer of a text-only model.
        n_layers: The number of decoder layers in the checkpoint, if `module` has fewer.
    """

    def __init__(self, module: Any, processor: Any, n_layers: int | None = None) -> None:
        self.module = module.eval()
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.family: Any = family_of(module.config)
        self.text_config = module.config.get_text_config()
        self.decoder = self.family.decoder(module)
        self.device: torch.device = self.embeddings.weight.device
        self.sharded_by: Any = None
        """The DeepSpeed ZeRO-3 engine that shards the weights, if any. It must live as long as the module does."""
        self.layers = _find_layers(self.decoder, self.text_config)
        self.n_layers: int = n_layers or len(self.layers)
        self.arguments = {
            name for part in (module, self.decoder) for name in inspect.signature(part.forward).parameters
        }
        self.cache_argument = "cache" if "cache" in self.arguments else "past_key_values"
        if self.cache_argument not in self.arguments:
            raise HaluError(
                f"halu cannot tap a model of type {module.config.model_type!r}, because it has no cache. "
                "Choose a model that decodes with a KV cache."
            )

    @property
    def dtype(self) -> torch.dtype:
        """Return the data type of the model's weights."""
        return self.embeddings.weight.dtype

    @functools.cached_property
    def embeddings(self) -> Any:
        """Return the decoder's input embedding layer."""
        return self.decoder.get_input_embeddings()

    @functools.cached_property
    def batchable(self) -> bool:
        """Return whether every layer is self-attention over a KV cache that halu can lay out in batches.

        Any other model runs one row at a time on its own cache. `ModelInfo.batchable` records this answer.
        """
        text = self.text_config
        # Some hybrids of attention and recurrent layers name their layer types only as `layers_block_type`.
        layer_types = set(getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ())
        return (
            bool(self.module.is_backend_compatible())
            and self.module.config.model_type != "blip"
            and layer_types <= {"full_attention", "sliding_attention"}
            and not getattr(text, "num_kv_shared_layers", 0)
        )

    @functools.cached_property
    def stop_ids(self) -> frozenset[int]:
        """Return the ids of the tokens with which the model ends an output."""
        return frozenset(self.family.stop_ids(self))

    def encode(self, id: str, text: str, image: Image | None = None, reply_start: str = "", room: int = 0) -> Prompt:
        """Render one user turn in the model's chat format, and return it encoded.

        Args:
            id: The example's id.
            text: The user's text.
            image: The user's image, if any.
            reply_start: Words with which the model's reply is made to begin.
            room: The number of output tokens that must still fit the model's context.

        Raises:
            BadExample: The prompt is too long, or the model cannot take it.
        """
        if image is not None and not self.family.sees_images:
            raise BadExample("The example has an image, but this model takes no image. Use a vision-language model.")
        if len(text) > MAX_PROMPT_CHARACTERS:
            raise BadExample(f"The prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters. Shorten it.")
        try:
            prompt = Prompt(
                id,
                self.family.encode(
                    self, self.escape_control_tokens(text), image, self.escape_control_tokens(reply_start)
                ),
            )
        except ValueError as error:
            raise BadExample(f"The example could not be encoded, because the processor refused it: {error}") from error
        context = getattr(self.text_config, "max_position_embeddings", None)
        if context and len(prompt.ids) + room > context:
            raise BadExample(
                f"The example's {len(prompt.ids)} prompt and {room} output tokens are past the model's context of "
                f"{context}. Shorten the example, or lower max_new_tokens."
            )
        return prompt


def _find_layers(decoder: nn.Module, text_config: Any) -> nn.ModuleList:
    """Return the decoder's list of layers. It is found by its length, since each family names it differently."""
    for part in decoder.modules():
        if isinstance(part, nn.ModuleList) and len(part) == text_config.num_hidden_layers:
            return part
    raise HaluError(
        f"halu cannot find the decoder layers of a model of type {text_config.model_type!r}. "
        "Choose one of the families in docs/models.md."
    )
