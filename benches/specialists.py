"""Times the operators of models in turns with DeepGEMM, Liger, Humming, FlashInfer and fla.

The method is that of peers.py. Packing, padding and planning are not timed. Liger cannot be
captured, so it is timed with events, host included, and also as the sum of its kernels. Each peer
is first compiled and checked against plain PyTorch in a process of its own. One that fails is
listed under "failed", and the rest go on. On a cold cache the peers take 6 minutes to compile.

It needs torch 2.11.0+cu130, Triton 3.6, Python 3.12, nvcc 13.0, ninja, and (with pip's --no-deps)
    sgl-deep-gemm==0.1.4 apache-tvm-ffi==0.1.11 flashinfer-python==0.6.18.post1
    humming-kernels==0.1.21.post1 liger-kernel==0.8.7 fla-core==0.6.2
besides click, cuda-bindings, einops, numpy, nvidia-ml-py, packaging, requests, safetensors,
tabulate and tqdm.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import signal
import statistics
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch
from specialist_cases import WORKLOADS, Case, Inputs, Row, Workload, top_k_top_p
from turns import ask

ROTATION_BYTES = 256 << 20
ROUNDS = 3
TOLERANCE = 2e-2
PROCESS_LIMIT_S = 400
START = time.monotonic()


class Contender:
    """A peer's rotation over sets of inputs: compiled, captured if it can be, and checked."""

    def __init__(self, case: Case, peer: str, sets: Sequence[Inputs]) -> None:
        self.launches = [case.peers[peer](*inputs) for inputs in sets]
        self.count = len(sets) * math.ceil(32 / len(sets))
        self.outputs = [launch.run() for launch in self.launches]
        self.replay: Callable[[], None] = self.rotate
        self.captured = self.launches[0].capturable
        if self.captured:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                self.rotate()
            self.replay = graph.replay
        self.replay()
        self.error = case.error(self.launches[0].read(self.outputs[0]), *sets[0])
        if not self.error < TOLERANCE:
            raise ValueError(f"its relative error is {self.error:.3g}")

    def rotate(self) -> None:
        for index in range(self.count):
            turn = index % len(self.launches)
            self.outputs[turn] = self.launches[turn].run()

    def microseconds(self) -> float:
        """The median time of one launch. A very slow peer gets fewer replays."""
        times: list[float] = []
        while len(times) < 6 or (len(times) < 18 and sum(times) < 2000):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            self.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        return statistics.median(times[3:]) * 1e3 / self.count

    def kernel_microseconds(self) -> float:
        """The mean time of one launch's kernels, without the gaps between them."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.replay()
            torch.cuda.synchronize()
        total: float = sum(event.self_device_time_total for event in profile.key_averages())
        return total / self.count


def rehearse(workload: Workload, peer: str) -> Row:
    """Fills the compilers' caches, and shows that the peer runs and is right."""
    case = workload.case()
    Contender(case, peer, [case.draw()])
    return {}


def measure(workload: Workload, peers: list[str], ninetooth: str) -> Row:
    case = workload.case()
    sets = [case.draw() for _ in range(min(32, max(2, math.ceil(ROTATION_BYTES / case.bytes))))]
    contenders = {peer: Contender(case, peer, sets) for peer in peers}
    command = [ninetooth, "bench", str(Path(__file__).with_name("models.json")), "--turns"]
    rounds = []
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as ours:
        for _ in range(ROUNDS):
            theirs = {peer: contender.microseconds() for peer, contender in contenders.items()}
            rounds.append(theirs | {"ninetooth": ask(ours, WORKLOADS.index(workload))})
    times = {name: statistics.median(turn[name] for turn in rounds) for name in rounds[0]}
    for peer, contender in contenders.items():
        if not contender.captured:
            times[f"{peer} kernels only"] = contender.kernel_microseconds()
    return {
        "us": {peer: round(us, 2) for peer, us in times.items()},
        "error": {peer: round(c.error, 4) for peer, c in contenders.items()},
    }


def build(module: str) -> Row:
    """Compiles one of FlashInfer's sampling modules. It launches nothing, so timing can go on."""
    from flashinfer.jit.sampling import gen_sampling_module
    from flashinfer.jit.topk import gen_topk_module

    {"sampling": gen_sampling_module, "topk": gen_topk_module}[module]().build_and_load()
    return {}


