"""Downloads a small Llama-shaped model and writes it as the GGUF file that llama.cpp reads."""

import json
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")


def convert(repository, target):
    folder = Path(snapshot_download(repository, allow_patterns=list(FILES)))
    config, tokenizer, chat = (json.loads((folder / name).read_bytes()) for name in FILES[:3])
    draft = target.with_suffix(".draft")
    writer = gguf.GGUFWriter(draft, "llama")
    add_shape(writer, config)
    add_tokenizer(writer, config, tokenizer)
    writer.add_chat_template(chat["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, values in tensors(folder / "model.safetensors"):
        if count := heads.get(name.split(".")[-2]):
            # Each head's rotary pairs are two halves here, and neighbours in llama.cpp.
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        kind = np.float16 if values.ndim > 1 else np.float32
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values.astype(kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.replace(target)


def tensors(path):
    """A safetensors file is a length, a JSON index and the data. numpy has no bfloat16, so it is widened."""
    data = np.memmap(path, mode="r")
    start = 8 + int.from_bytes(data[:8], "little")
    index = json.loads(bytes(data[8:start]))
    index.pop("__metadata__", None)
    for name, entry in index.items():
        assert entry["dtype"] == "BF16", f"{name} is {entry['dtype']}"
        halves = data[start:][slice(*entry["data_offsets"])].view("<u2")
        yield name, (halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])


def add_shape(writer, config):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def add_tokenizer(writer, config, tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if token in special else "NORMAL"] for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
