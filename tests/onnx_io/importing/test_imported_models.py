import copy
import pickle

import numpy as np
import pytest
from onnx import helper, numpy_helper

import onnx_io
from onnx_io import ModelError
from singa_lite import Tensor, autograd, layer, model, opt
from tests.checks import assert_close, run_in_onnxruntime
from tests.onnx_models import initializers, op_types, parse, random, shapes, trained

F = np.float32
ONES, ZEROS = np.ones(4, F), np.zeros(4, F)
GRID = np.arange(48, dtype=F).reshape(4, 1, 3, 4) + 0.5
ROWS = "(float[n, 3, 4] x) => (float[n, ?, ?] y)"


def attention():
    return parse(
        """(float[n, 3, 4] x) => (float[n, 3, 4] y) {
            mean = ReduceMean<axes = [-1]>(x)  centred = Sub(x, mean)  square = Pow(centred, two)
            variance = ReduceMean<axes = [-1]>(square)  safe = Add(variance, tiny)
            deviation = Sqrt(safe)  unit = Div(centred, deviation)  h = Mul(unit, gain)
            q = MatMul(h, wq)  k = MatMul(h, wk)  kt = Transpose<perm = [0, 2, 1]>(k)
            raw = MatMul(q, kt)  scaled = Mul(raw, half)  scores = Add(scaled, future)
            p = Softmax(scores)  y = MatMul(p, h)
        }""",
        two=F(2),
        tiny=F(1e-5),
        half=np.array([0.5], F),
        gain=(4,),
        future=np.triu(np.full((3, 3), -1e4, F), 1),
        wq=(4, 4),
        wk=(4, 4),
    )


def normalised():
    return parse(
        """(float[n, 4] x) => (float[n, 4] y) {
            h = BatchNormalization<momentum = 0.8>(x, scale, shift, mean, variance)
            y = Dropout(h, ratio)
        }""",
        scale=(4,),
        shift=(4,),
        mean=(4,),
        variance=ONES * 2,
        ratio=F(0.5),
    )


def assert_gradients_match_onnxruntime(net, *inputs):
    """Central differences of the saved file, along a random direction in each parameter."""
    gradients = autograd.grad(net(*inputs).sum(), list(net.get_params().values()))
    for (name, parameter), gradient in zip(net.get_params().items(), gradients):
        start, direction, totals = parameter.numpy(), random(*parameter.shape, seed=9), []
        for step in 2e-3, -2e-3, 0:
            net.set_params({name: start + step * direction})
            totals.append(run_in_onnxruntime(onnx_io.to_onnx(net), inputs)[0].sum(dtype=float))
        slope = (totals[0] - totals[1]) / 4e-3
        assert (gradient.numpy() * direction).sum() == pytest.approx(slope, rel=2e-2, abs=2e-2)


