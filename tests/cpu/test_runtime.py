"""Threads, processes and the code cache."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from singa_lite import jit, layer
from singa_lite.cpu.language import target
from singa_lite.cpu.language.kernel import Function
from singa_lite.cpu.runtime.compiler import Code
from tests.checks import assert_close


def test_one_model_serves_several_threads():
    net = layer.Sequential(layer.Conv2d(16, 3), layer.ReLU(), layer.MaxPool2d(2))
    images = np.random.default_rng(0).standard_normal((4, 8, 3, 40, 40)).astype(np.float32)
    want, function, got = [net(x) for x in images], jit(net), {}

    def serve(i):
        got[i] = [function(images[i]) for _ in range(30)]

    threads = [threading.Thread(target=serve, args=(i,)) for i in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    for i in range(4):
        assert_close(got[i], [want[i]] * 30)


PRODUCT = """
import numpy as np, singa_lite
x = np.ones((300, 300), np.float32)
def product(): return singa_lite.jit(lambda x: (x @ x).max())(x).item()
assert product() == 300
"""


def run_python(code, cache):
    environment = {**os.environ, "SINGA_LITE_CACHE": str(cache)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=300)


def test_a_damaged_or_unwritable_code_cache_is_only_slower(tmp_path):
    run_python(PRODUCT, tmp_path)
    files = sorted((tmp_path / "kernels").iterdir())
    good = [file.read_bytes() for file in files]
    assert (tmp_path / "kernels").stat().st_mode & 0o077 == 0
    for file, damaged in zip(files, [b"", good[0], good[2][:-9], *[b"x" * 99] * 9]):
        file.write_bytes(damaged)
    run_python(PRODUCT, tmp_path)
    assert [file.read_bytes() for file in files] == good
    run_python(PRODUCT, files[0] / "a file cannot hold a folder")


def test_processes_can_fill_one_code_cache_at_once(tmp_path):
    with ThreadPoolExecutor() as threads:
        list(threads.map(run_python, [PRODUCT] * 3, [tmp_path] * 3))
    written = {file: file.stat().st_mtime_ns for file in (tmp_path / "kernels").iterdir()}
    run_python(PRODUCT, tmp_path)
    assert {file: file.stat().st_mtime_ns for file in (tmp_path / "kernels").iterdir()} == written


def test_code_for_another_cpu_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("SINGA_LITE_CACHE", str(tmp_path))
    host, built = target.host(), []

    def build():
        built.append(Function("entry", 0, host))
        return built[-1]

    for cpu in replace(host, cpu="other"), replace(host, features=""), host, host:
        Code("entry", "the same key", cpu, build)
    assert len(built) == 3


def test_a_forked_child_computes_and_an_idle_process_rests(tmp_path):
    rest = """
import multiprocessing, time
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply(product) == 300
assert product() == 300
time.sleep(0.5)
before = time.process_time()
time.sleep(0.5)
assert time.process_time() - before < 0.05
"""
    run_python(PRODUCT + rest, tmp_path)


def test_a_child_forked_while_another_thread_compiles_can_compile(tmp_path):
    code = """
import os, signal, threading
import numpy as np, singa_lite
from singa_lite.cpu.runtime import compiler

compiling, object_code = threading.Event(), compiler.object_code
compiler.object_code = lambda function: compiling.set() or object_code(function)
x = singa_lite.Tensor(np.ones((300, 300), np.float32))
threading.Thread(target=singa_lite.jit(lambda x: x @ x), args=[x]).start()
compiling.wait()
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(singa_lite.jit(lambda x: (x + x).max())(x).item() != 2)
assert os.waitpid(child, 0)[1] == 0
"""
    run_python(code, tmp_path)
