import copy
import gc
import io
import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import GGUF_FORMATS, assert_product, bound, weights
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import nybble
from nybble.torch import Linear

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
ACT_ORDER = {"group_size": 32, "zeros": "integer", "reordered_columns": 256}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
    torch.compiler.reset()


def dense(source, device="cpu"):
    return torch.from_numpy(source.dequantize()).to(device)


def assert_matches(y, x, source, precision="default", bias=0):
    assert (y.dtype, y.device) == (x.dtype, x.device)
    limit = bound(x.device.type, str(x.dtype).removeprefix("torch."), precision)
    y, x, bias = (torch.as_tensor(each).double().numpy(force=True) for each in (y, x, bias))
    assert_product(y, x, source.dequantize(), limit, bias)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("precision", ["default", "high"])
def test_matches_dequantized_weights(device, dtype, precision):
    bias = torch.randn(48)
    for source in [*map(weights, GGUF_FORMATS.split()), weights("INT4", **ACT_ORDER)]:
        layer = Linear(source, bias, device=device, precision=precision)
        assert torch.equal(layer.dequantize(), dense(source, device))
        for rows in (1, 70):
            x = torch.randn(rows, 256, dtype=dtype, device=device)
            assert_matches(layer(x), x, source, precision, bias)


def test_takes_any_rank_and_strides(device):
    source, x = weights(), torch.randn(2, 3, 4, 512, device=device)
    layer, whole = Linear(source, device=device), x[..., :256].contiguous()
    views = [
        whole[0, 0, 0],
        whole,
        whole[:0],
        whole.transpose(0, 2),
        x[..., ::2],
        x[0, 0, :, 1:257],
    ]
    views += [whole[0, 0, :1].expand(5, 256), torch.complex(whole, whole).conj().imag]
    for view in views:
        assert_matches(layer(view), view, source)


def test_batch_invariant_rows_have_the_same_bits(device):
    layer = Linear(weights(), device=device, batch_invariant=True)
    x = torch.randn(513, 256, device=device)
    assert all(torch.equal(layer(x[:m])[0], layer(x[0])) for m in [*range(1, 10), 64, 513])


def test_bad_input_names_its_cause():
    layer = Linear(weights())
    with pytest.raises(ValueError, match=r"\(2, 128\), but needs 256"):
        layer(torch.zeros(2, 128))
    with pytest.raises(TypeError, match="float64"):
        layer(torch.zeros(256, dtype=torch.float64))
    with pytest.raises(ValueError, match="stack of experts"):
        Linear(weights(experts=2))
    with pytest.raises(ValueError, match="48 outputs"):
        Linear(weights(), torch.zeros(47))
    for requires_grad in (False, True):
        with pytest.raises(ValueError, match="on meta"):
            layer.to("meta")(torch.zeros(256, requires_grad=requires_grad))


def test_bytes_that_were_not_packed_here_are_refused():
    layer = Linear(weights())
    packed = layer.packed
    layer.packed = packed[:-256]
    with pytest.raises(nybble.InvalidArgumentError, match="packed memory"):
        layer(torch.zeros(256))
    layer.packed = Linear(weights("Q8_0")).packed
    with pytest.raises(nybble.InvalidArgumentError, match="not 48 x 256 Q4_K"):
        layer(torch.zeros(256))


def test_packed_bytes_work_at_any_address():
    layer, x = Linear(weights()), torch.randn(256)
    y = layer(x)
    layer.packed = torch.cat([layer.packed[:1], layer.packed])[1:]
    assert torch.equal(layer(x), y)


def test_backends_take_tensors_through_dlpack(device):
    name = "hip" if device == "cuda" and torch.version.hip else device
    backend, source = nybble.create_backend(name), weights()
    packed, x = backend.pack(source), torch.randn(2, 3, 256, dtype=torch.bfloat16, device=device)
    assert_matches(backend.linear(x, packed), x, source)
    with pytest.raises((BufferError, RuntimeError), match="gradient"):
        backend.linear(x.requires_grad_(), packed)


