"""Patience for processes that start slowly on a busy machine."""

import time

import psutil


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.2)
    return value


def family(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def job_processes(pid):
    found = []
    for process in family(pid):
        try:
            if "trainer.jobs.process" in process.cmdline():
                found.append(process)
        except psutil.NoSuchProcess:
            continue
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
