"""`nybble chat`, in a pipe and in a terminal, and names on the hub."""

import functools
import os
import pty
import re
import select
import subprocess
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from chat_models import HELLO, command, serving, write_model

import nybble
from nybble._commands import hub

SHOWN = "Sunny 🌞 STORM\\x1b?\n"  # The escape character is harmless.
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("command") / "reciter.gguf")


def run(*arguments, given=b"", **environment):
    result = subprocess.run(
        command(*arguments), input=given, capture_output=True, env=os.environ | environment
    )
    return result.returncode, result.stdout.decode(), result.stderr.decode()


def stats_in(text):
    return [tuple(map(int, each)) for each in re.findall(r"read (\d+) tokens, reused (\d+)", text)]


def test_each_line_is_a_turn_and_earlier_ones_are_not_computed_again(path):
    options = ["--greedy", "-n", 10, "--stats", "--context", 999, "--system", "Be brief. " * 9]
    given = "\ufeffHello\r\n\r\nAgain\r\n/clear\nHello".encode()
    status, out, err = run("chat", path, *options, given=given, NYBBLE_BACKEND="mock")
    assert (status, out, err.count("Hmm.")) == (0, f"{SHOWN}\n" * 3, 3)
    first, second, anew = stats_in(err)
    assert first[1] == 0 and first[0] - 16 < second[1] < second[0] and anew[0] == first[0]


def test_a_draft_model_changes_no_answer(path):
    options = ["--greedy", "-n", 10, "--stats", "--context", 99, "--draft-model", path]
    _, out, err = run("chat", path, *options, given=b"Hello")
    assert out == f"{SHOWN}\n" and "accepted 7 of 7 drafted" in err


