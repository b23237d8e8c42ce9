// Memory on a machine with several NUMA nodes.

#ifndef NYBBLE_BACKENDS_CPU_NODES_H_
#define NYBBLE_BACKENDS_CPU_NODES_H_

#include <sched.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace nybble::cpu {

// A bit for each of the first 64 nodes that has one of those cores. `root` is put before /sys.
std::uint64_t NodesOf(const cpu_set_t& cores, const std::string& root);

// The nodes of the cores that this thread may use. It is zero if they are all in one, where Linux
// puts the thread's memory anyway, or if the thread has a policy of its own, as from numactl.
std::uint64_t NodesToSpreadOver();

// Has untouched pages, from a page's start, alternate between the nodes. Any thread may take any
// task, so otherwise all would wait for the one node whose thread loaded the weights.
bool Spread(std::span<std::byte> pages, std::uint64_t nodes);

}  // namespace nybble::cpu

#endif  // NYBBLE_BACKENDS_CPU_NODES_H_
