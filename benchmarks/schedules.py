"""Compile programs for an H100 without one, and count the costs in their schedules.

A cost is an array of three counts: kernel launches, synchronizations with the host, and bytes. The
bytes are those of each kernel's results and operands, without the elements that a gather, slice or
scatter does not touch. Caches and the extra cost of random access are ignored. A library call
counts as one launch.
"""

import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

H100_CONFIG = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "13.0.0" cub_version: "3.1.2"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""
VALUE_NAME = re.compile(r"%[\w.-]+")
ZERO_COST_OPCODES = "parameter", "constant", "tuple", "get-tuple-element", "bitcast", "fusion-done"
PARTIAL_READ_OPCODES = "gather", "slice", "dynamic-slice"
SYNC = np.array([0, 1, 0])  # the cost of one synchronization
SORT_BLOCK_SIZE = 2**13  # gives the 36 kernels that XLA lists for a sort of 2**20 keys

type Cost = NDArray[np.int64]
type BranchSelector = Callable[..., Cost]  # the built-in `max` or `min`


class Instruction(NamedTuple):
    """One line of HLO text."""

    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def n_bytes(self) -> int:
        """The size of the result."""
        return sum(
            int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sizes)))
            for bits, sizes in re.findall(r"(?:pred|[suf](\d+))\[(.*?)\]", self.shape)
        )

    def list_callees(self, attribute: str) -> list[str]:
        """Return the computations that are named by attributes matching the regex `attribute`."""
        values = re.findall(attribute + r"=(\{.*?\}|\S+)", self.attributes)
        return VALUE_NAME.findall(" ".join(values))


type Computation = dict[str, Instruction]  # by the name of each result


def parse_module(text: str) -> dict[str, Computation]:
    """Return the computations of the HLO `text` by name. The outermost is `ENTRY`."""
    line = re.compile(r"(%\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)")
    return {
        name: {
            result: Instruction(shape, opcode, VALUE_NAME.findall(operands), attributes)
            for result, shape, opcode, operands, attributes in line.findall(body)
        }
        for name, body in re.findall(r"^(\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S)
    }


def count_bytes_read(fusion: Computation, name: str) -> int:
    """Return how many bytes of its value `name` the kernel `fusion` reads."""

    def count_user_bytes(result: str, user: Instruction) -> int:
        if user.opcode == "bitcast":
            return count_bytes_read(fusion, result)
        if user.operands[0] == name and user.opcode in PARTIAL_READ_OPCODES:
            return user.n_bytes
        if user.operands[0] == name and user.opcode in ("scatter", "dynamic-update-slice"):
            return 0
        return fusion[name].n_bytes

    reads = [count_user_bytes(*item) for item in fusion.items() if name in item[1].operands]
    return min(fusion[name].n_bytes, sum(reads)) if reads else fusion[name].n_bytes


def count_bytes_written(fusion: Computation, root: Instruction) -> int:
    """Return how many bytes the kernel `fusion` writes for its result `root`."""
    if root.opcode in ("tuple", "bitcast"):
        return sum(count_bytes_written(fusion, fusion[name]) for name in root.operands)
    update_index = {"scatter": 2, "dynamic-update-slice": 1}.get(root.opcode)
    return (root if update_index is None else fusion[root.operands[update_index]]).n_bytes


def count_launches(fusion: Computation) -> int:
    """Return the number of kernels that `fusion` launches: 1, unless it sorts.

    XLA's own sort is a bitonic network, with a kernel for each step that crosses blocks.
    """
    for instruction in fusion.values():
        if instruction.opcode == "sort":
            axis = int(re.findall(r"dimensions=\{(\d+)", instruction.attributes)[0])
            length = int(re.findall(r"\[(.*?)\]", instruction.shape)[0].split(",")[axis])
            n_merges = ((length - 1) // SORT_BLOCK_SIZE).bit_length()
            return (n_merges + 1) * (n_merges + 2) // 2
    return 1


def count_cost(
    module: dict[str, Computation], name: str, trip_count: int, select_branch: BranchSelector = max
) -> Cost:
    """Return the cost of the computation `name` of `module`.

    `trip_count` applies to loops whose length XLA does not know. `select_branch` picks one branch
    of each conditional in the computation itself.
    """
    total = np.zeros(3, np.int64)
    for instruction in module[name].values():
        if instruction.opcode == "while":
            known = re.search(r'known_trip_count":\{"n":"(\d+)', instruction.attributes)
            body_cost = count_cost(module, instruction.list_callees("body")[0], trip_count)
            total += (int(known[1]) if known else trip_count) * body_cost
            if not known:  # the host reads the condition each time
                condition_cost = count_cost(module, instruction.list_callees("condition")[0], 0)
                total += (trip_count + 1) * (condition_cost + SYNC)
        elif instruction.opcode == "conditional":
            branches = instruction.list_callees("_computations?")
            costs = (count_cost(module, branch, trip_count) for branch in branches)
            total += select_branch(costs, key=max) + SYNC
        elif instruction.opcode in ("fusion", "fusion-start"):
            fusion = module[instruction.list_callees("calls")[0]]
            inputs = (key for key, value in fusion.items() if value.opcode == "parameter")
            n_bytes = sum(count_bytes_read(fusion, key) for key in inputs)
            n_bytes += count_bytes_written(fusion, [*fusion.values()][-1])
            total += count_launches(fusion) * np.array([1, 0, n_bytes])
        elif instruction.opcode not in ZERO_COST_OPCODES:
            operand_bytes = sum(module[name][key].n_bytes for key in instruction.operands)
            total += 1, 0, instruction.n_bytes + operand_bytes
    return total


@cache
def _get_gpu_sharding() -> NamedSharding:
    """Return a sharding on one H100 that exists only as a compilation target."""
    topology = topologies.get_topology_desc("", "cuda", target_config=H100_CONFIG, topology="1x1x1")
    return NamedSharding(Mesh(topology.devices, "gpu"), PartitionSpec())


def to_gpu_shapes[T](arrays: T) -> T:
    """Replace each array in the pytree `arrays` by its shape and dtype on the H100."""

    def to_gpu_shape(leaf: object) -> object:
        if not isinstance(leaf, np.ndarray | np.generic | jax.Array | jax.ShapeDtypeStruct):
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=_get_gpu_sharding())

    return jax.tree.map(to_gpu_shape, arrays)


class GpuProgram:
    """The jitted `function`, compiled for the H100 with `arguments` and `options`."""

    def __init__(self, function: Any, *arguments: object, **options: object) -> None:
        compiled = function.lower(*to_gpu_shapes(arguments), **options).compile()
        self._module = parse_module(compiled.as_text())
        self.temporary = compiled.memory_analysis().temp_size_in_bytes

    def count_call_cost(self, trip_count: int = 1) -> Cost:
        """Return the cost of one call, if each loop of unknown length runs `trip_count` times."""
        return count_cost(self._module, "ENTRY", trip_count)

    def count_iteration_cost(self, select_branch: BranchSelector = max) -> Cost:
        """Return the cost of one iteration of the outermost loop, through `select_branch`."""
        return count_cost(self._module, self._get_loop().list_callees("body")[0], 1, select_branch)

    def count_condition_cost(self) -> Cost:
        """Return the cost of testing whether the outermost loop continues."""
        return count_cost(self._module, self._get_loop().list_callees("condition")[0], 0) + SYNC

    def _get_loop(self) -> Instruction:
        """Return the only loop of the outermost computation."""
        (loop,) = (item for item in self._module["ENTRY"].values() if item.opcode == "while")
        return loop
