"""A tiny model that recites one answer, and a server of it."""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import types

import gguf
import numpy as np
import openai
import tokenizers

SPECIALS = """<s> </s> <|im_start|> <|im_end|> <|im_sep|> <think> </think> <tool_call> </tool_call>
<tool_response> </tool_response> <|start_header_id|> <|end_header_id|> <|eot_id|> <|python_tag|>
[INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS]
[CALL_ID] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK] <start_of_turn> <end_of_turn>
<|turn> <turn|> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|> <|tool_response>
<tool_response|> <|"|> <|system|> <|user|> <|assistant|> <|end|> <｜User｜> <｜Assistant｜>
<|start|> <|channel|> <|constrain|> <|message|> <|call|> <|return|> @@pad@@""".split()

TEMPLATE = """{% if tools %}<|im_start|>system
Write <tool_call>...</tool_call> for {{ tools | tojson }}<|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{{ message.tool_calls | tojson if message.tool_calls }}<|im_end|>
{% endfor %}<|im_start|>assistant
{{ '<think></think>\\n' if enable_thinking is false }}"""

CALL = '\n{"name": "weather", "arguments": {"city": "Köln"}}\n'
# Each is a token. Three of them make up one character.
RECITAL = [b"<think>", b"\nHm", b"m.\n", b"</think>", b"\n\nSunny ", b"\xf0\x9f", b"\x8c", b"\x9e"]
RECITAL += [b" STO", b"RM\x1b?\n", b"<tool_call>", CALL.encode(), b"</tool_call>", b"<|im_end|>"]
ANSWER = "Sunny 🌞 STORM\x1b?"
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather, as <b>text</b> [in °C]",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Its name", "maxLength": 20},
                "days": {"type": "array", "description": "Which", "items": {"type": "integer"}},
                "wind": {"type": "boolean", "description": "Also the wind"},
            },
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
HELLO = [{"role": "user", "content": "Hello"}]


@functools.cache
def tokenizer():
    """Its merges join brackets and line feeds to their neighbours, so a wrong cut shows."""
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500,
        special_tokens=SPECIALS,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    made.train_from_iterator([TEMPLATE, str(WEATHER), "a <b> [[1]] || \n\n\n x"], trainer)
    return made


def _spelling(data):
    """GPT-2's, in which each byte is a printable character."""
    others = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
    return "".join(chr(256 + others.index(byte) if byte in others else byte) for byte in data)


@functools.cache
def weights():
    """The layer adds nothing. A token of the recital leads to the next, and others to the first."""
    words = sorted(tokenizer().get_vocab(), key=tokenizer().token_to_id)
    words += [each for each in map(_spelling, RECITAL) if each not in words]
    recital = [words.index(_spelling(data)) for data in RECITAL]
    places = np.zeros(len(words), int)
    places[recital[:-1]] = range(1, len(recital))
    output = np.random.default_rng(0).normal(0, 0.02, (len(words), 64)).astype(np.float32)
    output[recital, range(len(recital))] = 1.5
    logits = 8 * output.T[places].astype(float)  # The norm multiplies a row with one 1 by 8.
    return types.SimpleNamespace(
        words=words,
        recital=recital,
        embeddings=np.eye(64, dtype=np.float32)[places],
        output=output,
        log_probabilities=logits - np.logaddexp.reduce(logits, axis=1, keepdims=True),
    )


def write_model(path, template=TEMPLATE, sampling=(), **further_templates):
    words = weights().words
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(1 << 16)
    writer.add_block_count(1)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(64)
    writer.add_head_count(1)
    writer.add_key_length(2)
    writer.add_value_length(2)
    writer.add_layer_norm_rms_eps(1e-9)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(words)
    writer.add_token_types([3 if word in SPECIALS else 1 for word in words])
    merges = json.loads(tokenizer().to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_add_bos_token(True)
    for name, value in dict(sampling).items():
        getattr(writer, f"add_sampling_{name}")(value)
    if template:
        writer.add_chat_template(template)
    for name, text in further_templates.items():
        writer.add_string(f"tokenizer.chat_template.{name}", text)
    writer.add_tensor("token_embd.weight", weights().embeddings)
    writer.add_tensor("output.weight", weights().output)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(64, np.float32))
    for name in "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split():
        shape = (64, 64) if "ffn" in name else (64, 2) if "output" in name else (2, 64)
        value = 1e-9 if name in ("attn_output", "ffn_down") else 0.01
        writer.add_tensor(f"blk.0.{name}.weight", np.full(shape, value, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def command(*arguments):
    return [sys.executable, "-m", "nybble", *map(str, arguments)]


@contextlib.contextmanager
def serving(model, *options, **environment):
    """It must end cleanly, having logged nothing but its first line."""
    process = subprocess.Popen(
        command("serve", model, "--port", 0, "--threads", 1, *options),
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"NYBBLE_BACKEND": "cpu", "NYBBLE_API_KEY": ""} | environment,
    )
    try:
        line = process.stderr.readline()
        assert (found := re.search(r"http://[\d.]+:(\d+)/v1", line)), line
        url = f"http://127.0.0.1:{found[1]}"
        with openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0) as client:
            yield types.SimpleNamespace(url=url, port=int(found[1]), client=client, process=process)
        process.terminate()
        assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
    finally:
        process.kill()
        process.wait()