def test_weights_and_scratch_come_from_torchs_allocator():
    layer, x = Linear(weights(outputs=256)), torch.randn(64, 256)
    assert 256 * 144 <= layer.packed.nbytes < 256 * 256
    with torch.profiler.profile(profile_memory=True) as profile:
        layer(x)
    sizes = [event.cpu_memory_usage for event in profile.events() if event.name == "aten::empty"]
    assert len(sizes) == 2 and min(sizes) >= x.numel()  # y, and the rounded rows of x.


def test_scratch_fits_each_call_and_goes_back(device):
    sources = [weights(inputs=inputs) for inputs in (256, 2048)]
    layers = [Linear(each, device=device) for each in sources]
    before = torch.cuda.memory_allocated()
    for rows, which in [(64, 0), (64, 1), (64, 0), (1, 1), (300, 1), (300, 0)]:
        x = torch.randn(rows, sources[which].info.inputs, device=device)
        assert_matches(layers[which](x), x, sources[which])
    del x
    assert torch.cuda.memory_allocated() == before
    assert not nybble.torch._runtime._device_of(layers[0].packed)._scratch


def test_a_freed_layer_leaves_nothing_behind():
    borrowed = nybble.torch._runtime._borrowed
    gc.collect()
    before = len(borrowed)
    layer = Linear(weights())
    assert len(borrowed) == before + 1
    del layer
    assert len(borrowed) == before


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_are_those_of_the_dense_layer(device, dtype):
    source = weights("INT4", **ACT_ORDER)
    layer = Linear(source, torch.randn(48), device=device).requires_grad_()
    x = torch.randn(2, 3, 256, dtype=dtype, device=device, requires_grad=True)
    gradient = torch.randn(2, 3, 48, dtype=dtype, device=device)
    layer(x).backward(gradient)
    expected = gradient.float() @ dense(source, device)
    limit = bound("cuda", str(dtype).removeprefix("torch."))
    assert (x.grad - expected).norm() < limit * expected.norm()
    torch.testing.assert_close(layer.bias.grad, gradient.float().sum((0, 1)))


def test_work_that_needs_gradients_takes_high_precision():
    source, x = weights(), torch.randn(32, 256, requires_grad=True)
    layer, w = Linear(source), dense(source)
    (found,) = torch.autograd.grad(layer(x).sin().sum(), x)
    (expected,) = torch.autograd.grad((x @ w.T).sin().sum(), x)
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.filterwarnings("ignore")
def test_an_eager_gradient_is_batched_traced_and_kept_from_autocast():
    source, x = weights(), torch.randn(256, requires_grad=True)
    y, w = Linear(source)(x), dense(source)

    def gradient(of_y, **options):
        return torch.autograd.grad(y, x, of_y, retain_graph=True, **options)[0]

    torch.testing.assert_close(gradient(torch.eye(48), is_grads_batched=True), w)
    traced = make_fx(lambda of_y: gradient(of_y))(torch.zeros(48))
    assert "nybble.linear_backward" in traced.code
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(gradient(torch.eye(48)[5]), w[5])


@pytest.mark.filterwarnings("ignore")
def test_forward_mode_is_refused_and_never_dropped():
    layer, x = Linear(weights(), torch.zeros(48)), torch.randn(256)
    with pytest.raises(nybble.UnimplementedError, match="forward-mode"):
        torch.func.jvp(layer, (x,), (x,))
    expected = layer(x)
    with forward_ad.dual_level():
        assert torch.equal(layer(x), expected)
        with pytest.raises(nybble.UnimplementedError, match="forward-mode"):
            layer(forward_ad.make_dual(x, x))
        bias = forward_ad.make_dual(torch.zeros(48), torch.ones(48))
        with pytest.raises(nybble.UnimplementedError, match="forward-mode"):
            torch.func.functional_call(layer, {"bias": bias}, x)


def test_second_derivatives():
    source, x = weights(), torch.randn(256)
    layer, w = Linear(source, precision="high"), dense(source)
    product = torch.autograd.functional.hvp(lambda x: layer(x).square().sum(), x, x)[1]
    torch.testing.assert_close(product, 2 * w.T @ (w @ x), rtol=1e-4, atol=1e-2)