class TestWhichWeightsTrain:
    def test_not_epsilons_exponents_scales_or_masks(self):
        net = onnx_io.load(attention())
        assert list(net.get_params()) == ["gain", "wq", "wk"]
        assert_gradients_match_onnxruntime(net, random(2, 3, 4))

    @pytest.mark.parametrize(
        "body, stored",
        [
            ("h = MatMul(x, w)  y = Add(b, h)", {"w": (4, 5), "b": (5,)}),
            ("h = MatMul(x, w)  y = Add(h, b)", {"w": (4, 1), "b": np.zeros(1, F)}),
            ("t = Transpose(w)  y = MatMul(x, t)", {"w": (5, 4)}),
            ("a, b = Split(w)  h = MatMul(x, a)  y = MatMul(h, b)", {"w": (8, 4)}),
            ("h = Mul(x, g)  y = Add(h, b)", {"g": ONES, "b": ZEROS}),
            ("y = Add(x, positions)", {"positions": (1, 3, 4)}),
            ("e = Exp(rate)  y = Mul(x, e)", {"rate": (4,)}),
            ("y = PRelu(x, slope)", {"slope": np.array([0.25], F)}),
            ("y = LayerNormalization(x, g, b)", {"g": ONES, "b": ZEROS}),
            ("y = Conv(x, w, b)", {"w": (2, 3, 2), "b": (2,)}),
            ("c = Cast<to = 1>(w)  y = MatMul(x, c)", {"w": random(4, 4).astype(np.float64)}),
        ],
    )
    def test_weights(self, body, stored):
        net = onnx_io.load(parse(f"{ROWS} {{ {body} }}", **stored))
        assert list(net.get_params()) == list(stored)
        assert_gradients_match_onnxruntime(net, random(2, 3, 4))

    @pytest.mark.parametrize(
        "body, stored",
        [
            ("y = Mul(x, a)", {"a": np.tri(3, 4, dtype=F)}),
            ("y = Add(x, a)", {"a": np.triu(np.full((3, 4), -np.inf, F), 1)}),
            ("h = Add(x, a)  y = Softmax(h)", {"a": np.zeros((3, 4), F)}),
            ("y = Mul(x, a)", {"a": ONES / 8}),
            ("y = Mul(x, a)", {"a": 2 ** -F([0.5, 1, 1.5, 2])}),
            ("h = Sub(x, a)  y = Div(h, b)", {"a": (3, 1), "b": (3, 1)}),
            ("y = Mul(x, a)", {"a": np.cos(np.arange(3)[:, None] / [1, 4, 16, 64]).astype(F)}),
            ("h = Add(x, a)  y = ReduceSum<keepdims = 0>(h, b)", {"a": GRID, "b": [0]}),
            ("t = MatMul(x, a)  s = Sin(t)  c = Cos(t)  y = Mul(s, c)", {"a": (4, 1)}),
            ("y = Clip(x, a, b)", {"a": F(0), "b": F(6)}),
            ('y = Resize(x, "", a)', {"a": np.array([1, 1.5, 2], F)}),
            ("s = Cast<to = 7>(a)  y = Reshape(x, s)", {"a": np.array([0, 4, 3], F)}),
            (
                'f = Concat<axis = 0>(a, b)  y = Resize(x, "", f)',
                {"a": np.ones(1, F), "b": np.array([2, 3], F)},
            ),
        ],
    )
    def test_constants(self, body, stored):
        proto, x = parse(f"{ROWS} {{ {body} }}", **stored), random(2, 3, 4)
        net = onnx_io.load(proto)
        assert not net.get_params()
        assert_close(net(x), run_in_onnxruntime(proto, [x]))

    def test_not_the_scale_that_pytorch_makes_up_for_a_norm_without_one(self):
        name = "/norm/Constant_output_0"
        proto = parse(f'{ROWS} {{ y = LayerNormalization(x, "{name}") }}', **{name: ONES})
        assert not onnx_io.load(proto).get_params()

    def test_a_slice_of_a_table(self):
        stored = {"table": (9, 4), "start": [0], "end": [3]}
        net = onnx_io.load(
            parse(f"{ROWS} {{ p = Slice(table, start, end) y = Add(x, p) }}", **stored)
        )
        assert list(net.get_params()) == ["table"]
        assert_gradients_match_onnxruntime(net, random(2, 3, 4))

    def test_in_constant_nodes(self):
        proto = parse(
            f"{ROWS} {{ h = MatMul(x, w) b = Constant<value_floats = [0.5, 2.5]>() y = Add(h, b) }}"
        )
        weight = helper.make_node(
            "Constant", [], ["w"], value=numpy_helper.from_array(random(4, 2))
        )
        proto.graph.node.insert(0, weight)
        net = onnx_io.load(proto)
        assert list(net.get_params()) == ["w", "b"]
        assert_gradients_match_onnxruntime(net, random(2, 3, 4))
        assert op_types(onnx_io.to_onnx(net)) == op_types(proto)

    def test_in_branches_that_use_one_name_for_two_weights(self):
        branch = "() => (float[n, 2] z) <float[2, 2] w = {{{}}}> {{ z = MatMul(h, w) }}".format
        proto = parse(
            f"""(float[n, 2] x, bool flag) => (float[n, 2] y) {{
                h = MatMul(x, outer)
                y = If<then_branch = a {branch("1, 2, 3, 4")},
                       else_branch = b {branch("5, 6, 7, 9")}>(flag)
            }}""",
            outer=(2, 2),
        )
        net, x = onnx_io.load(proto), random(3, 2)
        assert len(net.get_params()) == 3
        trained(net, x, np.array(False))
        values = [p.numpy().ravel().tolist() for p in net.get_params().values()]
        assert [1, 2, 3, 4] in values and [5, 6, 7, 9] not in values
        for flag in map(np.array, (True, False)):
            assert_close(run_in_onnxruntime(onnx_io.to_onnx(net), [x, flag]), net(x, flag))

    def test_passed_to_a_local_function(self):
        proto = parse(
            f"""{ROWS} {{ y = local.Power(x, w, p) }}
            <domain: "local", opset_import: ["": 17]>
            Power (a, b, c) => (d) {{ e = Abs(a)  f = Pow(e, c)  d = MatMul(f, b) }}""",
            domains='"local": 1',
            w=np.eye(4, dtype=F),
            p=np.array([1, 2, 3, 2], F),
        )
        net = onnx_io.load(proto)
        assert list(net.get_params()) == ["w"]
        assert_gradients_match_onnxruntime(net, random(2, 3, 4))

    def test_a_tied_weight_stays_one_parameter(self):
        text = """(int64[n, 3] tokens) => (float[n, 3, 7] y) {
            e = Gather(table, tokens)  h = Tanh(e)  same = Identity(table)  head = Transpose(same)
            y = MatMul(h, head)
        }"""
        net = onnx_io.load(parse(text, table=(7, 4)))
        assert list(net.get_params()) == ["table"]
        assert_gradients_match_onnxruntime(net, np.array([[0, 6, 6], [2, 1, 0]]))

    def test_aliases_of_a_constant_filled_tensor_are_separate(self):
        text = """(float[n, 4] x) => (float[n, 4] y) {
            g2 = Identity(g)  variance = Identity(g2)  b2 = Identity(b)
            h = LayerNormalization(x, g, b)  y = BatchNormalization(h, g2, b2, b, variance)
        }"""
        net, x = onnx_io.load(parse(text, g=ONES, b=ZEROS)), random(5, 4)
        assert set(net.get_params()) == {"g", "b", "g2", "b2"}
        assert len(net.get_states()) == 6
        saved = onnx_io.to_onnx(trained(net, x, lr=0.5))
        assert not np.allclose(initializers(saved)["g"], initializers(saved)["g2"])
        assert_close(run_in_onnxruntime(saved, [x]), net(x))

    def test_initializers_listed_as_inputs_are_not_asked_for(self):
        text = "(float[5, 4] w, float[3, 4] x) => (float[3, 5] y) { y = Gemm<transB = 1>(x, w) }"
        net, x = onnx_io.load(parse(text, w=(5, 4))), random(3, 4)
        assert (net.input_names, list(net.get_params())) == (["x"], ["w"])
        assert_close(net(x, w=np.ones((5, 4))), x @ np.ones((4, 5)))

    def test_users_override_either_way(self):
        net = onnx_io.load(attention(), trainable="half", frozen=["w*"])
        before = initializers(attention())
        after = initializers(onnx_io.to_onnx(trained(net, random(2, 3, 4))))
        assert {n for n in before if not np.array_equal(before[n], after[n])} == {"half", "gain"}
        with pytest.raises(ModelError, match=r"'wz\*' matches no"):
            onnx_io.load(attention(), frozen="wz*")

    def test_an_adapter_trains_and_is_saved_merged(self):
        class Shifted(layer.Layer):
            def initialize(self, weight):
                self.shift = Tensor(np.zeros(weight.shape, F), requires_grad=True)

            def forward(self, weight):
                return weight + self.shift

        net, x = onnx_io.load(attention(), frozen="*"), random(2, 3, 4)
        assert list(net.matmul_weights()) == ["wq", "wk"]
        net.adapters["wq"] = Shifted()
        trained(net, x, lr=1)
        assert net.get_params()["adapters.wq.shift"].numpy().any()
        for proto, name in (
            (onnx_io.to_onnx(net), "wq"),
            (onnx_io.to_onnx(layer.Sequential(net), [x]), "0.wq"),
        ):
            assert op_types(proto) == op_types(attention()) and name in initializers(proto)
            assert_close(run_in_onnxruntime(proto, [x]), net(x))


