"""The quantized files that the benchmarks run.

They are cached. `python -m benchmarks.quantized_files` makes them ahead of time.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import platformdirs

import singa_lite
from benchmarks.from_transformers import MINILM_ONNX
from singa_lite import layer, models

MLP_WIDTH = 2048
_CACHE = platformdirs.user_cache_path("singa_lite_benchmarks")


def _cached(name: str, write: Callable[[Path], None]) -> Path:
    if not (path := _CACHE / name).exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
            write(draft := Path(folder, name))
            draft.replace(path)
    return path


def minilm_int8() -> Path:
    """As published, with activations that are quantized by their own range."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(MINILM_ONNX, "onnx/model_quantized.onnx"))


def resnet50_int8() -> Path:
    """As onnxruntime's quantizer makes it: static, in QDQ form, with weights by channel."""

    def write(path: Path) -> None:
        from onnxruntime import quantization

        import onnx_io

        class Images(quantization.CalibrationDataReader):
            def get_next(self) -> dict[str, np.ndarray] | None:
                return next(feeds, None)

        singa_lite.seed(0)
        images = np.random.default_rng(0).standard_normal((2, 3, 224, 224), np.float32)
        feeds = iter([{"input": images}])
        onnx_io.save(models.resnet50(1000).eval(), path, [images], check=False)
        quantization.quant_pre_process(path, path, skip_symbolic_shape=True)  # Folds BatchNorm.
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            path, path, Images(), per_channel=True, activation_type=unsigned
        )

    return _cached("resnet50-int8.onnx", write)


def at_shape(source: Path, shape: tuple[int, ...], path: Path) -> list[np.ndarray]:
    """Copy a file with its inputs fixed at `shape`, which OpenVINO runs faster. Gives inputs."""
    import onnx

    proto, rng = onnx.load(source), np.random.default_rng(0)
    for value in proto.graph.input:
        for axis, size in zip(value.type.tensor_type.shape.dim, shape):
            axis.dim_value = size
    del proto.graph.value_info[:]
    onnx.save(proto, path)
    if len(proto.graph.input) == 1:
        return [rng.standard_normal(shape, np.float32)]
    ids = rng.integers(1000, 20_000, shape)
    return [ids, np.ones_like(ids), np.zeros_like(ids)]


def _in_bits(name: str, bits: int, write_floats: Callable[[Path], None]) -> Path:
    """A file in float32, or the same with its products and tables in 4 bits."""

    def write_blocks(path: Path) -> None:
        import onnx_io

        layer.quantize(net := onnx_io.load(_in_bits(name, 32, write_floats)), "int4")
        onnx_io.save(net, path)

    return _cached(f"{name}-{bits}-bits.onnx", write_floats if bits == 32 else write_blocks)


def decoder(bits: int, size: str = "135M") -> Path:
    """SmolLM2, as we export it."""

    def write(path: Path) -> None:
        import onnx_io

        ids, axes = np.ones((2, 9), np.int64), {"input": {0: "batch", 1: "length"}}
        net = models.Llama.from_pretrained(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
        onnx_io.save(net, path, [ids], input_names=["input"], dynamic_axes=axes, check=False)

    return _in_bits(f"decoder-{size}", bits, write)


def wide_mlp(bits: int) -> Path:
    """About as many weights as the decoder, in 32 square layers."""

    def write(path: Path) -> None:
        import onnx_io

        singa_lite.seed(0)
        net = models.MLP(MLP_WIDTH, [MLP_WIDTH] * 31)
        onnx_io.save(net, path, [np.zeros((2, MLP_WIDTH), np.float32)], check=False)

    return _in_bits("wide-mlp", bits, write)


if __name__ == "__main__":
    print(minilm_int8(), resnet50_int8(), decoder(4), wide_mlp(4), sep="\n")
