"""Turning the bfloat16 weights of SmolLM2 or SmolLM3 into a GGUF file, a tensor at a time and without torch."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import gguf
import numpy
from tqdm import tqdm


@dataclass(frozen=True)
class Family:
    """What differs between the models that can be converted."""

    vocabulary: int
    splitter: str  # llama.cpp's name for the way in which text is split before it is tokenized
    precision: str
    weights: tuple[str, ...]


_SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
_FAMILIES = {
    "llama": Family(49152, "smollm", "Q8_0", ("model.safetensors",)),  # at four bits SmolLM2 invents arguments
    "smollm3": Family(128256, "smaug-bpe", "Q4_0", _SHARDS),
}


def sources_of(config: dict[str, Any]) -> tuple[str, ...]:
    """The files that a model is made from. Another layout is refused: it would convert, and then talk nonsense."""
    family = _FAMILIES.get(config.get("model_type", ""))
    if not family or config.get("vocab_size") != family.vocabulary or config.get("rope_scaling"):
        raise ValueError("only models with the architecture and vocabulary of SmolLM2 or SmolLM3 are converted")
    return ("config.json", "tokenizer_config.json", "tokenizer.json", *family.weights)


def convert(sources: Mapping[str, Path], target: Path) -> None:
    """Write a GGUF file from the files that `sources_of` names."""
    config = json.loads(sources["config.json"].read_bytes())
    family = _FAMILIES[config["model_type"]]
    writer = gguf.GGUFWriter(target, config["model_type"])
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{family.precision}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config)
    _add_tokenizer(writer, config, json.loads(sources["tokenizer.json"].read_bytes()))
    writer.add_chat_template(_template(config, json.loads(sources["tokenizer_config.json"].read_bytes())))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = [tensor for name in family.weights for tensor in _tensors(sources[name], family)]
    for tensor in tensors:
        size = int(numpy.prod(gguf.quant_shape_to_byte_shape(tensor.shape, tensor.kind)))
        name = names.get_name(tensor.name, (".weight",)) or tensor.name
        writer.add_tensor_info(name, tensor.shape, numpy.dtype("f4"), size, tensor.kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tqdm(tensors, "Converting", unit=" tensors", disable=None):
            writer.write_tensor_data(_quantized(tensor, config))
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
    vocabulary = tokenizer["model"]["vocab"]
    kinds = dict.fromkeys(sorted(vocabulary, key=vocabulary.get), gguf.TokenType.NORMAL)
    for token in sorted(tokenizer["added_tokens"], key=lambda token: token["id"]):
        if token["content"].startswith("<|"):
            kinds[token["content"]] = gguf.TokenType.CONTROL
        else:  # SmolLM3's <think> is new. SmolLM2's <filename> is left over from pre-training, and stays text
            kinds.setdefault(token["content"], gguf.TokenType.USER_DEFINED)
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_FAMILIES[config["model_type"]].splitter)
    writer.add_token_list(list(kinds))
    writer.add_token_types(list(kinds.values()))
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _template(config: dict[str, Any], settings: dict[str, str]) -> str:
    if config["model_type"] == "smollm3":
        return files(__package__).joinpath("smollm3.jinja").read_text(encoding="utf-8")
    # A zero-width space keeps an <|im_end|> in a message as text, where it would otherwise end the turn.
    content = "message['content']"
    return settings["chat_template"].replace(content, f"({content} | replace('<|', '<\u200b|'))")


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: list[int]
    kind: gguf.GGMLQuantizationType
    file: Path
    offset: int


def _tensors(path: Path, family: Family) -> Iterator[_Tensor]:
    """What a safetensors file holds. The library of that name gives numpy no bfloat16."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(size, path.stat().st_size)))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            raise ValueError(f"{name} is {entry['dtype']}, and only BF16 weights are converted")
        precision = "Q8_0" if "embed_tokens" in name else family.precision
        kind = gguf.GGMLQuantizationType["F32" if len(entry["shape"]) == 1 else precision]
        yield _Tensor(name, entry["shape"], kind, path, 8 + size + entry["data_offsets"][0])


def _quantized(tensor: _Tensor, config: dict[str, Any]) -> Any:
    columns = tensor.shape[-1]
    rows = numpy.fromfile(tensor.file, "<u2", int(numpy.prod(tensor.shape)), offset=tensor.offset).reshape(-1, columns)
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    if count := heads.get(tensor.name.split(".")[-2]):
        # llama.cpp rotates neighbouring rows of a head, where transformers pairs its two halves.
        rows = rows.reshape(count, 2, -1, columns).swapaxes(1, 2).reshape(-1, columns)
    parts = (rows[start : start + 1024] for start in range(0, len(rows), 1024))  # the largest is 1 GB as floats
    return numpy.concatenate([gguf.quantize((part.astype("u4") << 16).view("f4"), tensor.kind) for part in parts])
