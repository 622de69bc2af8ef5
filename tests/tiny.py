"""This module builds tiny checkpoints: real transformers classes and processors, with random weights.

A function named after a model family returns that family's config and processor.
"""

import io

import numpy as np
import torch
import transformers as T
from PIL import Image
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

# A random model speaks only of what is in its vocabulary.
OBJECTS = "dog cat person car bus chair table bowl cup horse bird boat".split()
WORDS = [*OBJECTS, *"a the is there in on what of and red big image Yes No True False A B USER 1 5 9".split()]
SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<image>", "<start>", "<end>", "<video>", "<global-img>"]
SPECIAL += ["<fake_token_around_image>", "<end_of_utterance>"]
VOCABULARY = [*SPECIAL, *(f"▁{word}" for word in WORDS), ".", ":", "?", "(", "\n", "▁", "A", "B"]
PAD, BOS, EOS, _, IMAGE, START, END, VIDEO = range(8)
LAYERS = 4

TEXT = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "tie_word_embeddings": False,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 48,
    "patch_size": 8,
}
SQUARE = {"height": 48, "width": 48}
# Short enough for prompts to outgrow it, and for PaliGemma's prompt too.
WINDOW = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"] * 2}


def chat_template(image="<image>"):
    """Return a minimal chat template that writes `image` in place of each picture."""
    return (
        "{{ bos_token }}{% for m in messages %}USER: {% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}"
        "{% endif %}{% endfor %}{% endif %}{% endfor %}{% if add_generation_prompt %} A:{% endif %}"
    )


def tokenizer(template=None, bos=True, pad="<pad>", **named):
    """Return a word-level tokenizer for `VOCABULARY`. `named` gives the special tokens that a processor expects."""
    core = Tokenizer(models.WordLevel({token: i for i, token in enumerate(VOCABULARY)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(), pre_tokenizers.Split(Regex(r"[.:?(\n]"), "isolated")]
    )
    core.decoder = decoders.Metaspace()
    core.add_special_tokens(SPECIAL)
    if bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return T.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token=pad,
        unk_token="<unk>",
        chat_template=template,
        extra_special_tokens=named,
    )


def language(config_class, template=True, **settings):
    """Return the config and tokenizer of a text-only model of this config class."""
    # Padding with EOS is common, and is where a search for the last real token goes wrong.
    return config_class(**TEXT | settings), tokenizer(chat_template() if template else None, pad="</s>")


def gpt2():
    config = T.GPT2Config(vocab_size=len(VOCABULARY), n_embd=32, n_layer=LAYERS, n_head=4, n_positions=512)
    config.bos_token_id, config.eos_token_id, config.tie_word_embeddings = BOS, EOS, False
    return config, tokenizer(bos=False)


def bloom():
    sizes = {"vocab_size": len(VOCABULARY), "hidden_size": 32, "n_layer": LAYERS, "n_head": 4}
    return T.BloomConfig(**sizes, bos_token_id=BOS, eos_token_id=EOS), tokenizer(chat_template())


def smolvlm():
    config = T.Idefics3Config(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=VISION,
        image_token_id=IMAGE,
        pad_token_id=PAD,
    )
    images = T.Idefics3ImageProcessor(size={"longest_edge": 96}, max_image_size={"longest_edge": 48})
    return config, T.Idefics3Processor(images, tokenizer(), image_seq_len=9, chat_template=chat_template())


def _llava_parts():
    """Return the config, image size and processor settings that LLaVA and LLaVA-NeXT share."""
    towers = {"text_config": T.LlamaConfig(**TEXT), "vision_config": T.CLIPVisionConfig(**VISION)}
    settings = {
        "patch_size": 8,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
        "chat_template": chat_template(),
    }
    return (
        towers | {"image_token_index": IMAGE},
        {"size": {"shortest_edge": 48}, "crop_size": SQUARE},
        settings,
    )


def llava():
    towers, sizes, settings = _llava_parts()
    return T.LlavaConfig(**towers), T.LlavaProcessor(T.CLIPImageProcessor(**sizes), tokenizer(), **settings)


def llava_next():
    towers, sizes, settings = _llava_parts()
    grid = {"image_grid_pinpoints": [[48, 96], [96, 48], [96, 96]]}
    images = T.LlavaNextImageProcessor(**sizes, **grid)
    return T.LlavaNextConfig(**towers, **grid), T.LlavaNextProcessor(images, tokenizer(), **settings)


def paligemma():
    config = T.PaliGemmaConfig(
        text_config=T.Gemma2Config(**TEXT, **WINDOW, query_pre_attn_scalar=8),
        vision_config=T.SiglipVisionConfig(**VISION, vision_use_head=False, projection_dim=32),
        image_token_index=IMAGE,
        projection_dim=32,
        hidden_size=32,
        vocab_size=len(VOCABULARY),
    )
    images = T.SiglipImageProcessor(size=SQUARE)
    images.image_seq_length = 36
    return config, T.PaliGemmaProcessor(images, tokenizer(bos=False, image_token="<image>"))


