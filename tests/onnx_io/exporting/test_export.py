import collections

import numpy as np
import onnx
import pytest

import onnx_io
import singa_lite
from onnx_io import ExportError
from onnx_io.table import WRITERS
from singa_lite import Parameter, Tensor, autograd, layer, model, tensor
from tests.cases import all_cases
from tests.checks import assert_close, gradients_of, run_in_onnxruntime
from tests.onnx_models import initializers, op_types, random, shapes

CASES = [case for case in all_cases() if case.exports]
SEQUENCE = {"input": {1: "sequence"}}


def assert_runs_like(proto, function, *examples):
    onnx.checker.check_model(proto, full_check=True)
    for arrays in examples:
        assert_close(run_in_onnxruntime(proto, arrays), function(*map(Tensor, arrays)))


class Net(model.Model):
    def __init__(self):
        self.conv, self.norm = layer.Conv2d(4, 3), layer.BatchNorm2d()
        self.head = layer.Sequential(layer.Dropout(0.5), layer.Linear(5))

    def forward(self, x):
        h = autograd.relu(self.norm(self.conv(x)))
        return self.head(h.reshape((h.shape[0], -1)))


def test_every_public_operator_that_onnx_can_express_has_an_export():
    public = [x for x in vars(autograd).values() if isinstance(x, type)]
    operators = [x for x in public if issubclass(x, autograd.Operator)]
    abstract = [x for x in operators if x.forward is autograd.Operator.forward]
    missing = [
        x.__name__
        for x in operators
        if x not in abstract and not issubclass(x, autograd.Composite) and not WRITERS[x]
    ]
    assert len(operators) > 80
    assert sorted(missing) == ["Eig", "Eigh", "NextAfter", "SVD", "SingularValues"]


class TestFile:
    def test_reads_well(self):
        proto = onnx_io.to_onnx(Net(), [random(2, 3, 6, 6)])
        assert [node.name for node in proto.graph.node] == [
            "conv/Conv", "norm/BatchNormalization", "Relu", "Reshape", "head.1/Gemm",
        ]  # fmt: skip
        assert {"conv.W", "norm.running_var", "head.1.b"} <= initializers(proto).keys()
        assert shapes([*proto.graph.input, *proto.graph.output]) == {
            "input": ["batch", 3, 6, 6],
            "output": ["batch", 5],
        }
        assert (proto.opset_import[0].version, proto.ir_version) == (20, 9)

    @pytest.mark.parametrize("use_graph", [False, True])
    def test_is_in_inference_mode_and_changes_nothing(self, use_graph):
        net, x = Net(), random(2, 3, 6, 6)
        net.compile([x], is_train=True, use_graph=use_graph)
        before = {name: state.numpy() for name, state in net.get_states().items()}
        proto = onnx_io.to_onnx(net, [x])
        assert net.training and net.norm.training
        assert_close(list(net.get_states().values()), list(before.values()), tolerance=0)
        net.graph(False)
        assert_runs_like(proto, net.eval(), [x], [random(1, 3, 6, 6)], [random(7, 3, 6, 6)])

    def test_undoes_what_forward_writes_and_draws(self):
        class Counting(layer.Layer):
            def __init__(self):
                self.calls = tensor.zeros(())

            def forward(self, x):
                self.calls += 1
                self.last = x
                return x + autograd.RandomUniform(x.shape)()

        net = Counting()
        net(first := Tensor(random(1, 3)))
        singa_lite.seed(0)
        want = autograd.RandomUniform((3,))()
        singa_lite.seed(0)
        onnx_io.to_onnx(net, [random(2, 3)])
        assert net.calls.item() == 1 and net.last is first
        assert_close(autograd.RandomUniform((3,))(), want, tolerance=0)

    def test_stores_tied_weights_once_and_equal_ones_apart(self):
        class Tied(layer.Layer):
            def __init__(self):
                self.table = self.head = Parameter(random(7, 4))
                self.gain = Parameter(tensor.ones(4))
                self.shift = Parameter(self.gain)

            def forward(self, tokens):
                return (self.table[tokens] * self.gain + self.shift) @ self.head.T

        proto = onnx_io.to_onnx(Tied(), [np.array([[1, 2], [3, 4]])])
        assert list(initializers(proto)) == ["table", "gain", "shift"]

    def test_names_several_inputs_and_outputs(self):
        def function(a, b):
            total = a + b
            return total, a, total

        arrays = [random(2, 3), random(2, 3, seed=1)]
        proto = onnx_io.to_onnx(
            function, arrays, input_names=["Add", "b"], output_names=["x", "y", "z"]
        )
        assert list(shapes([*proto.graph.input, *proto.graph.output])) == ["Add", "b", *"xyz"]
        assert_runs_like(proto, function, arrays)

    def test_takes_names_from_keywords_and_dicts(self):
        def function(state, scale, x):
            return {"sum": state[0] + state[1], "scaled": x * scale}

        x = random(2, 3)
        proto = onnx_io.to_onnx(function, {"x": x, "scale": 2, "state": (x, x)})
        assert list(shapes(proto.graph.input)) == ["x", "state", "state_1"]
        assert list(shapes(proto.graph.output)) == ["sum", "scaled"]
        assert_close(run_in_onnxruntime(proto, [x, x, 2 * x]), [3 * x, 2 * x])

    def test_a_function_names_the_parameters_that_it_reaches(self):
        net = layer.Sequential(layer.Linear(3))
        proto = onnx_io.to_onnx(lambda x: autograd.softmax(net(x)), [random(2, 4)])
        assert list(initializers(proto)) == ["0.W", "0.b"]

    @pytest.mark.parametrize(
        "options, message",
        [
            ({"opset": 12}, "from 13"),
            ({"input_names": ["a", "b"]}, "2 names for 1 input"),
            ({"input_names": ["a"], "output_names": ["a"]}, "name of its own"),
            ({"dynamic_axes": {"x": [1]}}, "'x', but the file has only"),
            ({"dynamic_axes": {"input": [2]}}, "axis 2 of 'input'"),
        ],
    )
    def test_refuses_bad_options(self, options, message):
        with pytest.raises(ExportError, match=message):
            onnx_io.to_onnx(autograd.relu, [random(2, 3)], **options)


