"""This module builds full-size architectures with random weights, for machines that cannot reach the model hub.

A function named after a model returns that model's config, with a processor that has the tests' tiny vocabulary.
"""

import io

import numpy as np
import torch
import transformers as T
from PIL import Image

from halu.models.model import Model
from tests import tiny

IDS = {"pad_token_id": tiny.PAD, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}


def _decoder_settings(layers, hidden, feed_forward, heads, key_heads, vocabulary):
    """Return the config settings of a Llama-style decoder with these sizes."""
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": feed_forward,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 4096,
        **IDS,
    }


def llava_13b(depth=40):
    # LlavaConfig's default vision tower is LLaVA-1.5's: CLIP ViT-L/14 at 336 pixels.
    config = T.LlavaConfig(
        text_config=T.LlamaConfig(**_decoder_settings(depth, 5120, 13824, 40, 40, 32064)), image_token_index=tiny.IMAGE
    )
    images = T.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336})
    settings = {
        "patch_size": 14,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    }
    return config, T.LlavaProcessor(images, tiny.tokenizer(), chat_template=tiny.chat_template(), **settings)


def qwen_vl_7b():
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    config = T.Qwen2_5_VLConfig(
        text_config=_decoder_settings(28, 3584, 18944, 28, 4, 152064) | {"rope_parameters": rope},
        vision_config={
            "depth": 32,
            "hidden_size": 1280,
            "intermediate_size": 3420,
            "num_heads": 16,
            "out_hidden_size": 3584,
        },
        image_token_id=tiny.IMAGE,
        video_token_id=tiny.VIDEO,
        vision_start_token_id=tiny.START,
        vision_end_token_id=tiny.END,
    )
    words = tiny.tokenizer(bos=False, image_token="<image>", video_token="<video>")
    template = tiny.chat_template("<start><image><end>")
    return config, T.Qwen2_5_VLProcessor(
        T.Qwen2VLImageProcessor(), words, T.Qwen2VLVideoProcessor(), chat_template=template
    )


def llama_8b():
    return T.LlamaConfig(**_decoder_settings(32, 4096, 14336, 32, 8, 128256)), tiny.tokenizer(tiny.chat_template())


def smollm_135m():
    return T.LlamaConfig(**_decoder_settings(30, 576, 1536, 9, 3, 49152)), tiny.tokenizer(tiny.chat_template())


ARCHITECTURES = {
    "llava-13b": llava_13b,
    "qwen2.5-vl-7b": qwen_vl_7b,
    "llama-8b": llama_8b,
    "smollm2-135m": smollm_135m,
}


def build(name, n_layers=None, **options):
    """Return the named architecture as a `Model` with random weights, in bfloat16 on a GPU if there is one."""
    config, processor = ARCHITECTURES[name](**options)
    auto = T.AutoModelForImageTextToText if hasattr(config, "vision_config") else T.AutoModelForCausalLM
    on_gpu = torch.cuda.is_available()
    with torch.device("cuda" if on_gpu else "cpu"):
        module = auto.from_config(config, dtype=torch.bfloat16 if on_gpu else torch.float32)
    return Model(module.requires_grad_(False), processor, n_layers)


def photo(seed):
    """Return a random JPEG of COCO's usual size."""
    pixels = np.random.default_rng(seed).integers(0, 256, (60, 80, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((640, 480)).save(content := io.BytesIO(), "JPEG", quality=90)
    return content.getvalue()
