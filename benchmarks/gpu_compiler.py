"""Cross-compile a function for an NVIDIA GPU, and count kernel launches and memory traffic.

Nothing is executed or timed, so no GPU is needed. Requires `nvidia-cuda-nvcc`, and
`jax-cuda13-pjrt` and `jax-cuda13-plugin` at the version of `jax`.
"""

import functools
import math
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

from posterax.runtime import platform


class GPU(NamedTuple):
    """Specifications from the data sheets, which XLA's cost model uses to decide fusion."""

    capability: tuple[int, int]
    multiprocessor_count: int
    fp32_lane_count: int
    clock_ghz: float
    gigabytes_per_second: int
    l2_mib: int
    shared_kib: int
    thread_count: int


GPUS = {
    "H100": GPU((9, 0), 132, 128, 1.98, 3352, 50, 228, 2048),
    "L4": GPU((8, 9), 58, 128, 2.04, 300, 48, 100, 1536),
    "T4": GPU((7, 5), 40, 64, 1.59, 320, 4, 64, 1024),
}


_ELEMENTWISE = {"bitcast", "transpose", "multiply", "subtract", "select", "compare"}


class Kernel(NamedTuple):
    computation: str
    name: str
    byte_count: int  # read and written in device memory, by one launch


class CompilationReport(NamedTuple):
    """Static costs of a compiled function.

    A loop is weighted by its trip count, or by 1 if that is unknown. A conditional counts as its
    cheapest branch, which has no resampling or refinement, except that the choice of `weigh`'s
    misfit kernel counts as its costliest.
    """

    launch_count: float
    byte_count: float
    temporary_bytes: int
    kernels: dict[Kernel, float]  # with their launch counts
    hlo: str


def compile_for_gpu(function, *arguments, gpu="H100", allow_spills=False):
    """`arguments` may be `jax.ShapeDtypeStruct`s. Matrix products are not autotuned.

    A kernel that spills registers raises `jax.errors.JaxRuntimeError`, unless that is allowed.
    """
    config = _build_target_config(gpu)
    topology = topologies.get_topology_desc("gpu", "cuda", target_config=config, topology="1x1x1")
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])
    specs = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments
    )
    options = {
        "xla_gpu_autotune_level": 0,
        "xla_gpu_fail_ptx_compilation_on_register_spilling": not allow_spills,
    }
    with platform.use_accelerator_forms():
        compiled = jax.jit(function).lower(*specs).compile(compiler_options=options)
    hlo = compiled.as_text()
    kernels = count_launches(hlo)
    temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
    return CompilationReport(
        sum(kernels.values()), _sum_bytes(kernels), temporary_bytes, kernels, hlo
    )


def count_launches(hlo):
    """Return the launch count of each kernel in one call."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%([\w.-]+) \([^\n]*\{\n(.*?)^\}", hlo, re.S | re.M))

    def visit(computation):
        body = bodies[computation]
        launches = dict.fromkeys(_list_kernels(computation, bodies), 1)
        for opcode, rest in re.findall(r" (while|conditional|call)\((.*)", body):
            names = re.findall(r"%([\w.-]+)", rest.partition(")")[2])
            callees = [visit(name) for name in names if name in bodies]
            if opcode == "conditional":
                select = max if "misfit_form/cond" in rest else min
                callees = [select(callees, key=_sum_bytes)]
            elif 'update_if/while"' in rest:  # a branch lowered to a loop: only its condition runs
                callees = [visit(re.search(r"condition=%([\w.-]+)", rest)[1])]
            trip_count = re.search(r'known_trip_count":{"n":"(\d+)', rest)
            for callee in callees:
                for kernel, count in callee.items():
                    count *= int(trip_count[1]) if trip_count else 1
                    launches[kernel] = launches.get(kernel, 0) + count
        return launches

    return visit(re.search(r"^ENTRY %([\w.-]+)", hlo, re.M)[1])


def _sum_bytes(launches):
    return sum(kernel.byte_count * count for kernel, count in launches.items())


def _list_kernels(computation, bodies):
    body = bodies[computation]
    sizes = _get_sizes(body)
    for name, opcode, rest in re.findall(
        r"%([\w.-]+) = .*? (fusion|custom-call|sort|copy)\((.*)", body
    ):
        if opcode == "fusion":
            fused = bodies[re.search(r"calls=%([\w.-]+)", rest)[1]]
            yield Kernel(computation, name, sizes[name] + _count_fusion_reads(fused))
        else:
            operands = re.findall(r"%([\w.-]+)", rest.split(")")[0])
            yield Kernel(computation, name, sizes[name] + sum(map(sizes.get, operands)))


def _get_sizes(body):
    def count_bytes(shape):
        arrays = re.findall(r"\b[a-z]+(\d*)\[([\d,]*)\]", shape)
        return sum(
            int(bits or 8) // 8 * math.prod(int(n) for n in dims.split(",") if n)
            for bits, dims in arrays
        )

    instructions = re.findall(r"%([\w.-]+) = (.*?) [a-z][\w-]*\(", body)
    return {name: count_bytes(shape) for name, shape in instructions}


def _count_fusion_reads(body):
    """An operand that is only sliced, or is updated in place, counts by its slice."""
    sizes, total = _get_sizes(body), 0

    elements = {
        name: math.prod(int(n) for n in dims.split(",") if n)
        for name, dims in re.findall(r"%([\w.-]+) = \w+\[([\d,]*)\]", body)
    }

    @functools.cache
    def count_read_elements(name):
        pattern = rf"%([\w.-]+) = .*? ([\w-]+)\((?:[^)]*[ /])?%{re.escape(name)}[,)]"
        reads = [
            elements[user]
            if opcode in ("slice", "dynamic-slice", "gather")
            else count_read_elements(user)
            if opcode in _ELEMENTWISE
            else elements[name]
            for user, opcode in re.findall(pattern, body)
        ]
        return min(sum(reads), elements[name]) if reads else elements[name]

    for name in re.findall(r"%([\w.-]+) = \S+ parameter", body):
        if update := re.search(rf"dynamic-update-slice\(%{re.escape(name)}, %([\w.-]+)", body):
            total += sizes[update[1]] - sizes[name]
        else:
            total += sizes[name] * count_read_elements(name) // max(elements[name], 1)
    return total


def _build_target_config(name):
    gpu = GPUS[name]
    return f"""gpu_device_info {{
      threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: {gpu.thread_count}
      shared_memory_per_block: 49152 shared_memory_per_core: {gpu.shared_kib * 1024}
      shared_memory_per_block_optin: {(gpu.shared_kib - 1) * 1024}
      core_count: {gpu.multiprocessor_count} fpus_per_core: {gpu.fp32_lane_count}
      block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
      memory_bandwidth: {gpu.gigabytes_per_second * 10**9} l2_cache_size: {gpu.l2_mib * 2**20}
      clock_rate_ghz: {gpu.clock_ghz} device_memory_size: {16 * 2**30}
      registers_per_core_limit: 65536 registers_per_block_limit: 65536
      cuda_compute_capability {{ major: {gpu.capability[0]} minor: {gpu.capability[1]} }} }}
      platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }}
      device_description_str: "{name}" """
