"""Every operation and layer on a stream, against numpy in float64."""

import dataclasses

import numpy as np
import pytest
from support import activations, weights

import nybble
from nybble import ops

HIGH = {"precision": "high"}


@pytest.fixture
def stream(backend):
    return backend.create_stream()


@pytest.fixture
def result(backend, stream):
    """Runs an operation, and returns one of its arrays."""

    def run(operation, array):
        stream.run(operation)
        stream.synchronize()
        return backend.download(array)

    return run


def ids(backend, *values):
    return backend.upload(np.array(values, np.int32))


def assert_close(found, expected, tolerance=1e-4):
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


def normalized(x, weight, epsilon):
    return x / np.sqrt(np.mean(np.square(x, dtype=float), -1, keepdims=True) + epsilon) * weight


def silu(x):
    return x / (1 + np.exp(-x))


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def test_each_of_the_librarys_tables_has_its_class():
    classes = {name for name, each in vars(ops).items() if dataclasses.is_dataclass(each)}
    assert classes - {"_Product"} == set(nybble._core.written_members)


def test_products_with_their_fusions(backend, result):
    gate, up = weights("Q8_0", seed=1), weights("Q4_K", seed=2)
    x, norm, scale = activations(3, 256), activations(256, seed=1), activations(256, seed=2)
    h = normalized(x, norm, 0.5) * scale
    common = {
        "x": backend.upload(x),
        "norm": ops.Normalization(backend.upload(norm), epsilon=0.5),
        "input_scale": backend.upload(scale),
        **HIGH,
    }
    y = backend.empty((3, 96))
    gated = ops.Linear(
        weights=backend.pack(up),
        gate=backend.pack(gate),
        gating="matrix",
        activation="relu",
        y=y[:, :48],
        **common,
    )
    g, u = h @ gate.dequantize().T, h @ up.dequantize().T
    assert_close(result(gated, y[:, :48]), np.maximum(g, 0) * u)
    bias = activations(48, seed=3)
    projections = [
        ops.Projection(gated.gate, y[:, :48]),
        ops.Projection(gated.weights, y[:, 48:], backend.upload(bias)),
    ]
    both = ops.MultiLinear(projections=projections, **common)
    assert_close(result(both, y), np.hstack([g, u + bias]))


def test_routing_experts_and_their_sum(backend, result):
    stack, x = weights("Q8_0", experts=3), activations(2, 256)
    logits = np.array([[1, 0, 2], [0, 1, 3]], np.float32)
    lists = {
        name: backend.empty((4,), "int32")
        for name in ("offsets", "source_rows", "destination_rows")
    }
    shares, chosen = backend.empty((2, 2)), backend.empty((2, 2), "int32")
    route = ops.Route(logits=backend.upload(logits), top=2, weights=shares, experts=chosen, **lists)
    assert result(route, chosen).tolist() == [[2, 0], [2, 1]]
    sort = ops.SortByExpert(experts=chosen, **lists)
    assert result(sort, lists["destination_rows"]).tolist() == [1, 3, 0, 2]

    each, y = backend.empty((4, 48)), backend.empty((2, 48))
    grouped = ops.GroupedLinear(
        weights=backend.pack(stack), x=backend.upload(x), y=each, **lists, **HIGH
    )
    w = stack.dequantize()
    products = np.array([[w[2] @ x[0], w[0] @ x[0]], [w[2] @ x[1], w[1] @ x[1]]])
    assert_close(result(grouped, each), products.reshape(4, 48))
    expected = np.einsum("tr,trn->tn", softmax(np.array([[2.0, 1], [3, 1]])), products)
    assert_close(result(ops.Combine(x=each, weights=shares, y=y), y), expected)


def test_the_steps_between_products(backend, result):
    a, b, weight = activations(2, 3, 16), activations(2, 3, 16, seed=1), activations(16, seed=2)
    on_a, on_b, y = backend.upload(a), backend.upload(b), backend.empty(a.shape)
    assert_close(result(ops.Add(a=on_a, b=on_b, y=y), y), a + b)
    assert_close(result(ops.GatedActivation(gate=on_a, up=on_b, y=y), y), silu(a) * b)
    clamped = ops.ClampedGate(gate=on_a, up=on_b, y=y, limit=0.5, slope=1)
    assert_close(result(clamped, y), silu(a.clip(max=0.5)) * (b.clip(-0.5, 0.5) + 1))
    norm = ops.RmsNorm(x=on_a, weight=backend.upload(weight), y=y, residual=on_b)
    assert_close(result(norm, y), normalized(a + b, weight, 1e-5))
    assert_close(backend.download(on_b), a + b)
    largest = backend.empty((6,), "int32")
    assert result(ops.ArgMax(x=on_a, ids=largest), largest).tolist() == [*a.argmax(-1).flat]