def test_lora_below_and_beside_it_trains_as_on_dense_weights(device):
    first, second = weights(outputs=256), weights(seed=2)
    x, target = torch.randn(32, 256, device=device), torch.randn(32, 48, device=device)

    def train(lower, upper):
        torch.manual_seed(1)
        a = (torch.randn(256, 8) / 16).to(device).requires_grad_()
        b = torch.zeros(8, 256, device=device, requires_grad=True)
        optimizer, losses = torch.optim.Adam([a, b], lr=0.05), []
        for _ in range(20):
            loss = F.mse_loss(upper(torch.tanh(lower(x) / 16 + x @ a @ b)) / 16, target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    with torch.inference_mode():  # As a loader may.
        layers = [Linear(each, device=device, precision="high") for each in (first, second)]
    losses = train(*layers)
    expected = train(*(partial(F.linear, weight=dense(each, device)) for each in (first, second)))
    assert losses[-1] < losses[0] / 2
    assert losses == pytest.approx(expected, rel=1e-2)


def test_follows_autocast(device):
    source, x = weights(), torch.randn(2, 256, device=device)
    with torch.autocast(device, torch.bfloat16):
        y = Linear(source, device=device)(x)
    assert_matches(y, x.bfloat16(), source)


def test_the_operators_pass_torchs_own_checks(device):
    layer = Linear(weights(), torch.randn(48), device=device).requires_grad_()
    x, gradient = (torch.randn(2, n, device=device, requires_grad=True) for n in (256, 48))
    stored = (layer.packed, layer._description)
    torch.library.opcheck(torch.ops.nybble.linear, (x, *stored, layer.bias, True, False))
    torch.library.opcheck(torch.ops.nybble.linear_backward, (gradient, *stored))


def test_compiles_whole_with_its_gradient(device):
    model = torch.nn.Sequential(Linear(weights(outputs=256), torch.randn(256)), Linear(weights()))
    compiled = torch.compile(model.to(device), fullgraph=True, dynamic=True)
    for rows in (3, 70):
        x = torch.randn(rows, 256, device=device, requires_grad=True)
        y, expected = compiled(x), model(x)
        assert torch.equal(y, expected)
        gradients = [torch.autograd.grad(each, x, expected.detach())[0] for each in (y, expected)]
        assert torch.equal(*gradients)


@pytest.mark.filterwarnings("ignore")
def test_tracers_and_transforms_see_the_product():
    layer, example, x = Linear(weights()), torch.zeros(2, 256), torch.randn(2, 256)
    for traced in (
        make_fx(layer)(example),
        torch.export.export(layer, (example,)).module(),
        getattr(torch.jit, "trace", lambda function, _: function)(lambda x: layer(x), example),
        torch.vmap(layer),
    ):
        torch.testing.assert_close(traced(x), layer(x))


def test_state_dict_holds_the_files_bytes(gguf, fixtures, device):
    state = Linear(gguf.source("Q4_K"), torch.ones(3), device=device).state_dict()
    assert set(state) == {"weight", "weight_format", "bias"}
    assert state["weight"].shape == (3, 2 * 144)
    assert state["weight"].numpy().tobytes() in (fixtures / "types.gguf").read_bytes()


@pytest.mark.parametrize("source", [weights(), weights("Q4_0"), weights("INT4", **ACT_ORDER)])
def test_loads_a_state_dict_of_any_format(device, source):
    saved, file = torch.nn.Sequential(Linear(source, torch.randn(48))), io.BytesIO()
    torch.save(saved.state_dict(), file)
    file.seek(0)
    model = torch.nn.Sequential(Linear(weights(seed=9), torch.zeros(48), device=device))
    address = model[0].packed.data_ptr()
    model.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(model[0].dequantize(), dense(source, device))
    assert torch.equal(model[0].bias.cpu(), saved[0].bias)
    assert (model[0].packed.data_ptr() == address) == (source.info.format == "Q4_K")


def test_a_bad_state_dict_changes_nothing():
    layer, state = Linear(weights()), Linear(weights(seed=2)).state_dict()
    for bad, message in [
        (Linear(weights(outputs=32)).state_dict(), r"shape is \(32, 256\)"),
        (state | {"weight": state["weight"][1:]}, "bytes"),
        (state | {"weight": state["weight"].float()}, "must be uint8"),
        (state | {"weight_format": state["weight"][0]}, "describes no weights"),
        (torch.nn.Linear(256, 48, bias=False).state_dict(), "need weight_format"),
        ({}, "Missing key"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(bad)
    assert torch.equal(layer.dequantize(), dense(weights()))


def test_copies_and_pickles_pack_anew(device):
    layer = Linear(weights("INT4", **ACT_ORDER), torch.randn(48), device=device)
    file, x = io.BytesIO(), torch.randn(256, device=device)
    torch.save(layer, file)
    assert layer.packed[-512:].cpu().numpy().tobytes() not in file.getvalue()
    file.seek(0)
    for other in (copy.deepcopy(layer), torch.load(file, weights_only=False)):
        assert other.packed.data_ptr() != layer.packed.data_ptr()
        assert torch.equal(other(x), layer(x))


def test_casts_touch_only_the_bias():
    source = weights()
    layer = Linear(source, torch.ones(48)).type(torch.float16).share_memory().bfloat16()
    assert layer.bias.dtype == torch.bfloat16
    assert torch.equal(layer.dequantize(), dense(source))


def test_a_parametrized_bias_is_used():
    layer = Linear(weights(), -torch.ones(48))
    torch.nn.utils.parametrize.register_parametrization(layer, "bias", torch.nn.ReLU())
    assert not layer(torch.zeros(256)).any()


def test_the_meta_device():
    source = weights("INT4", **ACT_ORDER)
    state = Linear(source).state_dict()
    layer = Linear(source).to("meta")
    assert layer(torch.empty(5, 256, device="meta")).shape == (5, 48)
    assert [each.shape for each in layer.state_dict().values()] == [
        each.shape for each in state.values()
    ]
    assert not copy.deepcopy(layer).to_empty(device="cpu").dequantize().any()
    with pytest.raises(RuntimeError, match="assign=True"):
        layer.load_state_dict(state)
    layer.load_state_dict(state, assign=True)
    assert torch.equal(layer.dequantize(), dense(source))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_works_after_a_fork():
    layer, x = Linear(weights()), torch.randn(256)
    y = layer(x)
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if layer(x).tolist() == y.tolist() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_moves_between_devices(gpu):
    source, x = weights(outputs=1024), torch.randn(4, 256)
    layer = Linear(source)
    before = torch.cuda.memory_allocated()
    layer.to(gpu)
    assert torch.cuda.memory_allocated() - before >= 1024 * 144
    with pytest.raises(ValueError, match="x is on cpu"):
        layer(x)
    assert_matches(layer(x.to(gpu)), x.to(gpu), source)
    assert_matches(layer.cpu()(x), x, source)
    assert torch.cuda.memory_allocated() == before


def test_runs_on_the_current_stream(gpu):
    source, side = weights(), torch.cuda.Stream()
    layer, x = Linear(source, device=gpu), torch.zeros(64, 256, device=gpu)
    layer(x)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        layer(x)
        torch.cuda._sleep(10**8)
        y = layer(x.normal_())
    side.synchronize()
    assert_matches(y, x, source)


def test_a_product_follows_a_queued_write_of_its_weights(gpu):
    sources = [weights(outputs=4096, inputs=4096, seed=seed) for seed in (1, 2)]
    layer, *others = (Linear(each, device=gpu) for each in (sources[0], *sources))
    x = torch.randn(1, 4096, dtype=torch.float16, device=gpu)
    expected = [other(x) for other in others]
    for turn in range(1, 20):
        torch.add(others[turn % 2].packed, 0, out=layer.packed)
        assert torch.equal(layer(x), expected[turn % 2])


@pytest.mark.parametrize("rows", [1, 8, 300])
def test_a_cuda_graph_follows_its_input(gpu, rows):
    source, graph = weights(outputs=512, inputs=1024), torch.cuda.CUDAGraph()
    layer = Linear(source, device=gpu)
    x = torch.zeros(rows, 1024, dtype=torch.bfloat16, device=gpu)
    with torch.cuda.graph(graph):
        y = layer(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(y, layer(x))
        assert_matches(y, x, source)


def test_compiles_into_cuda_graphs(gpu):
    layer = Linear(weights(), device=gpu)
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = torch.randn(8, 256, dtype=torch.float16, device=gpu)
        assert torch.equal(compiled(x), layer(x))
