"""Times Nybble's PyTorch layers on Llama-3-8B's shapes, beside PyTorch's alternatives.

products  the four products of a layer. On a GPU each side is one CUDA graph of all four, whose
          weights are larger than the L2 cache
host      the host's time for an eager call
backward  the same four products' gradients, and the share of decoding in that time
generate  transformers' `generate`, with a static cache and torch.compile
lora      a step of peft's LoRA on all linear layers, with AdamW

The last two compare whole models with random weights, of which one is in bfloat16. Each is in a
process of its own, so that they compile side by side. They take turns to be timed.
"""

import argparse
import contextlib
import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import nybble

SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
GROUP = 128
PROMPT_TOKENS = 32
REPETITIONS = 3
Options = argparse.Namespace
Product = Callable[[torch.Tensor], torch.Tensor]


def decoding_first(layer: nybble.torch.Linear) -> Product:
    return lambda x: torch.nn.functional.linear(x, layer.dequantize(x.dtype))


def int4pack(outputs: int, inputs: int, device: str) -> Product:
    groups = torch.rand(inputs // GROUP, outputs, 2, dtype=torch.bfloat16, device=device)
    if device == "cpu":
        codes = torch.randint(16, (outputs, inputs), dtype=torch.int32)
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, GROUP, groups)
    pairs = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=device)
    packed = torch._convert_weight_to_int4pack(pairs, 8)
    return lambda x: torch._weight_int4pack_mm(x, packed, GROUP, groups)


def microseconds(products: Sequence[Product], inputs: Sequence[torch.Tensor]) -> float:
    def run() -> None:
        for product, x in zip(products, inputs, strict=True):
            product(x)

    run()
    times = []
    if inputs[0].is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(10):
                run()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(15):
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1e3 / 10)
    else:
        for _ in range(5):
            began = time.perf_counter()
            run()
            times.append((time.perf_counter() - began) * 1e6)
    return float(statistics.median(times))


def host_microseconds(product: Product, x: torch.Tensor) -> float:
    """Of an eager call, in bursts too short to fill the GPU's queue."""
    times = []
    for _ in range(50):
        product(x).cpu()
        began = time.perf_counter()
        for _ in range(100):
            product(x)
        times.append((time.perf_counter() - began) * 1e6 / 100)
    return statistics.median(times)


@functools.cache
def random_source(format: str, outputs: int, inputs: int) -> nybble.WeightsSource:
    """As large as transformers' initial weights. Its rows are drawn once, for all its layers."""
    info = nybble.WeightsInfo(format, outputs, inputs)
    rows = nybble.testing.random_weights(info, magnitude=0.02).read_bytes()
    return nybble.WeightsSource.from_bytes(rows, info)


