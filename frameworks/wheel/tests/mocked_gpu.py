"""Calls on the mock of the driver, whose streams run their work as late as they may.

There is no PyTorch for that GPU, so this has as much of one as the extension looks at. It runs in a
process of its own.
"""

import ctypes as c
import sys
import types

import numpy as np

driver = c.CDLL("libcuda.so.1")
CUDA, FLOAT, GPU = 2, 2, 1
# A capsule does not keep its name alive.
TABLE, VERSIONED = b"dlpack_exchange_api", b"dltensor_versioned"


def cuda(name, *arguments):
    assert getattr(driver, name)(*arguments) == 0, name


def made(name, *arguments):
    """The handle that a function gives through its first parameter."""
    handle = c.c_void_p()
    cuda(name, c.byref(handle), *arguments)
    return handle


class DLTensor(c.Structure):
    _fields_ = [
        ("data", c.c_void_p),
        ("device", c.c_int32 * 2),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    ]


Deleter = c.CFUNCTYPE(None, c.c_void_p)


class Managed(c.Structure):
    _fields_ = [
        ("version", c.c_uint32 * 2),
        ("context", c.c_void_p),
        ("deleter", Deleter),
        ("flags", c.c_uint64),
        ("tensor", DLTensor),
    ]


def capsule(structure, name):
    make = c.pythonapi.PyCapsule_New
    make.restype, make.argtypes = c.py_object, [c.c_void_p, c.c_char_p, c.c_void_p]
    return make(c.addressof(structure), name, None)


class InContext:
    def __enter__(self):
        self.before = made("cuCtxGetCurrent")
        cuda("cuCtxSetCurrent", contexts[GPU])

    def __exit__(self, *_):
        cuda("cuCtxSetCurrent", self.before)


class Vector:
    """A vector of `float32` on the second GPU. Its upload is still pending on `stream`."""

    requires_grad = False

    def __init__(self, values):
        values = np.float32(values)
        self.shape, self.bytes = values.shape, c.c_size_t(values.nbytes)
        self.sizes, self.strides = (c.c_int64 * 1)(*self.shape), (c.c_int64 * 1)(1)
        with InContext():
            self.address = made("cuMemAlloc_v2", self.bytes)
            cuda(
                "cuMemcpyHtoDAsync_v2",
                self.address,
                c.c_void_p(values.ctypes.data),
                self.bytes,
                stream,
            )
        self.view = DLTensor(
            self.address, (CUDA, GPU), 1, FLOAT, 32, 1, self.sizes, self.strides, 0
        )
        self.managed = Managed((1, 0), None, deleter, 0, self.view)

    def values(self):
        values = np.zeros(self.shape, np.float32)
        with InContext():
            cuda(
                "cuMemcpyDtoHAsync_v2",
                c.c_void_p(values.ctypes.data),
                self.address,
                self.bytes,
                stream,
            )
        return values.tolist()


class Tensor(Vector):
    def is_neg(self):
        return False

    def new_empty(self, shape):
        return Tensor(np.full(shape, np.nan))


class Foreign(Vector):
    def __dlpack_device__(self):
        return CUDA, GPU

    def __dlpack__(self, **options):
        asked_streams.append(options["stream"])
        with InContext():
            cuda("cuStreamSynchronize", stream)
        return capsule(self.managed, VERSIONED)


@Deleter
def deleter(managed):
    deleted.append(managed)


@c.CFUNCTYPE(c.c_int, c.POINTER(DLTensor), c.POINTER(c.c_void_p), c.c_void_p, c.c_void_p)
def allocate(prototype, out, *_):
    assert list(prototype[0].device) == [CUDA, GPU] and prototype[0].bits == 8
    allocated.append(Vector(np.zeros(prototype[0].shape[0] // 4 + 1)))
    out[0] = c.addressof(allocated[-1].managed)
    return 0


@c.CFUNCTYPE(c.c_int, c.py_object, c.POINTER(DLTensor))
def view(tensor, out):
    out[0] = tensor.view
    return 0


@c.CFUNCTYPE(c.c_int, c.c_int, c.c_int, c.POINTER(c.c_void_p))
def current_stream(kind, ordinal, out):
    out[0] = stream
    return 0


allocated, deleted, asked_streams, written = [], [], [], []
contexts = [made("cuDevicePrimaryCtxRetain", ordinal) for ordinal in (0, 1)]
cuda("cuCtxSetCurrent", contexts[0])
with InContext():
    stream = made("cuStreamCreate", 1)

# The version 1.3, no earlier table, and then the five functions.
functions = [c.cast(own, c.c_void_p) for own in (allocate, None, None, view, current_stream)]
table = (c.c_void_p * 7)(1 | 3 << 32, None, *functions)
Tensor.__dlpack_c_exchange_api__ = capsule(table, TABLE)
autograd = types.SimpleNamespace(graph=types.SimpleNamespace(increment_version=written.append))
sys.modules["torch"] = types.SimpleNamespace(Tensor=Tensor, is_grad_enabled=bool, autograd=autograd)


def main():
    from ninetooth import ops

    # Only work on the current stream sees the uploads, and is seen by the download.
    y = ops.add(Tensor([1, 2, 3]), Tensor([10, 20, 30]))
    assert y.values() == [11, 22, 33] and written == [y]
    assert made("cuCtxGetCurrent").value == contexts[0].value

    numbers = np.random.default_rng(0).permutation(2500)
    assert ops.sort(Tensor(numbers)).values() == list(range(2500))
    assert allocated and sorted(deleted) == sorted(c.addressof(own.managed) for own in allocated)

    # Another framework's tensor is asked for on PyTorch's stream, or else on the legacy one.
    assert ops.sub(y, Foreign([1, 1, 1])).values() == [10, 21, 32]
    assert ops.neg(Foreign([1, 2]), out=Foreign([0, 0])).values() == [-1, -2]
    assert asked_streams == [stream.value, 1, 1] and len(deleted) == len(allocated) + 3

    try:
        ops.add(y, np.ones(3, np.float32))
    except ValueError as error:
        print(error)


if __name__ == "__main__":
    main()