class TestModes:
    def test_train_and_eval_switch_batch_norm_and_dropout(self):
        net, x = onnx_io.load(normalised()), random(50, 4)
        assert list(net.get_params()) == ["scale", "shift"]
        assert_close(net(x), run_in_onnxruntime(normalised(), [x]))
        assert 0.3 < (net.train()(x).numpy() == 0).mean() < 0.7
        mean = 0.8 * initializers(normalised())["mean"] + 0.2 * x.mean(0)
        assert_close(initializers(onnx_io.to_onnx(net))["mean"], mean)

    def test_batch_norm_can_stay_frozen_while_dropout_runs(self):
        net, x = onnx_io.load(normalised()), random(50, 4)
        want = net(x).numpy()
        got = net.freeze_batch_norm().train()(x).numpy()
        assert (got == 0).any()
        assert_close(got, np.where(got == 0, 0, 2 * want))
        assert_close(net.get_states()["mean"], initializers(normalised())["mean"], tolerance=0)

    def test_graph_mode_trains_as_eager_mode_does(self):
        text = """(float[n, 3, 4] x) => (float[n, 2] y) {
            h = BatchNormalization(x, scale, shift, mean, variance)
            shape = Shape(h)  rows = Gather(shape, first)  target = Concat<axis = 0>(rows, rest)
            flat = Reshape(h, target)  y = MatMul(flat, w)
        }"""
        stored = {"scale": (3,), "shift": (3,), "mean": (3,), "variance": np.ones(3, F)}
        proto = parse(text, first=[0], rest=[-1], w=(12, 2), **stored)

        class Tuned(model.Model):
            def __init__(self):
                self.file = onnx_io.load(proto)
                self.set_optimizer(opt.SGD(0.01))

            def forward(self, x):
                return self.file(x)

            def train_one_batch(self, x):
                self.optimizer((self.forward(x) ** 2).mean())

        states = []
        for use_graph in False, True:
            net = Tuned()
            net.compile([random(5, 3, 4)], use_graph=use_graph)
            for seed in range(4):
                net(random(5, 3, 4, seed=seed))
            states.append(list(net.get_states().values()))
        assert_close(*states)

    @pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
    def test_a_copy_trains_on_its_own(self, clone):
        net, x = onnx_io.load(attention()), random(2, 3, 4)
        want, other = net(x), clone(net)
        assert_close(other(x), want)
        assert not np.allclose(trained(other, x)(x), want)
        assert_close(net(x), want)