def test_the_steps_of_a_delta_net(backend, result):
    x, taps = activations(2, 8), activations(2, 8, seed=1)
    on_x, y, zero = backend.upload(x), backend.empty((2, 8)), np.zeros((2, 1), np.float32)
    where = {"offsets": ids(backend, 0, 2), "sources": ids(backend, -1)}
    where["destinations"] = ids(backend, 0)
    kept = backend.empty((1, 8))
    convolution = ops.CausalConvolution(
        x=on_x, weights=backend.upload(taps), y=y, states=kept, activation="silu", **where
    )
    assert_close(result(convolution, y), silu(x * taps[1] + [0 * x[0], x[0] * taps[0]]))
    assert_close(backend.download(kept), x[1:])

    gates, rates = backend.upload(zero), backend.upload(zero[:1] - 1)
    inputs = {"q": on_x, "k": on_x, "v": on_x, "a": gates, "b": gates, "a_bias": gates[:1]}
    rule = ops.GatedDeltaRule(
        rates=rates, y=y, states=backend.empty((1, 64)), head_size=8, **inputs, **where
    )
    state, expected = np.zeros((8, 8)), []
    for v, k in zip(x, x / np.linalg.norm(x, axis=1, keepdims=True), strict=True):
        state /= 2  # exp(-softplus(0))
        state += np.outer(v - state @ k, k) / 2
        expected.append(state @ k / 8**0.5)
    assert_close(result(rule, y), np.array(expected))
    assert_close(result(ops.SigmoidGate(gate=on_x, x=on_x, y=y), y), silu(x))


def test_rope_and_attention(backend, result):
    qkv = activations(4, 48)
    on_device, positions = backend.upload(qkv), ids(backend, 0, 1, 2, 3)
    qk = on_device[:, :32]
    rope = ops.Rope(x=qk, y=qk, positions=positions, head_size=16, pairs="halves", base=100)
    heads = qkv[:, :32].reshape(4, 2, 2, 8)
    angles = np.arange(4)[:, None, None] * 100 ** (-np.arange(8) / 8)
    turned = (heads[:, :, 0] + 1j * heads[:, :, 1]) * np.exp(1j * angles)
    q, k = np.concatenate([turned.real, turned.imag], -1).transpose(1, 0, 2)
    assert_close(result(rope, qk), np.hstack([q, k]))

    y = backend.empty((4, 16))
    attention = ops.Attention(
        q=on_device[:, :16],
        k=on_device[:, 16:32],
        v=on_device[:, 32:],
        y=y,
        start=positions[:1],
        key_cache=backend.empty((8, 16), "float16"),
        value_cache=backend.empty((8, 16), "float16"),
        head_size=16,
    )
    scores = np.where(np.tri(4), q @ k.T / 4, -np.inf)
    assert_close(result(attention, y), softmax(scores) @ qkv[:, 32:], 3e-3)


def test_paged_attention_with_a_window(backend, result):
    q, k, v = activations(3, 5, 16)
    y = backend.empty((5, 16))
    attention = ops.PagedAttention(
        q=backend.upload(q),
        k=backend.upload(k),
        v=backend.upload(v),
        y=y,
        offsets=ids(backend, 0, 2, 5),
        lengths=ids(backend, 2, 3),
        pages=ids(backend, [1], [0]),
        key_cache=backend.empty((32, 16), "float16"),
        value_cache=backend.empty((32, 16), "float16"),
        head_size=16,
        window=2,
    )
    seen = np.eye(5) + np.diag([1, 0, 1, 1], -1)
    assert_close(result(attention, y), softmax(np.where(seen, q @ k.T / 4, -np.inf)) @ v, 3e-3)


def test_sampling_reads_each_setting(backend, result):
    row = np.array([1, 3, 2, 0], np.float32)
    settings = [
        ops.sample_settings(likeliest=0),
        ops.sample_settings(forced=3),
        ops.sample_settings(first_edit=1, edit_count=1),
        ops.sample_settings(mask=0),
        ops.sample_settings(temperature=9, top_k=1, seed=2**63, step=5),
        ops.sample_settings(temperature=9, top_p=0.01),
        ops.sample_settings(temperature=9, min_p=0.99),
    ]
    sample = ops.Sample(
        logits=backend.upload(np.tile(row, (7, 1))),
        settings=backend.upload(np.stack(settings)),
        edits=backend.upload(np.stack([ops.logit_edit(0, bias=9), ops.logit_edit(1, penalty=2)])),
        masks=ids(backend, [0b1001]),
        ids=backend.empty((7,), "int32"),
        scores=backend.empty((7, 1)),
    )
    assert result(sample, sample.ids).tolist() == [1, 3, 2, 0, 1, 1, 1]
    assert backend.download(sample.scores)[0, 0] == pytest.approx(np.log(softmax(row)[1]), 1e-5)


def test_moving_and_decoding(backend, stream, result):
    x, source = activations(2, 256), weights()
    a, b, back = backend.empty((2, 256)), backend.empty((2, 256), "float16"), np.empty_like(x)
    stream.run(ops.Upload(source=x, to=a))
    stream.run(ops.Download(source=a, to=back))
    assert np.array_equal(result(ops.Copy(source=a[::-1], to=b), b), x[::-1].astype(np.float16))
    assert np.array_equal(back, x)
    rows = ops.Dequantize(weights=backend.pack(source), y=a, rows=ids(backend, 7, 3))
    assert np.array_equal(result(rows, a), source.dequantize()[[7, 3]])
    ones, sums = backend.empty((256, 1)), backend.empty((2, 1))
    stream.run(ops.Fill(to=ones, value=1))
    expected = source.dequantize()[[7, 3]].sum(1, keepdims=True, dtype=float)
    assert_close(result(ops.Gemm(a=a, b=ones, c=sums), sums), expected)


