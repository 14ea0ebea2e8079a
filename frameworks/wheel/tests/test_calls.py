"""Arguments, errors, threads and processes."""

import os
import pickle
import threading
import time
from pathlib import Path

import ninetooth.torch
import numpy as np
import pytest
import torch
from cases import CASES, normal
from conftest import DEVICE, run_python
from ninetooth import ops

X = np.ones((2, 4), np.float32)
ROW = np.ones(4, np.float32)
IMAGE = np.ones((1, 1, 4, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (
            lambda: ops.relu([1.0]),
            TypeError,
            "relu: `x` cannot be used: a list is no DLPack tensor",
        ),
        (lambda: ops.add(X, 2.0), TypeError, "`b`"),
        (lambda: ops.relu(X, out=3), TypeError, "`out`"),
        (
            lambda: ops.exp(X.astype(np.int32)),
            TypeError,
            "`x` must be of f16 or bf16 or f32 or f64, not of i32",
        ),
        (lambda: ops.exp(X.astype(np.complex64)), TypeError, "`x`"),
        (lambda: ops.exp(X.astype(">f4")), ValueError, "`x`"),
        (lambda: ops.exp(X[::-1]), ValueError, "`x` cannot be used: it has a negative stride"),
        (
            lambda: ops.exp(np.zeros(9, np.uint8)[1:].view(np.float32)),
            ValueError,
            "`x`.*misaligned",
        ),
        (lambda: ops.exp(np.ones([1] * 20, np.float32)), ValueError, "`x`.*dimensions"),
        (
            lambda: ops.rms_norm(X, ROW.astype(np.float64)),
            TypeError,
            "`weight` must be of f32, not of f64",
        ),
        (lambda: ops.rms_norm(X, ROW[:3]), ValueError, "`weight`"),
        (lambda: ops.rms_norm(X, ROW, "small"), TypeError, "`eps`"),
        (lambda: ops.relu(X, out=X), ValueError, "`out` overlaps `x`"),
        (
            lambda: ops.relu(X, out=np.broadcast_to(ROW.copy(), (2, 4))),
            ValueError,
            "`out`.*read-only",
        ),
        (lambda: ops.silu_and_mul(np.array(1.0)), ValueError, "`x`"),
        (lambda: ops.sum(X, 2), ValueError, "dimension 2"),
        (lambda: ops.topk(X, -1), ValueError, "`k` is -1"),
        (lambda: ops.topk(X, 1, out=X), TypeError, "`out` must be a tuple of 2"),
        (lambda: ops.dropout(X, 0.5, 2**200), ValueError, "`seed`"),
        (lambda: ops.conv2d(IMAGE, IMAGE, stride=0), ValueError, "stride"),
        (lambda: ops.conv2d(IMAGE, IMAGE, padding="same"), ValueError, "`padding`"),
        (lambda: ops.copy(X, "float7"), TypeError, "`dtype`"),
        (lambda: ops.concat([X, None]), TypeError, "`parts`"),
        (lambda: ops.linear_quantised(X, X), TypeError, "`weight`"),
        (lambda: ops.Quantised.from_gguf(X.view(np.uint8), "Q3"), ValueError, "`kind`"),
        (lambda: ops.exp(torch.tensor([1j]).conj().imag), ValueError, "`x`.*resolve_neg"),
        (lambda: ops.bincount(np.ones(2, np.int64), 2.5), ValueError, "`bins` is 2.5"),
        (lambda: ops.exp(torch.ones(2, device="meta")), ValueError, "`x`"),
        (lambda: ops.exp(torch.ones(2).to_sparse(), out=torch.ones(2)), ValueError, "`x`"),
        (
            lambda: ops.exp(torch.ones(2, requires_grad=True)),
            ValueError,
            "`x`.*requires a gradient",
        ),
        (lambda: ninetooth.torch.rms_norm(torch.ones(2, 4), torch.ones(3)), ValueError, "`weight`"),
    ],
)
def test_a_bad_argument_is_an_exception_that_names_it(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


@pytest.mark.parametrize(("name", "make", "reference"), CASES, ids=[name for name, *_ in CASES])
def test_no_argument_causes_a_panic(name, make, reference):
    """Each argument in turn is replaced. A panic is no `Exception`, and would fail the test."""
    arguments = make()
    wrong = [
        None,
        "text",
        -1,
        0,
        2**62,
        1e300,
        (0, 0),
        torch.ones((), device=DEVICE),
        normal(0, 3),
        normal(1, 1, 1, 1, 1),
    ]
    refused = 0
    for place in range(len(arguments)):
        for value in wrong:
            try:
                getattr(ops, name)(*arguments[:place], value, *arguments[place + 1 :])
            except (TypeError, ValueError) as error:
                refused += 1
                assert str(error).startswith(f"{name}: "), (place, value)
    assert refused >= 5


def test_read_only_broadcast_and_empty_arrays_are_inputs():
    np.testing.assert_array_equal(ops.neg(np.broadcast_to(ROW, (2, 4))), -X)
    np.testing.assert_array_equal(ops.neg(X[:1][::-1]), -X[:1])
    assert ops.silu_and_mul(X[:0]).shape == (0, 2)
    assert ops.silu_and_mul(torch.ones(0, 4, device=DEVICE)).shape == (0, 2)


def test_the_frameworks_own_integers_and_types_are_arguments_and_operators_pickle():
    assert ops.bincount(np.array([1]), np.int64(3)).tolist() == [0, 1, 0]
    assert ninetooth.torch.copy(normal(2), torch.float16).dtype == torch.float16
    for function in (ops.exp, ninetooth.torch.exp):
        assert pickle.loads(pickle.dumps(function)) is function


def test_frameworks_mix_and_any_producer_will_do():
    class Foreign:
        shape = X.shape
        __dlpack__ = X.__dlpack__
        __dlpack_device__ = X.__dlpack_device__

    out = torch.zeros(4, 2).T
    ops.add(Foreign(), torch.ones(4), out=out)
    assert out.tolist() == [[2] * 4] * 2
    with pytest.raises(TypeError, match="pass `out`"):
        ops.neg(Foreign())


@pytest.mark.parametrize("route", [ops, ninetooth.torch])
def test_autograd_notices_a_write_to_what_it_has_saved(route):
    x, factor = normal(4).requires_grad_(), normal(4)
    y = x * factor
    route.neg(normal(4), out=factor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_temporaries_come_from_pytorchs_allocator():
    x, out = normal(100_000), normal(100_000)
    ops.sort(x, out=out)
    with torch.profiler.profile(profile_memory=True) as profile:
        ops.sort(x, out=out)
    sizes = [
        event.nbytes()
        for event in profile.profiler.kineto_results.events()
        if event.name() == "[memory]"
    ]
    assert max(sizes) >= 400_000 and sum(sizes) == 0


def test_other_threads_run_during_a_call():
    """The other thread can only see `out` half written if it runs while the kernel does."""
    x, out = np.ones(1 << 22), np.zeros(1 << 22)
    seen, deadline = threading.Event(), time.monotonic() + 60

    def watch():
        while not seen.is_set() and time.monotonic() < deadline:
            if len(set(out[:: 1 << 18].tolist())) > 1:
                seen.set()

    watcher = threading.Thread(target=watch)
    watcher.start()
    while watcher.is_alive():
        ops.sin(x, out=out)
        ops.cos(x, out=out)
    assert seen.is_set()


def test_use_after_fork_is_an_error_and_numpy_needs_no_torch():
    program = """
        import os, sys
        import numpy as np
        from ninetooth import ops

        def in_child():
            if os.fork() == 0:
                try:
                    print(ops.neg(np.ones(1)), flush=True)
                except RuntimeError as error:
                    print(error, flush=True)
                os._exit(0)
            os.wait()

        in_child()
        ops.neg(np.ones(1))
        in_child()
        print("torch" in sys.modules)
    """
    before, after, has_torch = run_python("-c", program).splitlines()
    assert (before, has_torch) == ("[-1.]", "False")
    assert "forked" in after and "`spawn`" in after


def test_streams_allocators_and_contexts_on_the_mock_of_the_driver(tmp_path):
    mock = os.environ.get("NINETOOTH_TEST_MOCK_DRIVER")
    if not mock:
        pytest.skip("it needs NINETOOTH_TEST_MOCK_DRIVER, the path of libmock_driver.so")
    for name in ("libcuda.so", "libcuda.so.1"):
        (tmp_path / name).symlink_to(mock)
    program = Path(__file__).with_name("mocked_gpu.py")
    printed = run_python(
        program, LD_LIBRARY_PATH=tmp_path, NINETOOTH_TUNE="off", NINETOOTH_CACHE_DIR=tmp_path
    )
    assert "`b` cannot be used: it is on the CPU, and an earlier tensor on GPU 1" in printed