class TestOpsets:
    @pytest.mark.parametrize("case", CASES, ids=repr)
    def test_oldest_is_right_or_names_a_newer_one(self, case):
        try:
            proto = onnx_io.to_onnx(case.op, case.tensors(), opset=13, check=False)
        except ExportError as error:
            needed = int(str(error).rpartition("Pass opset=")[2].rstrip("."))
            proto = onnx_io.to_onnx(case.op, case.tensors(), opset=needed, check=False)
        assert_close(run_in_onnxruntime(proto, case.arrays()), case.expected())

    @pytest.mark.parametrize("opset", range(13, 25))
    def test_each_gives_the_same_results(self, opset):
        body = [layer.LayerNorm(), layer.GELU(), lambda x: x.max(1)]
        net, x = layer.Sequential(Net(), *body).eval(), random(2, 3, 6, 6)
        proto = onnx_io.to_onnx(net, [x], opset=opset)
        assert proto.opset_import[0].version == opset
        assert ("LayerNormalization" in op_types(proto)) == (opset >= 17)
        assert_runs_like(proto, net, [random(5, 3, 6, 6)])

    @pytest.mark.parametrize("opset", [13, 20, 22])
    @pytest.mark.parametrize("pool", [autograd.MaxPool, autograd.AveragePool])
    def test_ceil_mode_drops_a_window_that_starts_in_the_padding(self, pool, opset):
        op = pool((2, 2), ceil_mode=True, strides=(2, 2), pads=(1, 0, 1, 0))
        proto = onnx_io.to_onnx(op, [random(2, 1, 5, 5)], opset=opset)
        assert shapes(proto.graph.output) == {"output": ["batch", 1, 3, 3]}
        assert_runs_like(proto, op, [random(3, 1, 5, 5)])

    @pytest.mark.parametrize("opset", [13, 20])
    @pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
    def test_masks_and_integers_where_onnx_takes_only_wider_types(self, dtype, opset):
        def function(a, b):
            chosen = autograd.where(a < b, a, autograd.maximum(a, b))
            return chosen, autograd.relu(a), a.max(1), a.argmax(1), a @ b.T, a + b

        arrays = [(abs(random(3, 5, seed=seed)) > 0.7).astype(dtype) for seed in (0, 1)]
        assert_runs_like(onnx_io.to_onnx(function, arrays, opset=opset), function, arrays)

    def test_error_names_the_operator_and_the_opset(self):
        with pytest.raises(ExportError, match="BitwiseAnd needs opset 18"):
            onnx_io.to_onnx(lambda x: x & 3, [np.arange(4)], opset=13)


def causal_attention(x):
    positions = tensor.arange(x.shape[1])
    scores = x @ x.swapaxes(1, 2) * x.shape[-1] ** -0.5
    return autograd.softmax(autograd.where(positions[:, None] >= positions, scores, -1e9), -1) @ x