def test_whole_layers_in_a_graph(backend, stream):
    up, down = weights("Q8_0", 64, 32, experts=4), weights("Q8_0", 32, 32, 2, experts=4)
    router = weights("F32", 4, 32, 3)

    def mlp(x, expert):
        g, u = np.split(up.dequantize()[expert] @ x.astype(float), 2)
        return down.dequantize()[expert] @ (silu(g) * u)

    x, y, shared = (backend.empty((3, 32)) for _ in range(3))
    stacks = ops.GatedMlp(up=backend.pack(up), down=backend.pack(down), x=x, y=y, **HIGH)
    layers = [
        ops.MixtureOfExperts(router=backend.pack(router), top=2, experts=stacks),
        dataclasses.replace(stacks, up=stacks.up.expert(0), down=stacks.down.expert(0), y=shared),
    ]
    for layer in layers:
        stream.reserve(layer)
    with stream.capture() as graph:
        for layer in layers:
            stream.run(layer)
    for seed in (1, 2):
        tokens = activations(3, 32, seed=seed)
        backend.copy(tokens, out=x)
        stream.replay(graph)
        stream.synchronize()
        for token, mixed, plain in zip(tokens, *map(backend.download, (y, shared)), strict=True):
            logits = router.dequantize() @ token
            best = np.argsort(-logits)[:2]
            assert_close(mixed, softmax(logits[best]) @ [mlp(token, each) for each in best])
            assert_close(plain, mlp(token, 0))


def test_events_order_streams_and_measure_time(backend, stream):
    other, x, y = backend.create_stream(), backend.empty((8,)), backend.empty((8,))
    start = stream.record(timed=True)
    stream.run(ops.Fill(to=x, value=2))
    filled = stream.record(timed=True)
    other.wait(filled)
    other.run(ops.Add(a=x, b=x, y=y))
    other.record().synchronize()
    assert backend.download(y).tolist() == [4] * 8
    assert filled.seconds_since(start) >= 0


def test_a_host_function_runs_in_order_and_its_exception_is_raised(backend, stream):
    pinned, seen = backend.empty((1,), "int32", pinned=True), []

    def look(array):
        seen.append(int(np.from_dlpack(array)[0]))
        if len(seen) == 2:
            raise KeyError("second")

    with stream.capture() as graph:
        stream.run(ops.Fill(to=pinned, value=7))
        stream.run(ops.HostFunction(function=look, views=[pinned]))
    assert seen == []
    stream.replay(graph)
    with pytest.raises(KeyError, match="second"):
        stream.replay(graph)
    stream.run(ops.HostFunction(function=look, views=[pinned]))
    assert seen == [7, 7, 7]


def test_a_capture_that_raises_gives_no_graph_and_leaves_the_stream_working(mock):
    stream, x = mock.create_stream(), mock.empty((4,))
    with pytest.raises(nybble.InvalidArgumentError, match="b is 1 x 2"), stream.capture() as graph:
        stream.run(ops.Add(a=x, b=x[:2], y=x))
    with pytest.raises(nybble.FailedPreconditionError, match="did not finish"):
        stream.replay(graph)
    stream.synchronize()


def test_bad_operations_name_their_cause(mock):
    stream, x, host = mock.create_stream(), mock.empty((2, 4)), np.zeros((2, 4), np.float32)
    for operation, error, cause in [
        (ops.Fill(to=host), ValueError, "to must be on mock:0"),
        (ops.Fill(to=x, value="1"), TypeError, "value has the wrong type"),
        (ops.Fill(to=None), TypeError, "to has the wrong type"),
        (ops.GatedActivation(gate=x, up=x, y=x, activation="swish"), ValueError, "swish"),
        (ops.Upload(source=host[:1], to=x), ValueError, "one shape"),
        (ops.Upload(source=host[:, ::2], to=x[:, ::2]), ValueError, "contiguous"),
        (ops.Download(source=x, to=x), ValueError, "to must be on the host"),
        (ops.ArgMax(x=x, ids=np.zeros(2, np.int64)), TypeError, "int64"),
        (ops.Normalization(x), TypeError, "not an operation"),
    ]:
        with pytest.raises(error, match=cause):
            stream.run(operation)


def test_a_read_only_array_is_read_but_never_written():
    stream, fixed = nybble.create_backend("cpu").create_stream(), np.ones(4, np.float32)
    fixed.flags.writeable = False
    y = np.empty_like(fixed)
    stream.run(ops.Add(a=fixed, b=fixed, y=y))
    assert y.tolist() == [2] * 4
    with pytest.raises(nybble.InvalidArgumentError, match="y is read-only"):
        stream.run(ops.Add(a=y, b=y, y=fixed))
