"""A real llama-server on loopback, and the float32 GGUF of a Llama model for it to serve."""

import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import httpx

from evals.common import ROOT

SEARCH = os.pathsep.join([str(ROOT / ".tools" / "llama.cpp" / "bin"), os.environ["PATH"]])
SERVER = shutil.which("llama-server", path=SEARCH)
# Seconds that it may take to start.
PATIENCE = 120
# Its default half-precision cache alone costs up to 0.008 nats.
EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")


def convert(model: Any, tokenizer: Any, path: Path) -> Path:
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_types(
        [3 if token in tokenizer.added_tokens_decoder else 1 for token in range(config.vocab_size)]
    )
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        # llama.cpp rotates neighbours, not halves.
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        stored = names.get_name(name, [".weight"])
        assert stored
        writer.add_tensor(stored, weight.detach().float().cpu().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextlib.contextmanager
def serving(command: str, model: Path, *options: str) -> Iterator[str]:
    """Run a printed `llama-server` command, and give the server's address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    filled_in = {"llama-server": str(SERVER), "MODEL.gguf": str(model)}
    words = [filled_in.get(word, word) for word in shlex.split(command)]
    words += f"--host 127.0.0.1 --port {port} --offline -c 512 -np 1".split()
    words += options
    url = f"http://127.0.0.1:{port}"
    deadline = time.monotonic() + PATIENCE
    with tempfile.TemporaryFile() as log, subprocess.Popen(words, stdout=log, stderr=log) as server:
        try:
            while not _healthy(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(os.pread(log.fileno(), 10**5, 0).decode())
                time.sleep(0.1)
            yield url
        finally:
            server.kill()


def _healthy(url: str) -> bool:
    with contextlib.suppress(httpx.HTTPError):
        return httpx.get(f"{url}/health").is_success
    return False