def heads(x):
    batch, length, width = x.shape
    return x.reshape(batch * length, 2, width // 2).swapaxes(1, 2).reshape(batch, length, width)


class TestDynamicAxes:
    @pytest.mark.parametrize(
        "function",
        [
            causal_attention,
            heads,
            lambda x: x.reshape((x.shape[0], -1)),
            lambda x: x.sum(1) * (1 / x.shape[1]) / x.shape[0] ** 0.5,
            lambda x: x[:, x.shape[1] // 2 :] + tensor.ones((x.shape[0], 1, 4)),
            lambda x: x + Tensor(random(9, 4))[: x.shape[1]],
            lambda x: x[:, -1] * x.size,
            lambda x: x[:, x.shape[1] >> 1] * (tensor.arange(4) == x.shape[1] % 4),
            lambda x: autograd.interpolate(x.swapaxes(1, 2), 2 * x.shape[1] + 1, mode="linear"),
        ],
    )
    @pytest.mark.parametrize("example", [(1, 1, 4), (3, 3, 4), (2, 9, 4)])
    def test_sizes_are_computed_in_the_file(self, function, example):
        proto = onnx_io.to_onnx(function, [random(*example)], dynamic_axes=SEQUENCE)
        assert shapes(proto.graph.input) == {"input": ["batch", "sequence", 4]}
        assert_runs_like(proto, function, [random(1, 1, 4)], [random(5, 7, 4)])

    def test_a_size_can_be_an_output(self):
        proto = onnx_io.to_onnx(lambda x: (x.size, None, x.ndim), [random(2, 3)])
        assert run_in_onnxruntime(proto, [random(5, 3)]) == [15, 2]

    def test_outputs_keep_the_names_of_axes(self):
        def function(x):
            return heads(x) + Tensor(random(9, 4))[: x.shape[1]]

        proto = onnx_io.to_onnx(function, [random(2, 3, 4)], dynamic_axes={0: {0: "n", 1: "time"}})
        assert shapes(proto.graph.output) == {"output": ["n", "time", 4]}

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: sum(x[:, t] for t in range(x.shape[1])),
            lambda x: x.sum(1) / int(x.shape[1]),
            lambda x: Tensor(np.tri(x.shape[1], dtype=np.float32)) @ x,
            lambda x: x if x.shape[1] <= 40 else x[:, -40:],
            lambda x: x * 2 if x.shape[1] == 1 else x,
            lambda x: x * 2 if 2 * x.shape[1] + 1 > 90 else x,
            lambda x: autograd.MaxPool((x.shape[1],))(x.swapaxes(1, 2)),
            lambda x: x[:, : min(x.shape[1], 12)],
        ],
    )
    def test_a_baked_size_is_refused_with_a_way_out(self, function):
        x = random(2, 5, 4)
        with pytest.raises(ExportError, match="'sequence' cannot be dynamic") as caught:
            onnx_io.to_onnx(function, [x], dynamic_axes=SEQUENCE)
        assert "dynamic_axes={'input': {1: None}}" in str(caught.value)
        proto = onnx_io.to_onnx(function, [x], dynamic_axes={"input": {1: None}})
        assert_runs_like(proto, function, [random(3, 5, 4)])

    def test_a_loop_over_the_batch_is_refused(self):
        def function(x):
            return autograd.stack([row * i for i, row in enumerate(x)])

        with pytest.raises(ExportError, match="'batch' cannot be dynamic"):
            onnx_io.to_onnx(function, [random(3, 4)])
        proto = onnx_io.to_onnx(function, [random(3, 4)], dynamic_axes=False)
        assert_runs_like(proto, function, [random(3, 4, seed=1)])

    def test_an_assertion_on_a_size_is_no_obstacle(self):
        def function(x):
            assert x.shape[1] <= 8
            return x * 2

        proto = onnx_io.to_onnx(function, [random(2, 8)], dynamic_axes=SEQUENCE)
        assert_runs_like(proto, function, [random(3, 2)])

    def test_an_axis_that_the_model_fixes_is_static_unless_asked_for(self):
        def function(x):
            return x.reshape(4, 6)

        assert shapes(onnx_io.to_onnx(function, [random(8, 3)]).graph.input) == {"input": [8, 3]}
        with pytest.raises(ExportError, match="the model itself fails"):
            onnx_io.to_onnx(function, [random(8, 3)], dynamic_axes={"input": [0]})

    def test_a_size_equal_to_the_batch_by_chance_stays_fixed(self):
        proto = onnx_io.to_onnx(autograd.matmul, [random(4, 4), random(4, 5)])
        assert shapes(proto.graph.input) == {"input_0": ["batch", 4], "input_1": [4, 5]}

    def test_branching_on_values_is_refused(self):
        def function(x):
            return x if x.sum() > -100 else -x

        with pytest.raises(ExportError, match=r"test_export.py:\d+.*autograd.where"):
            onnx_io.to_onnx(function, [random(2, 3)])
        assert op_types(onnx_io.to_onnx(function, [random(2, 3)], check=False)) == ["Identity"]


