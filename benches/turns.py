"""Asks processes that take turns for their figures, for the scripts beside this one."""

import subprocess


def exchange(contender: "subprocess.Popen[str]", name: str, request: str = "") -> str:
    """Sends a line to a process, and gives the line that it answers."""
    assert contender.stdin and contender.stdout
    print(request, file=contender.stdin, flush=True)
    answer = contender.stdout.readline()
    if not answer:
        raise SystemExit(f"{name} gave no time")
    return answer


def ask(ninetooth: "subprocess.Popen[str]", number: int) -> float:
    """Has `ninetooth bench --turns` time one workload."""
    return float(exchange(ninetooth, "ninetooth", str(number)))