def gemma3():
    config = T.Gemma3Config(
        text_config=T.Gemma3TextConfig(**TEXT, **WINDOW),
        vision_config=T.SiglipVisionConfig(**VISION, vision_use_head=False),
        mm_tokens_per_image=9,
        image_token_index=IMAGE,
        boi_token_index=START,
        eoi_token_index=END,
    )
    words = tokenizer(image_token="<image>", boi_token="<start>", eoi_token="<end>")
    images = T.Gemma3ImageProcessor(size=SQUARE)
    return config, T.Gemma3Processor(images, words, chat_template("<start>"), image_seq_length=9)


def _qwen(config_class, processor_class, video_class, vision):
    """Return the config and processor of a Qwen vision-language model, with these vision settings."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = config_class(
        text_config=TEXT | {"rope_parameters": rope},
        vision_config={"depth": 2, "num_heads": 2, "patch_size": 4} | vision,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
        vision_end_token_id=END,
    )
    images = T.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 16 * 16, "longest_edge": 64 * 64})
    words = tokenizer(bos=False, image_token="<image>", video_token="<video>")
    return config, processor_class(images, words, video_class(), chat_template=chat_template("<start><image><end>"))


QWEN_VISION = {"hidden_size": 16, "intermediate_size": 32, "out_hidden_size": 32}


def qwen2_vl():
    vision = {"embed_dim": 16, "hidden_size": 32}
    return _qwen(T.Qwen2VLConfig, T.Qwen2VLProcessor, T.Qwen2VLVideoProcessor, vision)


def qwen2_5_vl():
    vision = QWEN_VISION | {"window_size": 16, "fullatt_block_indexes": [1]}
    return _qwen(T.Qwen2_5_VLConfig, T.Qwen2_5_VLProcessor, T.Qwen2VLVideoProcessor, vision)


def qwen3_vl():
    vision = QWEN_VISION | {"num_position_embeddings": 64, "deepstack_visual_indexes": [0]}
    return _qwen(T.Qwen3VLConfig, T.Qwen3VLProcessor, T.Qwen3VLVideoProcessor, vision)


def internvl():
    config = T.InternVLConfig(
        text_config=T.Qwen2Config(**TEXT), vision_config=VISION, image_token_id=IMAGE, image_seq_length=9
    )
    words = tokenizer(
        context_image_token="<image>",
        start_image_token="<start>",
        end_image_token="<end>",
        video_token="<video>",
    )
    images = T.GotOcr2ImageProcessor(size=SQUARE, max_patches=3)
    return config, T.InternVLProcessor(
        images, words, T.InternVLVideoProcessor(), image_seq_length=9, chat_template=chat_template()
    )


def blip():
    text = TEXT | {"sep_token_id": EOS, "encoder_hidden_size": 16}
    config = T.BlipConfig(text_config=text, vision_config=VISION)
    return config, T.BlipProcessor(T.BlipImageProcessor(size=SQUARE), tokenizer())


LANGUAGE_MODELS = {
    "llama": lambda: language(T.LlamaConfig),
    "qwen2": lambda: language(T.Qwen2Config),
    "gemma": lambda: language(T.GemmaConfig),
    "gemma2": lambda: language(T.Gemma2Config, **WINDOW),
    "mistral": lambda: language(T.MistralConfig, sliding_window=12),
    "granite": lambda: language(T.GraniteConfig, logits_scaling=4.0, embedding_multiplier=3.0),
    "gpt2": gpt2,
    "bloom": bloom,
    "lfm2": lambda: language(T.Lfm2Config, layer_types=["conv", "full_attention"] * 2),
}
VISION_MODELS = {
    make.__name__: make
    for make in (
        smolvlm,
        llava,
        paligemma,
        qwen2_5_vl,
        blip,
        llava_next,
        gemma3,
        qwen2_vl,
        qwen3_vl,
        internvl,
    )
}


def save(name, folder, seed=0):
    """Save the tiny model with this name as a checkpoint in `folder`, and return the folder's path."""
    config, processor = (LANGUAGE_MODELS | VISION_MODELS)[name]()
    torch.manual_seed(seed)
    auto = T.AutoModelForImageTextToText if name in VISION_MODELS else T.AutoModelForCausalLM
    module = auto.from_config(config)
    with torch.no_grad():
        # The usual small weights make every prompt give the same output.
        for weight in module.parameters():
            if weight.dim() > 1:
                weight.normal_(std=1.2 / weight[0].numel() ** 0.5)
        head = (module.text_decoder if name == "blip" else module).get_output_embeddings().weight
        # Of the control tokens only EOS is ever likely, so that outputs are words, of mixed length.
        head[[i for i in range(len(SPECIAL)) if i != EOS]] *= 0.05
        head[len(VOCABULARY) :] *= 0.01
    # None of this may reach halu's decoding.
    module.generation_config = T.GenerationConfig(
        do_sample=True, temperature=2.0, repetition_penalty=1.5, eos_token_id=EOS, pad_token_id=PAD
    )
    module.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def picture(seed, size=(64, 48), noise=None):
    """Return a PNG of coloured blocks. `noise` seeds a small change to their colours."""
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    if noise is not None:
        blocks = (blocks + np.random.default_rng(noise).integers(-25, 25, blocks.shape)).clip(0, 255).astype(np.uint8)
    content = io.BytesIO()
    Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST).save(content, "PNG")
    return content.getvalue()


def sentence(seed, length):
    """Return `length` random words that the tiny tokenizer knows."""
    return " ".join(np.random.default_rng(seed).choice(WORDS, length))
