"""Generated code against NumPy, on awkward sizes and at each vector width that CPUs have."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import singa_lite
from singa_lite import backend, dtypes
from singa_lite.backend import Span, Window, spec_of
from singa_lite.cpu.language import functions, target
from singa_lite.cpu.plan import Plan, exact_view
from singa_lite.cpu.runtime import compiler, launch
from singa_lite.cpu.runtime.launch import HostStep
from singa_lite.ir.trace import Trace
from singa_lite.ir.value import Graph
from tests import draws
from tests.checks import as_list, assert_close

SIZES = (1, 3, 17, 65)
rng = draws.generator()


@pytest.fixture(params=[(64, 32), (32, 16), (16, 32)], ids=["16 lanes", "8 lanes", "4 lanes"])
def every_width(request):
    vector_bytes, registers = request.param
    with target.targeting(replace(target.host(), vector_bytes=vector_bytes, registers=registers)):
        yield


def floats(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


def plan_of(function, arrays):
    trace = Trace()
    inputs = [trace.input(spec_of(x)) for x in arrays]
    outputs = [trace.lift(y) for y in as_list(function(*inputs))]
    return Plan(Graph(inputs, outputs, {}, [*trace.effects]), [exact_view(x) for x in arrays])


def natively(function, *arrays):
    plan = plan_of(function, arrays)
    assert not [step.label for step in plan.steps if isinstance(step, HostStep)]
    return plan.run(arrays)


def has_epilogue(each):
    variant = each.settings.get("variant")
    return bool(each.settings.get("epilogue") or getattr(variant, "epilogue", None))


def check(function, *arrays, tolerance=3e-6):
    """Against the same function in NumPy at double precision."""
    wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays]
    assert_close(natively(function, *arrays), as_list(function(*wide)), tolerance)


@pytest.mark.usefixtures("every_width")
class TestAtEveryWidth:
    def test_products_that_share_one_matrix(self):
        def steps(w, *xs):
            return [backend.matmul(x, w) for x in xs]

        for k, n in [*itertools.product(SIZES, repeat=2), (900, 200), (30, 128)]:
            xs = [floats(m, k) for m in (1, 4, 4, 21, 70)]
            for w in floats(k, n), floats(n, k).T:
                check(steps, w, *xs)

    @pytest.mark.parametrize("axis", [0, 1])
    def test_joining_parts_of_one_array(self, axis):
        def joined(x, other):
            spans = [(0, 2), (3, 5), (6, 8), (7, 9), (5, 7), (3, 5), (3, 5), (4, 4), (1, 4), (0, 3)]
            parts = [backend.slice(x, region=(Span(a, b - a), Span(0, 19))) for a, b in spans]
            parts = [*parts[:2], other, *parts]
            if axis:
                parts = [backend.transpose(part, axes=(1, 0)) for part in parts]
            return backend.concatenate(*parts, axis=axis)

        check(joined, floats(9, 19), floats(2, 19), tolerance=0)

    def test_loops_on_arrays_that_lie_across_each_other(self):
        def mixed(a, b):
            turned = backend.transpose(backend.matmul(b, b), axes=(0, 2, 1))
            return a * b - backend.sum(a * b, axes=(2,)), turned + a, backend.exp(a) + a

        for n in SIZES:
            check(mixed, floats(3, n, n).transpose(0, 2, 1), floats(3, n, n), tolerance=1e-5)

    def test_a_scatter_of_weighted_pixels(self):
        def spread(image, weights, indices, total):
            updates = backend.reshape(image, shape=(*image.shape, 1)) * weights
            return backend.scatter(total, indices, updates, axis=3, add=True)

        image, total = channels_last(floats(2, 17, 5, 9)), floats(2, 17, 5, 4)
        check(spread, image, floats(9, 2), rng.integers(4, size=(9, 2)), total)

    @pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.uint8])
    def test_running_totals_and_ranks(self, dtype):
        def scanned(x, axis):
            counts = {1, min(3, x.shape[axis]), x.shape[axis]}
            ranks = [
                backend.top_indices(x, axis=axis, count=count, largest=largest)
                for count, largest in itertools.product(counts, (True, False))
            ]
            return backend.cumsum(x, axis=axis), *ranks

        pool = [*SPECIAL, *floats(200)] if np.dtype(dtype).kind == "f" else range(0, 256, 7)
        for shape, axis in itertools.product([(3, 65, 17), (1, 5, 128)], range(3)):
            dense = rng.choice(pool, shape).astype(dtype)
            for x in dense, channels_last(dense), dense[:, ::-1]:
                with np.errstate(all="ignore"):
                    assert_close(natively(partial(scanned, axis=axis), x), scanned(x, axis), 0)

    def test_matrix_products(self):
        for m, k, n in [*itertools.product(SIZES, repeat=3), (1100, 5, 130), (7, 4000, 20)]:
            check(backend.matmul, floats(m, k), floats(k, n))

    def test_transposed_and_batched_products(self):
        for m, k, n in [(17, 65, 17), (65, 17, 3), (65, 900, 65)]:
            check(backend.matmul, floats(k, m).T, floats(n, k).T)
        check(backend.matmul, floats(2, 1, 17, 3), floats(3, 3, 65))
        check(backend.matmul, floats(17, 3, 65).transpose(1, 0, 2), floats(17, 65, 3).T)
        check(backend.matmul, floats(17, 65, dtype=np.float64), floats(65, 17, dtype=np.float64))

    @pytest.mark.parametrize(
        ("x", "filters", "groups", "window"),
        [
            ((3, 1, 17, 9), 17, 1, Window((5, 3), (1, 1), (1, 1), (0, 0, 0, 0))),
            ((1, 17, 9, 7), 65, 1, Window((3, 3), (2, 1), (1, 2), (1, 0, 2, 1))),
            ((3, 65, 3, 3), 3, 1, Window((1, 1), (2, 2), (1, 1), (0, 0, 0, 0))),
            ((3, 32, 65), 34, 2, Window((3,), (3,), (1,), (1, 1))),
            ((3, 17, 9, 8), 17, 17, Window((3, 3), (1, 1), (1, 1), (1, 1, 1, 1))),
            ((3, 17, 9, 8), 17, 17, Window((3, 3), (2, 2), (1, 1), (1, 1, 1, 1))),
            ((3, 17, 9, 8), 17, 17, Window((5, 3), (1, 1), (1, 2), (2, 2, 2, 2))),
            ((3, 17, 9, 8), 17, 17, Window((3, 2), (1, 1), (2, 1), (5, 0, 0, 1))),
            ((3, 65, 19), 65, 65, Window((4,), (1,), (1,), (3, 0))),
            ((1, 3, 5, 4, 3), 17, 1, Window((2, 3, 1), (1, 2, 1), (1, 1, 1), (1, 1, 0, 0, 1, 0))),
            ((3, 65, 17, 15), 65, 1, Window((3, 3), (1, 1), (1, 1), (1, 0, 3, 1))),
            ((1, 128, 16, 20), 48, 1, Window((3, 3), (1, 1), (1, 1), (1, 1, 1, 1))),
            ((17, 32, 18, 18), 32, 1, Window((3, 3), (1, 1), (1, 1), (0, 0, 0, 0))),
            ((1, 3, 67, 9), 17, 1, Window((5, 3), (2, 1), (2, 1), (1, 1, 1, 1))),
            ((2, 16, 65), 17, 1, Window((4,), (1,), (2,), (1, 5))),
            ((2, 3, 19), 5, 1, Window((4,), (2,), (1,), (1, 1))),
            ((2, 17, 19, 9), 2, 1, Window((5, 3), (1, 1), (2, 1), (3, 0, 4, 2))),
            ((9, 6, 33), 1, 1, Window((7,), (1,), (1,), (0, 1))),
            ((1, 16, 9, 5, 6), 3, 1, Window((3, 1, 2), (1, 1, 1), (1, 1, 1), (1, 0, 1, 1, 0, 0))),
            ((17, 3, 17, 17), 3, 1, Window((3, 3), (1, 1), (1, 1), (1, 1, 1, 1))),
            # These have few filters to a group and enough work to be made in runs of pixels.
            ((3, 8, 17, 16), 8, 1, Window((3, 3), (1, 1), (1, 1), (1, 1, 1, 1))),
            ((3, 68, 9, 11), 68, 17, Window((3, 3), (1, 1), (1, 1), (1, 1, 1, 1))),
            ((9, 3, 2001), 2, 1, Window((11,), (2,), (1,), (4, 0))),
            ((3, 6, 9, 17, 19), 6, 3, Window((2, 3, 5), (2, 1, 1), (1, 2, 1), (0, 1, 3, 1, 0, 2))),
            # Depthwise: several parts and blocks of channels, long rows, and very wide windows.
            ((3, 147, 15, 19), 147, 147, Window((3, 5), (1, 1), (1, 1), (1, 2, 1, 2))),
            ((2, 19, 601), 19, 19, Window((11,), (2,), (3,), (4, 9))),
            ((2, 16, 3, 90), 16, 16, Window((2, 41), (1, 3), (2, 1), (1, 0, 1, 5))),
            ((1, 2, 4, 5, 23), 2, 2, Window((2, 3, 2), (1, 2, 4), (1, 1, 1), (0,) * 6)),
        ],
    )
    def test_convolution_and_both_gradients(self, x, filters, groups, window):
        settings = {"window": window, "groups": groups}

        def all_three(x, w, y):
            return (
                backend.conv(x, w, **settings),
                backend.conv_transpose(y, w, size=x.shape[2:], **settings),
                backend.conv_weight_gradient(x, y, **settings),
            )

        w = floats(filters, x[1] // groups, *window.kernel)
        y = floats(x[0], filters, *window.output_size(x[2:]))
        check(all_three, floats(*x), w, y, tolerance=1e-5)
        check(all_three, *map(channels_last, (floats(*x), w, y)), tolerance=1e-5)

    def test_bias_activation_and_residual_ride_on_a_depthwise_convolution(self):
        window = Window((3, 3), (1, 1), (1, 1), (1,) * 4)

        def block(x, w, bias):
            return backend.maximum(backend.conv(x, w, window=window, groups=19) + bias + x, 0)

        arrays = channels_last(floats(2, 19, 5, 11)), floats(19, 1, 3, 3), floats(19, 1, 1)
        assert any(map(has_epilogue, plan_of(block, arrays).steps))
        check(block, *arrays)

    @pytest.mark.parametrize(("channels", "size"), [(17, 1), (17, 3), (65, 3), (900, 1)])
    def test_bias_activation_and_residual_ride_on_products(self, channels, size):
        window = Window((size, size), (1, 1), (1, 1), (size // 2,) * 4)

        def block(x, w, bias, m):
            y = backend.conv(x, w, window=window, groups=1)
            z = backend.matmul(backend.transpose(x, axes=(0, 2, 3, 1)), m)
            return backend.maximum(y + bias + x, 0), backend.tanh(z * 0.01), z, backend.less(z, 99)

        x, w = channels_last(floats(3, channels, 17, 15)), floats(channels, channels, size, size)
        arrays = x, w, floats(channels, 1, 1), floats(channels, 65)
        check(block, *arrays, tolerance=1e-5)
        assert sum(map(has_epilogue, plan_of(block, arrays).steps)) == 2

    def test_one_filter_plus_a_row_of_the_image(self):
        def shifted(x, w, row):
            return (
                backend.conv(x, w, window=Window((3, 1), (1, 1), (1, 1), (0,) * 4), groups=1) + row
            )

        check(shifted, floats(2, 1, 6, 5), floats(1, 1, 3, 1), floats(5))

    @pytest.mark.parametrize("channels", SIZES)
    def test_pooling(self, channels):
        for stride in 1, 3:
            window = Window((3, 2), (stride, stride), (1, 1), (0, 0, 0, 0))

            def pooled(x, window=window):
                patches = backend.unfold(x, window=window)
                folded = backend.fold(patches * 2, window=window, size=x.shape[2:])
                return backend.max(patches, axes=window.tap_axes), folded

            check(pooled, channels_last(floats(3, channels, 9, 7)))

    def test_fused_rows_and_columns(self):
        def normalized(x, scale, axes):
            e = backend.exp(x - backend.max(x, axes=axes))
            return e / backend.sum(e, axes=axes) * scale, backend.min(x * scale, axes=axes)

        for rows, columns in itertools.product(SIZES, repeat=2):
            for axes in (0,), (1,), (0, 1):
                check(
                    lambda *xs, a=axes: normalized(*xs, a), floats(rows, columns), floats(columns)
                )

    def test_long_reductions(self):
        for shape, axes in [
            ((100_003,), (0,)),
            ((3, 2000, 17), (0, 1)),
            ((700, 3, 700, 2), (0, 2)),
            ((3, 17, 20_000), (0, 2)),
            ((3, 5000), (0,)),
        ]:
            x = floats(*shape) + 1
            check(lambda x, a=axes: (backend.sum(x, axes=a), backend.max(x, axes=a)), x)

    def test_take_and_scatter(self):
        indices = np.array([[2, 0], [2, 1]])
        for width, axis in itertools.product(SIZES, (0, 1)):

            def both(x, indices, axis=axis):
                rows = backend.take(x, indices, axis=axis)
                return rows, backend.scatter(x, indices, rows * 2, axis=axis, add=True)

            check(both, floats(3, 3, width), indices)


SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-42, -1e-30, 1e30, 88.7, 89.5, -87.5, -103, 1, -1]
PRIMITIVES = {p.name: p for p in vars(backend).values() if isinstance(p, backend.Elementwise)}


@pytest.mark.parametrize("name", sorted(functions.ELEMENTWISE.keys() - {"where"}))
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.uint8, np.bool_])
def test_each_function_on_ordinary_and_special_values(name, dtype):
    primitive = PRIMITIVES[name]
    if np.issubdtype(dtype, np.floating):
        spread = rng.standard_normal(3000) * 10.0 ** rng.uniform(-3, 2, 3000)
        x = np.array([*SPECIAL, *spread], dtype)
    else:
        x = np.array([0, 1, -1, 7, 8, 31, 32, 127, -128, 2**31 - 1, -(2**31)]).astype(dtype)
    arrays = [x] if getattr(primitive.numpy, "nin", 1) == 1 else [x[:40, None], x[:40]]
    if not functions.implements(name, x.dtype):
        assert name == "power"
        return
    try:
        with np.errstate(all="ignore"):
            want = primitive(*arrays)
    except TypeError:
        with pytest.raises(TypeError):
            natively(primitive, *arrays)
        return
    (got,) = natively(primitive, *arrays)
    assert got.dtype == want.dtype
    precision = np.finfo(dtype) if got.dtype.kind == "f" else None
    tolerances = (4 * precision.eps, 2 * precision.smallest_subnormal) if precision else (0, 0)
    np.testing.assert_allclose(got, want, *tolerances)


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize(
    "name", ["expm1", "log1p", "sin", "cos", "tan", "arctan", "arcsin", "arccos", "power"]
)
def test_approximations_hold_over_all_of_float32(name):
    anything = rng.integers(1 << 32, size=200_000, dtype=np.uint32).view(np.float32)
    near_zeros_of_waves = np.float32(rng.integers(1 << 23, size=50_000) * (np.pi / 2))
    arrays = [np.concatenate([anything, near_zeros_of_waves, 3 * floats(200_000)])]
    if name == "power":
        exponents = floats(450_000) * np.float32(10 ** rng.uniform(-2, 2, 450_000))
        arrays.append(np.where(floats(450_000) > 0, exponents, np.rint(exponents)))
    with np.errstate(all="ignore"):
        want = PRIMITIVES[name](*[x.astype(np.float64) for x in arrays]).astype(np.float32)
    (got,) = natively(PRIMITIVES[name], *arrays)
    np.testing.assert_allclose(got, want, 3 * np.finfo(np.float32).eps, 3e-45)


def test_results_that_are_whole_numbers_are_exact():
    bases, exponents = np.arange(-15, 16, dtype=np.float32)[:, None], np.arange(7, dtype=np.float32)
    assert_close(natively(backend.power, bases, exponents), np.float64(bases) ** exponents, 0)
    assert natively(backend.cos, np.float32([0, np.pi]))[0].tolist() == [1, -1]


def test_an_enlarged_image_stays_channels_last():
    def doubled(x):
        twice = backend.broadcast_to(backend.reshape(x, shape=(*x.shape, 1)), shape=(*x.shape, 2))
        return backend.reshape(twice, shape=(2, 17, 3, 10))

    x = channels_last(floats(2, 17, 3, 5))
    (y,) = natively(doubled, x)
    assert y.strides[1] == y.itemsize
    assert_close(y, x.repeat(2, 3), 0)


def test_floats_fill_the_whole_range_of_uint64():
    (got,) = natively(lambda x: backend.cast(x, dtype=np.dtype("u8")), np.float32([3, 3 * 2**62]))
    assert got.tolist() == [3, 3 * 2**62]


def test_every_cast():
    kinds = [np.dtype(code) for code in ("?", "i1", "u1", "i4", "u4", "i8", "f4", "f8")]
    for source in kinds:
        x = np.array([0, 1, 2.7, 100, 0.4, 127]).astype(source)
        got = natively(lambda x: [backend.cast(x, dtype=dtype) for dtype in kinds], x)
        for y, dtype in zip(got, kinds):
            np.testing.assert_array_equal(y, x.astype(dtype), strict=True)


@pytest.mark.parametrize("half", [dtypes.float16, dtypes.bfloat16], ids=str)
def test_half_precision_rounds_as_numpy_does(half):
    every = np.arange(2**16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        wide = np.concatenate([every.astype(np.float32), floats(9999), np.float32(SPECIAL)])
        for x, dtype in (every, dtypes.float32), (wide, half), (wide * (1 + 2**-8), half):
            (got,) = natively(lambda x, dtype=dtype: backend.cast(x, dtype=dtype), x)
            np.testing.assert_array_equal(got.astype("d"), x.astype(dtype).astype("d"))

    def layer(x, w):
        product = backend.cast(backend.matmul(x, w), dtype=x.dtype)
        return backend.sum(backend.maximum(product, 0) * x, axes=(0,))

    x, w = (rng.integers(-1, 2, (17, 17)).astype(half) for _ in range(2))
    (got,) = natively(layer, x, w)
    assert got.dtype == half and got.tolist() == layer(x.astype("d"), w.astype("d")).tolist()


@pytest.mark.parametrize("dtype", [np.float32, dtypes.bfloat16], ids=str)
def test_a_host_step_reads_inputs_however_they_lie(dtype):
    def on_host(x):
        return backend.argmax(backend.slice(x, region=(Span(1, 2), Span(4, 4, -1))), axis=1)

    x = floats(6, 10).astype(dtype)
    for view in x, x.T, x[::2, 1:], x[::-1, ::-2], np.broadcast_to(x[0], x.shape):
        np.testing.assert_array_equal(plan_of(on_host, [view]).run([view])[0], on_host(view))


def test_an_index_out_of_range_never_reaches_memory():
    with pytest.raises(IndexError):
        natively(lambda x, i: backend.take(x, i, axis=0), floats(3, 17), np.array([1, 2**40]))


def mixed(x, w):
    y = backend.conv(x, w, window=Window((3, 3), (1, 1), (1, 1), (1, 1, 1, 1)), groups=1)
    rows = backend.reshape(backend.erf(y), shape=(y.size // 24, 24))
    return backend.matmul(backend.transpose(rows, axes=(1, 0)), rows), backend.sum(
        y, axes=(0, 2, 3)
    )


def test_results_do_not_depend_on_the_number_of_threads():
    arrays, before = (floats(8, 32, 24, 24), floats(32, 32, 3, 3)), singa_lite.get_num_threads()
    results = []
    for threads in 1, 2, 7, 24, before:
        singa_lite.set_num_threads(threads)
        results.append([y.tobytes() for y in natively(mixed, *arrays)])
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize(
    "other",
    [
        target.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", 16, 32),
        target.Target("x86_64-unknown-linux-gnu", "haswell", "", 32, 16),
    ],
    ids=["AArch64", "AVX2"],
)
def test_kernels_compile_for_other_cpus(other):
    sized = replace(target.host(), vector_bytes=other.vector_bytes, registers=other.registers)
    with target.targeting(sized):
        launches = plan_of(mixed, (floats(8, 32, 24, 24), floats(32, 32, 3, 3))).steps
    machine = {"a": 183, "x": 62}[other.triple[0]]  # ELF's numbers for the two architectures.
    for each in launches:
        assert compiler.object_code(launch.generate(each, other))[18] == machine


def test_two_pythons_share_no_cached_code(monkeypatch, tmp_path):
    monkeypatch.setenv("SINGA_LITE_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "_generator_digest", compiler._generator_digest.__wrapped__)
    found = []
    for version, code in ("3.13", b"first"), ("3.14", b"second"), ("3.13", b"third"):
        monkeypatch.setattr(compiler.sys, "version", version)
        found.append(compiler._cached("key", lambda code=code: code))
    assert found == [b"first", b"second", b"first"]
