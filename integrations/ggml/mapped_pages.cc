#include "integrations/ggml/mapped_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>
#include <limits>
#include <string>

namespace nybble::ggml {
namespace {

bool IsSharedAndReadOnly(std::uintptr_t first, std::uintptr_t end) {
  // Each line starts as "7f00-7f80 r--s", and they are in order of address.
  std::ifstream maps("/proc/self/maps");
  std::uintptr_t from = 0;
  std::uintptr_t to = 0;
  char dash = 0;
  for (std::string access; maps >> std::hex >> from >> dash >> to >> access;) {
    if (first < to) return from <= first && end <= to && access == "r--s";
    maps.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return false;
}

}  // namespace

void ReleaseMappedPages(std::span<const std::byte> bytes) {
  const auto page = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  const auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
  const std::uintptr_t first = (address + page - 1) / page * page;
  const std::uintptr_t end = (address + bytes.size()) / page * page;
  // On private memory this advice would erase the contents.
  if (first < end && IsSharedAndReadOnly(first, end)) {
    madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
  }
}

}  // namespace nybble::ggml