def four_layers(options: Options) -> list[nybble.torch.Linear]:
    shapes = [(n // options.shrink, k // options.shrink) for n, k in SHAPES]
    sources = [random_source(options.format, *shape) for shape in shapes]
    return [nybble.torch.Linear(source, device=options.device) for source in sources]


def activations(rows: int, columns: int, options: Options) -> torch.Tensor:
    return torch.randn(rows, columns, dtype=torch.bfloat16, device=options.device)


def time_products(options: Options) -> None:
    layers = four_layers(options)
    packs = [int4pack(each.out_features, each.in_features, options.device) for each in layers]
    peers = [list(map(decoding_first, layers)), packs]
    print("rows  nybble, us  dequantize + F.linear  _weight_int4pack_mm")
    for rows in options.rows:
        inputs = [activations(rows, each.in_features, options) for each in layers]
        own = microseconds(layers, inputs)
        decoding, int4 = (microseconds(peer, inputs) / own for peer in peers)
        print(f"{rows:4}  {own:10.1f}  {decoding:20.2f}x  {int4:18.2f}x")


def time_host(options: Options) -> None:
    size = SHAPES[1][0] // options.shrink
    layer = nybble.torch.Linear(random_source(options.format, size, size), device=options.device)
    dense = torch.nn.Linear(size, size, bias=False, device=options.device, dtype=torch.bfloat16)
    print("rows  host us of an eager call  torch.nn.Linear's")
    for rows in options.rows:
        x = activations(rows, size, options)
        with torch.no_grad():
            own, theirs = (host_microseconds(each, x) for each in (layer, dense))
        print(f"{rows:4}  {own:24.1f}  {theirs:17.1f}")


def time_backward(options: Options) -> None:
    """The forward product has as much arithmetic, so it shows what a transposed one could reach."""

    def backward(layer: nybble.torch.Linear) -> Product:
        return lambda y: torch.ops.nybble.linear_backward(y, layer.packed, layer._description)

    def decoding(layer: nybble.torch.Linear) -> Product:
        return lambda y: layer.dequantize(y.dtype)

    layers = four_layers(options)
    print("rows  backward, us  share of decoding  times the forward product's time")
    for rows in (options.tokens // 4, options.tokens, options.tokens * 4):
        inputs = [activations(rows, each.in_features, options) for each in layers]
        gradients = [activations(rows, each.out_features, options) for each in layers]
        whole = microseconds(list(map(backward, layers)), gradients)
        share = microseconds(list(map(decoding, layers)), gradients) / whole
        print(
            f"{rows:4}  {whole:12.1f}  {share:17.0%}  {whole / microseconds(layers, inputs):32.2f}"
        )


def llama(options: Options, is_quantized: bool) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=128256 // options.shrink,
        hidden_size=4096 // options.shrink,
        intermediate_size=14336 // options.shrink,
        num_hidden_layers=options.layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        pad_token_id=0,
    )
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    kinds = {torch.nn.Linear: nybble.torch.Linear, torch.nn.Embedding: nybble.torch.Embedding}
    for name, module in list(model.named_modules()):
        if is_quantized and (kind := kinds.get(type(module))):
            source = random_source(options.format, *module.weight.shape)
            model.set_submodule(name, kind(source, device=options.device, dtype=torch.bfloat16))
    return model


def generation(model: Any, options: Options) -> Callable[[], object]:
    """With a static cache on a GPU, `generate` compiles the model by itself."""
    prompt = torch.randint(3, model.config.vocab_size, (1, PROMPT_TOKENS), device=model.device)
    count = {"min_new_tokens": options.new_tokens, "max_new_tokens": options.new_tokens}
    return lambda: model.eval().generate(prompt, cache_implementation="static", **count).tolist()


def lora_step(model: Any, options: Options) -> Callable[[], object]:
    import peft

    adapted = peft.get_peft_model(model.train(), peft.LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.AdamW([each for each in adapted.parameters() if each.requires_grad])
    ids = torch.randint(model.config.vocab_size, (1, options.tokens), device=model.device)

    def step() -> object:
        loss = adapted(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


Job = Callable[[Any, Options], Callable[[], object]]
prepared: list[Callable[[], object]] = []  # The one job of a side's process.


def prepare(job: Job, options: Options, is_quantized: bool) -> None:
    prepared.append(job(llama(options, is_quantized), options))
    torch.cuda.empty_cache()
    if job is generation:  # Which compiles, and takes little memory.
        prepared[0]()


def median_seconds() -> float:
    """The device's memory then goes back, since the two sides' activations may not fit together."""
    times = []
    for _ in range(1 + REPETITIONS):
        began = time.perf_counter()
        prepared[0]()
        times.append(time.perf_counter() - began)
    torch.cuda.empty_cache()
    return statistics.median(times[1:])


def compare(job: Job, options: Options) -> list[float]:
    """Seconds in bfloat16, and in Nybble."""
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        sides = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(2)]
        for each in [side.submit(prepare, job, options, side is sides[1]) for side in sides]:
            each.result()
        return [side.submit(median_seconds).result() for side in sides]


def time_generate(options: Options) -> None:
    theirs, own = (options.new_tokens / each for each in compare(generation, options))
    print(f"generate: {own:.1f} tokens a second, {own / theirs:.2f} times bf16's {theirs:.1f}")


def time_lora(options: Options) -> None:
    theirs, own = (each * 1e3 for each in compare(lora_step, options))
    print(f"lora: {own:.1f} ms a step, {own / theirs:.2f} times bf16's {theirs:.1f}")


PARTS = {
    "products": time_products,
    "host": time_host,
    "backward": time_backward,
    "generate": time_generate,
    "lora": time_lora,
}


def parse_options() -> Options:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["products", "host"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--format", default="Q4_K")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64])
    parser.add_argument("--tokens", type=int, default=2048, help="of a step of training")
    parser.add_argument("--new-tokens", type=int, default=256, help="to generate")
    parser.add_argument("--layers", type=int, default=32, help="of a whole model")
    parser.add_argument("--shrink", type=int, default=1, help="divides every extent")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    for part in options.parts:
        PARTS[part](options)
        print(flush=True)


if __name__ == "__main__":
    main()