class TestGradients:
    @pytest.mark.parametrize(
        "case", [c for c in CASES if any(x.requires_grad for x in c.tensors())], ids=repr
    )
    def test_of_every_operator(self, case):
        function = gradients_of(case.op)
        proto = onnx_io.to_onnx(function, case.tensors(), dynamic_axes=False, check=False)
        assert_close(run_in_onnxruntime(proto, case.arrays()), function(*case.tensors()), 1e-4)

    @pytest.mark.parametrize("pad_mode", ["NOTSET", "SAME_UPPER"])
    def test_saliency_and_weight_gradients_at_any_image_size(self, pad_mode):
        net = layer.Sequential(
            layer.Conv2d(4, 3, stride=2, group=2, pad_mode=pad_mode),
            layer.BatchNorm2d(),
            autograd.tanh,
            layer.MaxPool2d(2, padding=1),
            layer.Conv2d(3, 2, padding=1, dilation=2),
            layer.AvgPool2d(2),
        ).eval()

        def gradients(x):
            x.requires_grad = True
            return autograd.grad((net(x) ** 2).sum(), [x, net[0].W, net[4].b])

        axes = {"input": {2: "height", 3: "width"}}
        proto = onnx_io.to_onnx(gradients, [random(1, 2, 12, 13)], dynamic_axes=axes)
        assert_runs_like(proto, gradients, [random(3, 2, 15, 10)], [random(1, 2, 9, 9)])

    def test_through_a_recurrent_layer_at_any_batch_size(self):
        net = layer.LSTM(3, batch_first=True)

        def saliency(x):
            x.requires_grad = True
            return autograd.grad(net(x)[0].sum(), x)

        assert_runs_like(onnx_io.to_onnx(saliency, [random(2, 4, 5)]), saliency, [random(3, 4, 5)])

    def test_forces_and_their_derivative(self):
        energy = layer.Sequential(layer.Linear(8), autograd.tanh, layer.Linear(1))

        def curvature(x):
            x.requires_grad = True
            (force,) = autograd.grad(-energy(x[:, 1:] - x[:, :-1]).mean(), x, create_graph=True)
            return force, autograd.grad((force**2).sum(), x)[0]

        proto = onnx_io.to_onnx(curvature, [random(2, 5, 3)], dynamic_axes=SEQUENCE)
        assert_runs_like(proto, curvature, [random(4, 2, 3)], [random(1, 8, 3)])


class Cube(autograd.Operator):
    def forward(self, x):
        return x**3


class TestUsersOperators:
    def test_a_composite_is_written_out(self):
        class Swish(autograd.Composite):
            def forward(self, x):
                return x * autograd.sigmoid(x)

        assert op_types(onnx_io.to_onnx(Swish(), [random(2, 3)])) == ["Sigmoid", "Mul"]

    def test_a_declared_form_is_used_and_checked(self):
        class Declared(Cube):
            exponent = 3

            def to_onnx(self, builder, x):
                return builder.node("Pow", x, builder.constant(np.float32(self.exponent)))

        assert_runs_like(onnx_io.to_onnx(Declared(), [random(2, 3)]), Cube(), [random(5, 3)])
        Declared.exponent = 2
        with pytest.raises(ExportError, match="does not match the model on the examples"):
            onnx_io.to_onnx(Declared(), [random(2, 3)])

    def test_a_node_of_a_private_domain(self):
        class Private(Cube):
            def to_onnx(self, builder, x):
                return builder.node("Cube", x, domain="org.example", exact=1)

        proto = onnx_io.to_onnx(lambda x: Private()(x) + 1, [random(2, 3)])
        domains = collections.Counter(node.domain for node in proto.graph.node)
        assert domains == {"org.example": 1, "": 1}
        assert {entry.domain for entry in proto.opset_import} == {"org.example", ""}

    def test_otherwise_the_error_names_it_if_an_output_needs_it(self):
        with pytest.raises(ExportError, match=r"Cube has no ONNX form.*to_onnx"):
            onnx_io.to_onnx(lambda x: Cube()(x) + 1, [random(2, 3)])
        assert op_types(onnx_io.to_onnx(lambda x: [Cube()(x), -x][1], [random(2, 3)])) == ["Neg"]


def test_len_in_a_reshape_keeps_the_batch_dynamic():
    proto = onnx_io.to_onnx(lambda x: x.reshape(-1, 4).reshape(len(x), -1), [random(2, 3, 4)])
    assert_close(run_in_onnxruntime(proto, [random(5, 3, 4)]), random(5, 3, 4).reshape(5, 12))


def test_a_model_that_takes_one_batch_size_says_that_its_file_does_too():
    net = layer.Linear(3)

    def of_pairs(x):
        return net(x.reshape(2, 12))

    with pytest.warns(UserWarning, match="'batch' cannot be dynamic.*dynamic_axes="):
        proto = onnx_io.to_onnx(of_pairs, [random(2, 3, 4)])
    assert shapes(proto.graph.input) == {"input": [2, 3, 4]}
