"""The other end of `ninetooth bench --turns`, for the scripts beside this one."""

import subprocess


def ask(ninetooth: "subprocess.Popen[str]", number: int) -> float:
    """Has `ninetooth bench --turns` time one workload."""
    assert ninetooth.stdin and ninetooth.stdout
    print(number, file=ninetooth.stdin, flush=True)
    answer = ninetooth.stdout.readline()
    if not answer:
        raise SystemExit("ninetooth gave no time")
    return float(answer)