def test_in_a_terminal_a_line_can_be_edited_and_an_answer_stopped(path, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_bytes(b"\xef\xbb\xbf{% for m in messages %}\r\n{{ m.content }}{% endfor %}\r\n")
    terminal, other_end = pty.openpty()
    arguments = command("chat", path, "--stats", "--chat-template", template, "--threads", 1)
    process = subprocess.Popen(
        ["setsid", "--ctty", *arguments, "--temperature", "1000", "--top-k", "2", "--seed", "1"],
        stdin=other_end,
        stdout=other_end,
        stderr=other_end,
        env=os.environ | {"TERM": "xterm", "INPUTRC": os.devnull},
    )
    os.close(other_end)

    def type_and_wait(keys, pattern):
        os.write(terminal, keys)
        seen = b""
        while not re.search(pattern, seen, re.DOTALL):
            assert select.select([terminal], [], [], 60)[0], seen
            seen += os.read(terminal, 1 << 16)
        return seen.decode(errors="replace")

    try:
        type_and_wait(b"", rb"> $")
        type_and_wait(b"~~~~\x01\x04~\x1b[3~\r", rb"~.*\n.{20}")  # Home, delete, insert, delete.
        assert stats_in(type_and_wait(b"\x03", rb"generated \d+.*> $")) == [(3, 0)]
        os.write(terminal, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(terminal)


def test_a_failure_is_one_line(path, tmp_path):
    bare = write_model(tmp_path / "bare.gguf", None)
    for arguments, given, expected, cause in [
        ([bare], b"", 1, "no chat template"),
        ([tmp_path / "absent.gguf"], b"", 1, "absent.gguf"),
        ([path, "--lora", tmp_path / "adapter"], b"", 1, "adapter"),
        (["owner/absent"], b"", 1, "cannot be fetched"),
        ([path, "--context", 16], b"~" * 99, 1, "16 tokens"),
        ([path], "é".encode("latin-1"), 1, "UTF-8"),
        ([path, "--gpu-memory", 8], b"", 2, "8GiB"),
        ([path, "--backend", "mock", "--gpu-memory", "1.5MiB"], b"", 1, "1.5 MiB"),
        ([path, "--top-p", 2], b"", 2, "--top-p"),
    ]:
        status, out, err = run("chat", *arguments, given=given)
        assert (status, out, err.count("\n")) == (expected, "", 1) and cause in err


def test_generate_mentions_a_template_that_the_prompt_does_not_use(path):
    assert "nybble chat" in run("generate", path, "-n", 1, "--prompt", "Hello")[2]
    assert "nybble chat" not in run("generate", path, "-n", 1, "--prompt", "<|im_start|>user")[2]


@pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of completions.
def test_what_the_model_suggests_fills_in_for_the_user(tmp_path):
    wild = write_model(tmp_path / "wild.gguf", sampling={"temp": 900.6, "top_k": 500})
    model = nybble.LanguageModel(nybble.create_backend("cpu"), wild)
    assert model.suggested_sampling == {"temperature": 900.6, "top_k": 500}

    chat = ["chat", wild, "-n", 10, "--seed", 1]
    assert "Hmm." not in run(*chat, given=b"Hello")[2]
    assert run(*chat, "--top-k", 1, given=b"Hello")[1] == f"{SHOWN}\n"
    _, out, err = run("generate", wild, "-n", 5, "--seed", 1, "--prompt", "x")
    assert "Sunny" in out and "suggests --temperature 900.6 --top-k 500\n" in err
    with serving(wild, "--context", 64) as server:
        ask = functools.partial(server.client.completions.create, model="any", prompt="x", seed=1)
        assert "Sunny" not in ask(temperature=None).choices[0].text
        assert "Sunny" in ask(temperature=1).choices[0].text


def test_a_suggestion_out_of_range_is_named_and_passed_over(tmp_path):
    odd = write_model(tmp_path / "odd.gguf", sampling={"penalty_repeat": 0.0})
    status, out, err = run("chat", odd, "-n", 10, "--greedy", given=b"Hello")
    assert (status, out) == (0, f"{SHOWN}\n")
    assert "general.sampling.penalty_repeat" in err and "is not used" in err


def test_the_native_command_says_where_chat_is():
    native = Path(nybble.__file__).parent / "_bundled" / "nybble"
    result = subprocess.run([native, "chat", "a", "--system", "b"], capture_output=True, text=True)
    assert result.returncode == 1 and "tools/run chat" in result.stderr


SHARDS = [f"Q8_0/m-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)]
GGUFS = [
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-BF16.gguf",
    "m.f16.gguf",
    "mmproj-F16.gguf",
    *SHARDS,
]
FOLDER = ["config.json", "chat_template.jinja", "model.safetensors"]


@pytest.mark.parametrize(
    "files, tag, expected",
    [
        (GGUFS, None, ["m-Q4_K_M.gguf"]),
        (GGUFS, "UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        (GGUFS, "F16", ["m.f16.gguf"]),
        (GGUFS, "q8_0", SHARDS),
        (GGUFS, "m-BF16.gguf", ["m-BF16.gguf"]),
        (["README.md", "only.gguf"], None, ["only.gguf"]),
        ([*FOLDER, *GGUFS, "consolidated.safetensors", "onnx/config.json", "a.bin"], None, FOLDER),
        (GGUFS, "Q2_K", "has no Q2_K.*m-BF16"),
        (["a-Q4_K_M.gguf", "b-Q4_K_M.gguf"], None, "several"),
        (FOLDER, "Q4_K_M", "no GGUF"),
    ],
)
def test_a_tag_chooses_the_files(files, tag, expected):
    if isinstance(expected, str):
        with pytest.raises(nybble.Error, match=expected):
            hub.choose("a/b", files, tag)
    else:
        assert hub.choose("a/b", files, tag) == expected


def test_without_the_hub_its_cache_serves(path, tmp_path):
    repository = tmp_path / "models--a--b"
    for folder in ("refs", "snapshots/c0ffee"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("c0ffee")
    (repository / "snapshots/c0ffee/m-Q8_0.gguf").symlink_to(path)
    arguments = ["chat", "a/b:Q8_0", "--greedy", "-n", 10]
    assert run(*arguments, given=b"Hello", HF_HUB_CACHE=str(tmp_path))[:2] == (0, f"{SHOWN}\n")


def test_a_model_from_the_hub_knows_the_capital_of_france():
    question = b"What is the capital of France?"
    status, out, err = run(
        "chat", SMOLLM, "--greedy", "-n", 8, "--threads", 1, given=question, HF_HUB_OFFLINE="0"
    )
    if "cannot be fetched" in err:
        pytest.skip(f"the hub does not give {SMOLLM}")
    assert (status, out) == (0, "The capital of France is Paris.\n"), err

    folder = Path(huggingface_hub.try_to_load_from_cache(SMOLLM, "config.json")).parent
    model = nybble.LanguageModel(nybble.create_backend("cpu"), folder)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    system = {"role": "system", "content": "\n Write <b>12345</b> [é] 日本語 🙂  "}
    for messages in (HELLO, [system, *HELLO, {"role": "assistant", "content": "\n\n|"}, *HELLO]):
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert model.chat_prompt(messages) == expected
    prompt = model.chat_prompt([{"role": "user", "content": "".join(theirs.added_tokens_encoder)}])
    usual = model.chat_prompt(HELLO)
    specials = theirs.added_tokens_decoder
    assert [t for t in prompt if t in specials] == [t for t in usual if t in specials]
