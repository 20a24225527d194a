"""The operators around a scikit-learn model."""

import numpy as np
import onnx
import pytest

import onnx_io
from singa_lite import jit
from tests.checks import assert_close, run_in_onnxruntime
from tests.onnx_nodes import fixed, floats, node

ROWS = np.concatenate([floats(3, 4), np.zeros((1, 4), np.float32), -abs(floats(1, 4))])
WITH_GAPS = np.where(ROWS > 0.5, np.nan, ROWS)


def ml(op_type, *inputs, **attributes):
    return node(f"ai.onnx.ml.{op_type}", *inputs, **attributes)


SAMPLES = [
    ml("Scaler", ROWS, offset=[1.0, 2, 3, 4], scale=[0.5, 2, 1, -1]),
    ml("Scaler", np.arange(6).reshape(2, 3), offset=[1.5], scale=[0.5]),
    *[ml("Normalizer", x, norm=norm) for norm in ("MAX", "L1", "L2") for x in (ROWS, ROWS[0])],
    ml("Binarizer", ROWS, threshold=0.2),
    ml("Imputer", WITH_GAPS, replaced_value_float=np.nan, imputed_value_floats=[1.0, 2, 3, 4]),
    ml("Imputer", np.eye(2, dtype=np.int64), replaced_value_int64=1, imputed_value_int64s=[7]),
    ml("ArrayFeatureExtractor", ROWS, fixed([3, 0])),
    ml("ArrayFeatureExtractor", np.array([7, 8, 9]), fixed([[2], [0]])),
    ml("FeatureVectorizer", ROWS, floats(5, 2), inputdimensions=[3, 4]),
]


@pytest.mark.parametrize("sample", SAMPLES, ids=repr)
def test_value_matches_onnxruntime(sample):
    got = onnx_io.backend.run_model(sample.model, sample.arrays)
    want = run_in_onnxruntime(sample.model, sample.arrays)
    assert got[0].dtype == want[0].dtype
    assert_close(got, want)


@pytest.mark.parametrize("labels", ["int64s = [7, 9]", 'strings = ["no", "yes"]'])
class TestZipMap:
    X = floats(40, 2)

    def classifier(self, labels):
        return onnx.parser.parse_model(f"""
            <ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3]>
            g (float[n, 2] x) => (int64[n] best, rows) <float[2, 2] w = {{1, 2, -1, 0.5}}> {{
                scores = MatMul (x, w)  best = ArgMax <axis = 1, keepdims = 0> (scores)
                odds = Sigmoid (scores)  p = ai.onnx.ml.Normalizer <norm = "L1"> (odds)
                rows = ai.onnx.ml.ZipMap <classlabels_{labels}> (p)
            }}""")

    def test_it_gives_a_dict_for_each_example(self, labels):
        proto = self.classifier(labels)
        _, want = run_in_onnxruntime(proto, [self.X])
        net = onnx_io.load(proto)
        compiled = jit(net)
        for run in net, *[compiled] * 3, lambda x: net.predict(x, batch_size=3):
            _, rows = run(self.X)
            assert list(rows) == [pytest.approx(row, abs=1e-6) for row in want]
            assert (len(rows), [*rows[:-1], rows[-1]]) == (40, list(rows))

    def test_its_probabilities_have_a_gradient(self, labels):
        net = onnx_io.load(self.classifier(labels))
        net(self.X)[1].probabilities[:, 0].sum().backward()
        odds = 1 / (1 + np.exp(-self.X @ [[1, 2], [-1, 0.5]]))
        slopes = odds[:, ::-1] * [1, -1] / odds.sum(1, keepdims=True) ** 2 * odds * (1 - odds)
        assert_close(net.get_params()["w"].grad, self.X.T @ slopes)
