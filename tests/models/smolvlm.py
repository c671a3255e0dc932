"""SmolVLM-256M's published weights, as the two GGUF files that llama.cpp and Ollama serve: its words and its eyes."""

import json
from pathlib import Path

import gguf
import numpy
from huggingface_hub import snapshot_download

REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"
VISUAL = ("model.vision_model", "model.connector")


def convert(folder):
    source = Path(snapshot_download(REPOSITORY, allow_patterns=["*.json", "model.safetensors"]))
    config = json.loads((source / "config.json").read_bytes())
    tensors = dict(_tensors(source / "model.safetensors"))
    words, eyes = folder / "words.gguf", folder / "eyes.gguf"
    _write(_language_model(gguf.GGUFWriter(words, "llama"), config["text_config"], tensors, source))
    _write(_projector(gguf.GGUFWriter(eyes, "clip"), config, tensors))
    return words, eyes


def _language_model(writer, config, tensors, source):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(ids["<|im_start|>"])
    writer.add_eos_token_id(ids["<end_of_utterance>"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads((source / "chat_template.json").read_bytes())["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, rows in tensors.items():
        if name.startswith(VISUAL):
            continue
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring rows of a head
            rows = rows.reshape(count, 2, -1, rows.shape[-1]).swapaxes(1, 2).reshape(rows.shape)
        writer.add_tensor(names.get_name(name.replace("text_model.", ""), (".weight",)), rows)
    return writer


def _projector(writer, config, tensors):
    vision = config["vision_config"]
    writer.add_type("projector")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_preproc_image_size(vision["image_size"])  # one tile, where the model's own setting makes 16
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    for name, rows in tensors.items():
        if name.startswith(VISUAL):
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), rows)
    return writer


def _tensors(path):
    """The library of that name gives numpy no bfloat16, so the safetensors file is read here."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        halves = numpy.fromfile(path, "<u2", (end - start) // 2, offset=8 + size + start)
        values = (halves.astype("u4") << 16).view("f4").reshape(entry["shape"])
        yield name, values if values.ndim != 2 or "position_embedding" in name else values.astype("f2")


def _write(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
