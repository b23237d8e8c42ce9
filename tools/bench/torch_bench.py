"""Times nybble.torch.Linear on Llama-3-8B's four products, beside PyTorch's alternatives.

On a GPU each side is one CUDA graph of all four, whose weights are larger than the L2 cache.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence

import torch

import nybble

SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
GROUP = 128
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--format", default="Q4_K")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64])
    parser.add_argument("--shrink", type=int, default=1, help="divides every extent")
    arguments = parser.parse_args()
    device = arguments.device
    shapes = [(n // arguments.shrink, k // arguments.shrink) for n, k in SHAPES]

    def layer_of(outputs: int, inputs: int) -> nybble.torch.Linear:
        info = nybble.WeightsInfo(arguments.format, outputs, inputs)
        return nybble.torch.Linear(nybble.testing.random_weights(info), device=device)

    def activations(rows: int, inputs: int) -> torch.Tensor:
        return torch.randn(rows, inputs, dtype=torch.bfloat16, device=device)

    layers = [layer_of(*shape) for shape in shapes]
    peers = [list(map(decoding_first, layers)), [int4pack(n, k, device) for n, k in shapes]]
    print("rows  nybble, us  dequantize + F.linear  _weight_int4pack_mm")
    for rows in arguments.rows:
        inputs = [activations(rows, k) for _, k in shapes]
        own = microseconds(layers, inputs)
        decoding, int4 = (microseconds(peer, inputs) / own for peer in peers)
        print(f"{rows:4}  {own:10.1f}  {decoding:20.2f}x  {int4:18.2f}x")

    print("\nrows  host us of an eager call  torch.nn.Linear's")
    outputs, columns = shapes[1]
    dense = torch.nn.Linear(columns, outputs, bias=False, device=device, dtype=torch.bfloat16)
    for rows in arguments.rows:
        x = activations(rows, columns)
        own, theirs = (host_microseconds(layer, x) for layer in (layers[1], dense))
        print(f"{rows:4}  {own:24.1f}  {theirs:17.1f}")


if __name__ == "__main__":
    with torch.no_grad():
        main()