class TestInnerValues:
    def test_are_read_by_name_with_gradients(self):
        net, x = onnx_io.load(attention()), random(2, 3, 4)
        values = net.inner_values(["h", "q"], x)
        assert_close(values["q"], values["h"].numpy() @ net.get_params()["wq"].numpy())
        assert autograd.grad(values["q"].sum(), net.get_params()["gain"])[0].numpy().any()

    def test_a_cut_drops_what_follows(self):
        net, x = onnx_io.load(attention(), outputs=["q", "unit"]), random(2, 3, 4)
        assert list(net.get_params()) == ["gain", "wq"]
        assert_close(
            net(x), list(onnx_io.load(attention()).inner_values(["q", "unit"], x).values())
        )

    def test_a_cut_may_drop_unknown_operators_and_inputs(self):
        text = """(float[n] label, float[n] x) => (float[n] y) {
            h = Relu(x)  y = org.example.Loss(h, label)
        }"""
        net, x = onnx_io.load(parse(text, domains='"org.example": 1'), outputs="h"), random(3)
        assert_close([net(x), net(x=x), net(-x, x)], [x.clip(0)] * 3)

    def test_a_wrong_name_gets_suggestions(self):
        with pytest.raises(ModelError, match=r"no value 'score'.*'scores'"):
            onnx_io.load(attention(), outputs=["score"])


