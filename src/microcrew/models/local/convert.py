"""Turning a model in SmolLM2's layout (Llama, one bfloat16 safetensors file) into a GGUF file, without torch."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from microcrew.records.errors import require

VERSION = 1  # in the name of each converted file; raise it when `convert` writes something else
SOURCES = ("config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors")


def check(config: dict[str, Any]) -> None:
    """Refuse a model of another layout, which would convert without complaint and then talk nonsense."""
    if (config.get("model_type"), config.get("vocab_size"), config.get("rope_scaling")) != ("llama", 49152, None):
        raise ValueError("only models with SmolLM2's architecture and vocabulary are converted")


def convert(sources: Mapping[str, Path], target: Path) -> None:
    """Write a GGUF file from the files named in `SOURCES`."""
    gguf = require("gguf", "local")
    config, settings, tokenizer = (json.loads(sources[name].read_bytes()) for name in SOURCES[:3])
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config)
    _add_tokenizer(writer, config, tokenizer)
    # A zero-width space keeps an <|im_end|> in a message as text, where it would otherwise end the turn.
    content = "message['content']"
    writer.add_chat_template(settings["chat_template"].replace(content, f"({content} | replace('<|', '<\u200b|'))"))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, weights in _tensors(sources["model.safetensors"]):
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring rows of a head, where transformers pairs its two halves.
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        # At four bits a model this small writes faster, but reads no faster, and invents arguments.
        kind = gguf.GGMLQuantizationType["F32" if weights.ndim == 1 else "Q8_0"]
        writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(weights, kind), raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _add_shape(writer: Any, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_vocab_size(config["vocab_size"])


def _add_tokenizer(writer: Any, config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    kinds = require("gguf", "local").TokenType
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    # Others, such as <filename>, are left over from pre-training, and must stay text.
    special = {token["content"] for token in tokenizer["added_tokens"] if token["content"].startswith("<|")}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if token in special else kinds.NORMAL for token in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _tensors(path: Path) -> Iterator[tuple[str, Any]]:
    """Each tensor as float32, one at a time. The safetensors library gives numpy no bfloat16."""
    numpy = require("numpy", "local")
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(size, path.stat().st_size)))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] != "BF16":
                raise ValueError(f"{name} is {entry['dtype']}, and only BF16 weights are converted")
            start, end = entry["data_offsets"]
            file.seek(8 + size + start)
            halves = numpy.frombuffer(file.read(end - start), "<u2")
            yield name, (halves.astype("u4") << 16).view("f4").reshape(entry["shape"])
