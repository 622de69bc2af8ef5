"""This module holds what differs between model families. Batching, decoding and taps are the same for all."""

import math
from typing import Any, Protocol

import torch
from PIL.Image import Image
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from halu.errors import HaluError


class ModelParts(Protocol):
    """These are the parts of a loaded model that a family reads. `Model` has them all."""

    module: Any
    processor: Any
    tokenizer: Any
    text_config: Any
    decoder: Any
    arguments: set[str]
    """The names of the arguments that the module's or the decoder's `forward` takes."""


class LanguageFamily:
    """This family serves any causal language model, and is the base class of the others."""

    auto_class = "AutoModelForCausalLM"
    sees_images = False
    has_image_tokens = False
    causal_prompt = True
    """This is false where prompt tokens attend both ways, so that two prompts cannot share a prefix."""

    def encode(self, model: ModelParts, text: str, image: Image | None, reply_start: str) -> dict[str, Tensor]:
        """Return the forward arguments for one unpadded prompt in the chat format, with a batch dimension."""
        tokenizer = model.tokenizer
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        # A chat template writes BOS itself.
        ids = tokenizer(_begin_reply(text, reply_start), add_special_tokens=not tokenizer.chat_template)
        return {"input_ids": torch.tensor([ids["input_ids"]])}

    def stop_ids(self, model: ModelParts) -> set[int]:
        """Return the end-of-sequence ids that the generation config and the tokenizer name."""
        configured = model.module.generation_config.eos_token_id
        ids = configured if isinstance(configured, list) else [configured]
        return {i for i in [*ids, model.tokenizer.eos_token_id] if i is not None}

    def decoder(self, module: Any) -> Any:
        """Return the module's text decoder, without its output head."""
        return module.get_decoder()

    def head(self, module: Any) -> Any:
        """Return the module's unembedding layer, which turns hidden states into logits."""
        return module.get_output_embeddings()

    def own_cache(self, model: ModelParts) -> Any:
        """Return an empty cache of the model's own kind, for a model whose KV cache halu cannot batch."""
        return DynamicCache(config=model.module.config)

    def start(self, model: ModelParts, inputs: dict[str, Any], keep: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Run a batch of prompts from their first token.

        Returns:
            The logits at the positions `keep`, and any further arguments that each later step must be given.
        """
        return _logits_at(model, model.module, inputs, keep), {}

    def proceed(self, model: ModelParts, inputs: dict[str, Any], keep: Tensor) -> Tensor:
        """Run more tokens on the KV cache in `inputs`, and return the logits at the positions `keep`."""
        return _logits_at(model, model.module, inputs, keep)


class VisionFamily(LanguageFamily):
    """This family serves a vision-language model whose encoder output replaces image tokens in a causal decoder."""

    auto_class = "AutoModelForImageTextToText"
    sees_images = True
    has_image_tokens = True

    def encode(self, model: ModelParts, text: str, image: Image | None, reply_start: str) -> dict[str, Tensor]:
        processor = model.processor
        text = _begin_reply(self.wrap(processor, text, image is not None), reply_start)
        bos = model.tokenizer.bos_token
        has_bos = bos is not None and text.startswith(bos)
        options = {"add_special_tokens": False} if has_bos else {}
        inputs = processor(text=[text], images=image and [image], return_tensors="pt", **options)
        return {key: value for key, value in inputs.items() if key not in ("labels", "attention_mask")}

    def wrap(self, processor: Any, text: str, has_image: bool) -> str:
        """Return the user's text in the model's chat format, after an image placeholder if `has_image`."""
        if not processor.chat_template:
            raise HaluError(
                "This checkpoint's processor has no chat template, so its prompt format is unknown. "
                "Use a checkpoint that has one, such as the model's instruction-tuned version."
            )
        chat = [{"role": "user", "content": [*[{"type": "image"}] * has_image, {"type": "text", "text": text}]}]
        return processor.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)

    def vision_encoder(self, module: Any) -> Any:
        """Return the module's vision encoder."""
        return module.get_encoder(modality="image")

    def vision_rows(self, inputs: dict[str, Tensor]) -> int:
        """Return how many rows of the vision encoder's output belong to one prompt: its tiles or packed patches."""
        shape = inputs["pixel_values"].shape
        return math.prod(shape[:-3]) if len(shape) > 3 else shape[0]

    def proceed(self, model: ModelParts, inputs: dict[str, Any], keep: Tensor) -> Tensor:
        # The multimodal wrapper is skipped: it rebuilds masks, and Qwen's keeps the positions of its last call.
        return self.head(model.module)(model.decoder(**inputs)[0][:, keep])


class PaliGemma(VisionFamily):
    """PaliGemma has no chat format, and its prompt tokens attend to each other in both directions."""

    causal_prompt = False

    def wrap(self, processor: Any, text: str, has_image: bool) -> str:
        return processor.image_token + text

    def encode(self, model: ModelParts, text: str, image: Image | None, reply_start: str) -> dict[str, Tensor]:
        if reply_start:
            raise HaluError("PaliGemma has no chat format, so it takes no reply_start. Remove that setting.")
        return super().encode(model, text, image, "")

    def proceed(self, model: ModelParts, inputs: dict[str, Any], keep: Tensor) -> Tensor:
        """Run more tokens through the multimodal wrapper, since it caps the logits in some transformers releases.

        The wrapper rebuilds the attention masks, so a hook gives the original ones to the decoder.
        """
        masks = inputs["attention_mask"]

        def restore_masks(_module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, kwargs | {"attention_mask": masks}

        full_mask = masks if isinstance(masks, Tensor) else masks["full_attention"]
        with model.decoder.register_forward_pre_hook(restore_masks, with_kwargs=True):
            return _logits_at(model, model.module, inputs | {"attention_mask": full_mask}, keep)


class Blip(VisionFamily):
    """BLIP's decoder cross-attends to the image, so it has no image tokens. Its prompt is the start of a caption."""

    has_image_tokens = False

    def encode(self, model: ModelParts, text: str, image: Image | None, reply_start: str) -> dict[str, Tensor]:
        words = model.tokenizer(_begin_reply(text, reply_start), add_special_tokens=False)["input_ids"]
        pixels = model.processor(images=[image], return_tensors="pt")["pixel_values"]
        return {"input_ids": torch.tensor([[model.text_config.bos_token_id, *words]]), "pixel_values": pixels}

    def stop_ids(self, model: ModelParts) -> set[int]:
        return {model.text_config.sep_token_id}

    def decoder(self, module: Any) -> Any:
        return module.text_decoder.bert

    def head(self, module: Any) -> Any:
        return module.text_decoder.get_output_embeddings()

    def own_cache(self, model: ModelParts) -> Any:
        return EncoderDecoderCache(DynamicCache(), DynamicCache())

    def start(self, model: ModelParts, inputs: dict[str, Any], keep: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        image_states = {"encoder_hidden_states": model.module.vision_model(inputs.pop("pixel_values"))[0]}
        return self.proceed(model, inputs | image_states, keep), image_states

    def proceed(self, model: ModelParts, inputs: dict[str, Any], keep: Tensor) -> Tensor:
        return model.module.text_decoder(**inputs).logits[:, keep]


STANDARD_VISION_MODELS = (
    "idefics3",
    "smolvlm",
    "llava",
    "llava_next",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "gemma3",
    "internvl",
)
VISION_FAMILIES = dict.fromkeys(STANDARD_VISION_MODELS, VisionFamily()) | {"paligemma": PaliGemma(), "blip": Blip()}


def family_of(config: Any) -> LanguageFamily:
    """Return the family for a transformers config, or raise HaluError if halu cannot read that model's states."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    kind = config.model_type
    if kind in VISION_FAMILIES:
        return VISION_FAMILIES[kind]
    causal = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    # Masked language models such as BERT also have a causal class, but their checkpoints were not trained for it.
    decoder_only = not getattr(config, "is_encoder_decoder", False) and not any(
        name.endswith("ForMaskedLM") for name in config.architectures or ()
    )
    if causal and decoder_only and not hasattr(config, "vision_config"):
        return LanguageFamily()
    raise HaluError(
        f"halu cannot tap a model of type {kind!r}. It supports causal language models, "
        f"and these vision-language models: {', '.join(VISION_FAMILIES)}."
    )


def _begin_reply(prompt: str, reply_start: str) -> str:
    """Append the first words of the model's reply to a rendered prompt, with a space between if one is needed."""
    return prompt + (" " if reply_start and prompt[-1:].strip() else "") + reply_start


def _logits_at(model: ModelParts, module: Any, inputs: dict[str, Any], keep: Tensor) -> Tensor:
    """Run `module` and return its logits at the positions `keep`, computing only those if the model allows it."""
    if "logits_to_keep" in model.arguments:
        return module(**inputs, logits_to_keep=keep).logits
    return module(**inputs).logits[:, keep]
