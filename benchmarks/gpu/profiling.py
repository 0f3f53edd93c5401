"""Where the time of a few steps goes."""

from typing import Any

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.speed.steps import OurStep, seconds_a_call

WARM_UP_STEPS = PROFILED_STEPS = 5
TABLE_ROWS = 40


def profile_steps(step: OurStep) -> tuple[dict[str, Any], str]:
    """The figures of one step, and a table of the costliest operators."""
    runtime = step.spec.runtime
    seconds_a_call(step, WARM_UP_STEPS, runtime.device)
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * runtime.is_cuda
    with profile(activities=activities) as profiler:
        seconds = seconds_a_call(step, PROFILED_STEPS, runtime.device)
    figures = {"profiled_steps": PROFILED_STEPS, "seconds_a_step": seconds}
    if runtime.is_cuda:
        on_gpu = [
            event
            for event in profiler.events()
            if event.device_type == DeviceType.CUDA and not event.is_user_annotation
        ]
        totals = {
            "kernels": sum(not event.name.startswith(("Memcpy", "Memset")) for event in on_gpu),
            "copies_from_host": sum(event.name.startswith("Memcpy HtoD") for event in on_gpu),
            "gpu_seconds": sum(event.time_range.elapsed_us() for event in on_gpu) / 1e6,
        }
        figures |= {f"{name}_a_step": total / PROFILED_STEPS for name, total in totals.items()}
    order = "self_device_time_total" if runtime.is_cuda else "self_cpu_time_total"
    return figures, profiler.key_averages().table(sort_by=order, row_limit=TABLE_ROWS)