class TestBatchOne:
    STORED = {"w": (2, 1, 3, 3), "b": (2,), "column": [1, 2, 1, 1], "flat": [1, 8], "head": (8, 3)}  # noqa: RUF012
    START = "a = Conv(x, w)  bias = Reshape(b, column)  h = Add(a, bias)  f = Reshape(h, flat)"

    @pytest.mark.parametrize(
        "rest, opset, loops",
        [
            ("y = MatMul(f, head)", 13, False),
            (
                "t = Reshape(f, rows)  r = Relu(t)  g = Reshape(r, flat)  y = MatMul(g, head)",
                7,
                False,
            ),
            ("j = Concat<axis = 1>(token, f)  g = MatMul(j, down)  y = MatMul(g, head)", 13, False),
            ('r = Resize(h, "", "", size)  g = Flatten(r)  y = MatMul(g, head)', 13, False),
            ("m = ReduceMean(f)  g = Sub(f, m)  y = MatMul(g, head)", 8, True),
            ("g = MatMul(f, head)  y = Softmax<axis = 0>(g)", 13, True),
            ("g = MatMul(f, head)  y = Squeeze(g)", 13, False),
        ],
    )
    def test_gives_what_the_samples_give(self, rest, opset, loops):
        shape = "3" if "Squeeze" in rest else "1, 3"
        text = f"(float[1, 1, 4, 4] x) => (float[{shape}] y) {{ {self.START}  {rest} }}"
        more = {"rows": [1, -1, 2], "token": (1, 2), "down": (10, 8), "size": [1, 2, 1, 4]}
        proto = parse(text, opset, **self.STORED, **more)
        net, x = onnx_io.load(proto), random(5, 1, 4, 4)
        want = np.vstack([run_in_onnxruntime(proto, [x[i : i + 1]])[0] for i in range(5)])
        assert_close(net(x), want)
        assert_close(net(x[:2]), want[:2])

        head = net.get_params()["head"]
        apart = sum(autograd.grad((net(x[i : i + 1]) ** 2).sum(), head)[0] for i in range(5))
        assert_close(autograd.grad((net(x) ** 2).sum(), head), apart)

        assert op_types(onnx_io.to_onnx(net)) == op_types(proto)
        batched = onnx_io.to_onnx(net, [x])
        assert ("Loop" in op_types(batched)) == loops
        assert_close(run_in_onnxruntime(batched, [x[:4]]), want[:4])

        net.graph()
        with autograd.no_grad():
            assert_close([net(x) for _ in range(3)], [want] * 3)

    def test_the_batch_is_followed_through_attention_heads(self):
        text = """(float[1, 5, 6] x) => (float[1, 5, 6] y) {
            t = Transpose<perm = [1, 0, 2]>(x)  h = Reshape(t, heads)
            q = Transpose<perm = [1, 0, 2]>(h)  k = Transpose<perm = [1, 2, 0]>(h)
            s = MatMul(q, k)  a = MatMul(s, q)  u = Transpose<perm = [1, 0, 2]>(a)
            r = Reshape(u, rows)  p = Gemm(r, w)  v = Reshape(p, steps)
            y = Transpose<perm = [1, 0, 2]>(v)
        }"""
        proto = parse(text, heads=[5, 2, 3], rows=[5, 6], steps=[5, 1, 6], w=(6, 6))
        x = random(4, 5, 6)
        batched = onnx_io.to_onnx(onnx_io.load(proto), [x])
        assert "Loop" not in op_types(batched)
        want = np.vstack([run_in_onnxruntime(proto, [sample[None]])[0] for sample in x])
        assert_close(run_in_onnxruntime(batched, [x]), want)

    def test_a_recurrent_state_is_repeated_and_keeps_its_batch_axis(self):
        text = """(float[1, 5, 3] x) => (float[2, 1, 4] h) {
            t = Transpose<perm = [1, 0, 2]>(x)
            ys, h = GRU<hidden_size = 4, direction = "bidirectional">(t, w, r, "", "", start)
        }"""
        proto, x = parse(text, w=(2, 12, 3), r=(2, 12, 4), start=(2, 1, 4)), random(4, 5, 3)
        batched = onnx_io.to_onnx(onnx_io.load(proto), [x])
        assert shapes(batched.graph.output) == {"h": [2, "batch", 4]}
        want = np.hstack([run_in_onnxruntime(proto, [sample[None]])[0] for sample in x])
        assert_close(run_in_onnxruntime(batched, [x]), want)

    def test_a_loop_over_onnxruntimes_own_operators_saves_with_a_head(self):
        text = """(float[1, 4] x) => (float[1, 4] y) {
            m = ReduceMean(x)  c = Sub(x, m)  n = SimplifiedLayerNormalization(c, w)
            y = com.microsoft.Gelu(n)
        }"""
        backbone = onnx_io.load(parse(text, domains='"com.microsoft": 1', w=(4,)))
        net, x = layer.Sequential(backbone, layer.Linear(2)), random(5, 4)
        assert_close(run_in_onnxruntime(onnx_io.to_onnx(net, [x[:2]]), [x]), net(x))

    def test_a_head_of_zeros_cannot_confirm_a_rewrite(self):
        rest = "m = ReduceMean(f)  g = Sub(f, m)  y = MatMul(g, head)"
        text = f"(float[1, 1, 4, 4] x) => (float[1, 3] y) {{ {self.START}  {rest} }}"
        net = onnx_io.load(parse(text, **self.STORED | {"head": np.zeros((8, 3), F)}))
        x = random(3, 1, 4, 4)
        trained(net, x)
        assert_close(net(x), np.vstack([net(x[i : i + 1]) for i in range(3)]))

    def test_an_input_without_a_batch_is_shared(self):
        text = "(float[1, 4] x, float[1, 4] shift) => (float[1, 4] y) { y = Add(x, shift) }"
        net = onnx_io.load(parse(text))
        assert_close(net(random(3, 4), random(1, 4)), random(3, 4) + random(1, 4))
        with pytest.raises(ModelError, match="one batch size"):
            net(random(3, 4), random(2, 4))