def identify() -> Row:
    return {"device": torch.cuda.get_device_name(), "torch": str(torch.__version__)}


def in_child(task: Callable[..., Row], *arguments: object) -> Row:
    signal.alarm(PROCESS_LIMIT_S)
    try:
        torch.manual_seed(0)
        # The default stream cannot be captured.
        with torch.cuda.stream(torch.cuda.Stream()):
            return task(*arguments)
    except (Exception, SystemExit) as error:
        traceback.print_exc(limit=-4)
        return {"failure": f"{type(error).__name__}: {error}"[:400]}


def isolated(task: Callable[..., Row], *arguments: object) -> Row:
    """Runs a task in a process of its own, so that a fault or a hang costs only that task."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        result = pool.submit(in_child, task, *arguments)
        if result.exception():
            return {"failure": f"its process crashed, or ran for {PROCESS_LIMIT_S} s"}
        return result.result()


def describe(workload: Workload) -> Row:
    case = workload.case()
    row = {"op": workload.op.__name__, "dtype": case.dtype, "shape": workload.shape}
    return row | {"bytes": case.bytes, "flops": case.flops, "us": {}, "failed": {}} | case.details


def timed_rows(workloads: list[Workload], ninetooth: str) -> Iterator[Row]:
    """Rehearses all peers at once, each on its workloads in turn. Then times those that passed."""
    rows = [(workload, describe(workload)) for workload in workloads]
    queues: dict[tuple[str, str], list[tuple[Workload, Row]]] = {}
    for workload, row in rows:
        for peer in workload.case().peers:
            queues.setdefault((row["op"], peer), []).append((workload, row))

    def work(key: tuple[str, str]) -> None:
        op, peer = key
        for workload, row in queues[key]:
            if failure := isolated(rehearse, workload, peer).get("failure"):
                row["failed"][peer] = failure
        log(f"rehearsed {op}: {peer}")

    with ThreadPoolExecutor(32) as threads:
        list(threads.map(work, queues))
    for workload, row in rows:
        peers = [peer for peer in workload.case().peers if peer not in row["failed"]]
        result = isolated(measure, workload, peers, ninetooth)
        if failure := result.pop("failure", None):
            row["failed"].update(dict.fromkeys(peers, failure))
        yield row | result


def log(message: str) -> None:
    print(f"{time.monotonic() - START:4.0f} s  {message}", flush=True)


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("--ninetooth", metavar="PATH", required=True)
    parser.add_argument("--only", metavar="OP,OP", type=lambda text: text.split(","))
    parser.add_argument("--json", metavar="OUT", type=Path)
    options = parser.parse_args()
    ops = list(dict.fromkeys(workload.op.__name__ for workload in WORKLOADS))
    if unknown := set(options.only or ()) - set(ops):
        parser.error(f"there is no {', '.join(sorted(unknown))}; choose from {', '.join(ops)}")
    workloads = [w for w in WORKLOADS if w.op.__name__ in (options.only or ops)]

    # Rehearsals share the card, so what their autotuners chose must not be kept.
    os.environ.update(FLA_CACHE_RESULTS="0", TRITON_CACHE_AUTOTUNING="0")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    multiprocessing.set_forkserver_preload(["torch"])
    report = isolated(identify)
    if "failure" in report:
        raise SystemExit(f"there is no usable GPU: {report['failure']}")
    log(f"{report['device']}, torch {report['torch']}")

    # Sampling takes the longest to compile, so it goes last and compiles behind the rest.
    late = [workload for workload in workloads if workload.op is top_k_top_p]
    early = [workload for workload in workloads if workload not in late]
    rows = report["rows"] = []
    with ThreadPoolExecutor() as background:
        for module in ("topk", "sampling") if late else ():
            background.submit(isolated, build, module)
        groups = (timed_rows(group, options.ninetooth) for group in (early, late))
        for row in itertools.chain.from_iterable(groups):
            log(f"{row['op']} {row['dtype']} {row['shape']} {row['us']}")
            for peer, failure in row["failed"].items():
                log(f"  {peer} failed: {failure}")
            rows.append(row)
            if options.json:
                options.json.write_text(json.dumps(report, indent=1) + "\n")
    if any(row["failed"] for row in rows):
        raise SystemExit("some peers failed")


if __name__ == "__main__":
    main()
