#include "backends/cpu/nodes.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bit>
#include <fstream>

namespace nybble::cpu {
namespace {

constexpr int kMostNodes = 64;

}  // namespace

std::uint64_t NodesOf(const cpu_set_t& cores, const std::string& root) {
  std::uint64_t nodes = 0;
  for (int node = 0; node < kMostNodes; ++node) {
    // Such as "0-15,32-47,50".
    std::ifstream list(root + "/sys/devices/system/node/node" + std::to_string(node) + "/cpulist");
    for (unsigned first = 0; list >> first; list.ignore()) {
      unsigned last = first;
      if (list.peek() == '-') list.ignore() >> last;
      for (unsigned core = first; core <= last && core < CPU_SETSIZE; ++core) {
        if (CPU_ISSET(core, &cores)) nodes |= std::uint64_t{1} << node;
      }
    }
  }
  return nodes;
}

std::uint64_t NodesToSpreadOver() {
  cpu_set_t cores;
  int policy = MPOL_DEFAULT;
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0) return 0;
  const std::uint64_t nodes = NodesOf(cores, "");
  if (std::popcount(nodes) < 2) return 0;
  const bool is_known = syscall(SYS_get_mempolicy, &policy, nullptr, 0L, nullptr, 0L) == 0;
  return is_known && policy == MPOL_DEFAULT ? nodes : 0;
}

bool Spread(std::span<std::byte> pages, std::uint64_t nodes) {
  // Linux reads one bit fewer than it is told.
  return syscall(SYS_mbind, pages.data(), pages.size(), std::int64_t{MPOL_INTERLEAVE}, &nodes,
                 kMostNodes + 1L, 0L) == 0;
}

}  // namespace nybble::cpu
