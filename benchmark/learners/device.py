"""Selects and configures the device, the precision and the thread count."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

lazy import torch
lazy from threadpoolctl import threadpool_limits

from pathal.benchmark.learners.config import Runtime
from pathal.common.errors import StudyError
from pathal.common.parallel import get_cpu_count

_NETWORK_THREADS_ON_SLURM = 4
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # parameters of glibc's mallopt
_UNUSABLE_GPU_HINT = (
    "See docs/cluster.md for what to install, or run on the CPU with --set runtime.device=cpu"
)


def resolve_runtime(
    requested: Runtime, needs_exclusive_device: bool, *, on_slurm: bool, slurm_has_gpu: bool
) -> Runtime:
    """Return `requested` with a concrete device, precision and thread count.

    Args:
        requested: The user's settings, which may contain "auto" or None.
        needs_exclusive_device: Whether one run of the learner uses all cores or a whole GPU.
        on_slurm: Whether the runs are SLURM tasks. This host's GPUs are then not inspected,
            because each task checks its own node in `configure_runtime`.
        slurm_has_gpu: Whether the SLURM tasks reserve a GPU.

    Raises:
        StudyError: If the device is a local GPU that torch cannot use.
    """
    device, precision, threads = requested.device, requested.precision, requested.threads
    if device == "auto":
        has_gpu = slurm_has_gpu if on_slurm else bool(list_visible_gpus())
        device = "cuda" if has_gpu else "cpu"
    if device == "cuda" and not on_slurm:
        check_gpus_usable()
    if device == "mps" and not torch.backends.mps.is_available():
        raise StudyError("runtime.device is mps, but torch finds no Apple GPU; set it to auto")
    if precision == "auto":
        has_bf16 = (on_slurm or has_gpu_bf16()) if device == "cuda" else has_cpu_bf16()
        precision = "bf16" if has_bf16 and device != "mps" else "fp32"
    if not threads and needs_exclusive_device:
        threads = _NETWORK_THREADS_ON_SLURM if on_slurm else get_cpu_count()
    return Runtime(device=device, precision=precision, threads=threads or 1)


def configure_runtime(runtime: Runtime) -> None:
    """Call `configure_device`, and set this process's thread count to `runtime.threads`."""
    configure_device(runtime)
    torch.set_num_threads(runtime.threads or 1)
    threadpool_limits(runtime.threads or 1)


def configure_device(runtime: Runtime) -> None:
    """If `runtime.device` is CUDA, validate the GPU and enable deterministic kernels."""
    if runtime.device == "cuda":
        check_gpus_usable()
        if runtime.precision == "bf16" and not has_gpu_bf16():
            raise StudyError(
                f"the {torch.cuda.get_device_name()} has no bf16; add --set runtime.precision=fp32"
            )
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.allow_tf32 = runtime.precision != "fp32"  # it has 10 mantissa bits
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


@contextmanager
def use_torch_threads(thread_count: int) -> Iterator[None]:
    """Set torch's intra-op thread count to `thread_count` for the duration of the block."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def retain_freed_memory() -> None:
    """Configure glibc's malloc to retain freed memory, avoiding page faults in each step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def create_autocast(runtime: Runtime) -> AbstractContextManager[Any]:
    """Return an autocast context that is enabled if `runtime.precision` is bf16."""
    return torch.autocast(runtime.device, torch.bfloat16, enabled=runtime.precision == "bf16")


def describe_hardware(runtime: Runtime) -> dict[str, str]:
    """Return the operating system, the CPU, its instruction set and the GPU, if one is used."""
    hardware = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": str(torch.cpu.get_capabilities().get("cpu_name", "")),
        "instructions": torch.backends.cpu.get_cpu_capability(),
    }
    if runtime.device == "cuda" and torch.cuda.is_available():
        hardware["gpu"] = torch.cuda.get_device_name()
    if runtime.device == "mps":
        hardware["gpu"] = torch.backends.mps.get_name()
    return hardware


def has_cpu_bf16() -> bool:
    """Return whether the CPU has bf16 instructions. Emulation is many times slower than fp32."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def has_gpu_bf16() -> bool:
    """Return whether the current GPU supports bf16 without emulation."""
    return bool(torch.cuda.is_bf16_supported(including_emulation=False))


def list_visible_gpus() -> list[str]:
    """Return the CUDA_VISIBLE_DEVICES identifier of each GPU, even if its driver is too old."""
    gpu_count = torch.cuda.device_count()
    if identifiers := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [identifier.strip() for identifier in identifiers.split(",")][:gpu_count]
    return [str(index) for index in range(gpu_count)]


def check_gpus_usable() -> None:
    """Raise StudyError unless the installed torch has kernels for every visible GPU.

    No kernel is launched, because that would allocate GPU memory in every worker.
    """
    if not torch.cuda.device_count():
        raise StudyError(
            "runtime.device is cuda, but torch finds no CUDA device. On SLURM, request one with "
            "--set slurm.gpus=1; otherwise add --set runtime.device=cpu"
        )
    if not torch.cuda.is_available():
        raise StudyError(
            f"a GPU is visible, but torch {torch.__version__} cannot initialize CUDA "
            f"{torch.version.cuda} on it; its driver is probably too old. {_UNUSABLE_GPU_HINT}"
        )
    if torch.version.hip:  # AMD's architecture names have another format
        return
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        if not any(_is_compatible(name, major, minor) for name in torch.cuda.get_arch_list()):
            raise StudyError(
                f"torch {torch.__version__} has no kernels for the "
                f"{torch.cuda.get_device_name(index)} (compute capability {major}.{minor}). "
                f"{_UNUSABLE_GPU_HINT}"
            )


def _is_compatible(architecture: str, major: int, minor: int) -> bool:
    """Return whether code built for `architecture` runs on compute capability `major.minor`.

    Machine code (sm_80) runs within its major version, and PTX (compute_80) on any later GPU.
    """
    target = divmod(int(re.sub(r"\D", "", architecture)), 10)
    return target <= (major, minor) and (architecture.startswith("compute") or target[0] == major)