class TestWhatPyTorchLeavesBehind:
    ONES, ZEROS = np.ones(2, F), np.zeros(2, F)

    def parameters(self, body, **stored):
        proto = parse(f"(float[n, 2, 3, 3] x) => (float[] y) {{ {body} }}", **stored)
        proto.producer_name = "pytorch"
        return list(onnx_io.load(proto).get_params())

    def test_a_norm_without_a_scale_gains_none(self):
        body = "h = InstanceNormalization(x, val_1, val_2)  y = MatMul(h, val_3)"
        stored = {"val_1": self.ONES, "val_2": self.ZEROS, "val_3": np.zeros((3, 3), F)}
        assert self.parameters(body, **stored) == ["val_3"]

    def test_anchor_sizes_do_not_train(self):
        anchors = np.broadcast_to(F([10.3, 16.7]).reshape(2, 1, 1), (2, 3, 3))
        body = "h = MatMul(x, w)  y = Mul(h, anchors)"
        assert self.parameters(body, w=(3, 3), anchors=anchors) == ["w"]

    def test_the_slices_of_an_untrained_bias_are_one_parameter(self):
        body = """p = Slice(b, i, j)  q = Slice(b, j, k)  m = MatMul(x, w)  h = Add(m, p)
            n = MatMul(h, w)  y = Add(n, q)"""
        stored = {"w": (3, 3), "b": np.zeros(6, F), "i": [0], "j": [3], "k": [6]}
        assert self.parameters(body, **stored) == ["w", "b"]

    @pytest.mark.parametrize("second, want", [("norm_1", ["g"]), ("other", ["g", "g_1"])])
    def test_a_module_that_is_called_twice_keeps_one_parameter(self, second, want):
        body = f"""["/norm/Op"] h = LayerNormalization(x, g)
            ["/{second}/Op"] y = LayerNormalization(h, g)"""
        assert self.parameters(body, g=np.ones(3, F)) == want


def test_tensorflows_input_scaling_is_fixed_and_its_untrained_shift_trains():
    text = """(float[n, 3] x) => (float[n, 3] y) {
        c = Sub(x, centre)  s = Mul(c, reciprocal)  m = MatMul(s, w)  y = Sub(shift, m)
    }"""
    proto = parse(text, centre=(3,), reciprocal=(3,), w=(3, 3), shift=np.zeros(3, F))
    assert list(onnx_io.load(proto).get_params()) == ["w", "shift"]
