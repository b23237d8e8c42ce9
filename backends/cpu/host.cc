#include "backends/cpu/host.h"

#include <sched.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace nybble::cpu {
namespace {

// `folder` is a control group of version 2, or of version 1's cpu controller.
std::optional<int> ReadQuota(const std::string& folder) {
  std::int64_t quota = 0;  // "max" and -1, which mean no quota, leave it below one.
  std::int64_t period = 0;
  if (std::ifstream file(folder + "/cpu.max"); file) {
    file >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota < 1 || period < 1) return std::nullopt;
  // Rounded down: threads that exceed the quota are all stopped until the period ends.
  return static_cast<int>(std::clamp<std::int64_t>(quota / period, 1, CPU_SETSIZE));
}

// The folders of the process's control group and of those above it, in either version.
std::vector<std::string> ControlGroups(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream groups(root + "/proc/self/cgroup");
  // Each line is id:controllers:path, with no controllers in version 2.
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    const bool is_named = absl::StrContains("," + controllers + ",", "," + controller + ",");
    if (!controllers.empty() && !is_named) continue;
    const std::string mount = root + "/sys/fs/cgroup" + (is_named ? "/" + controller : "");
    for (path += '/'; path.find('/') != std::string::npos;) {
      path.erase(path.rfind('/'));
      folders.push_back(mount + path);
    }
  }
  return folders;
}

// The number after `name` in a file, or with no name the first.
std::optional<std::int64_t> NumberIn(const std::string& path, std::string_view name = {}) {
  std::ifstream file(path);
  for (std::string word; word != name && file >> word;) {
  }
  std::int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

#if defined(__x86_64__)
bool HasAvxVnni() {
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  return (features & bit_AVXVNNI) != 0;
}

// Linux lets a process use the tiles only once it has asked.
bool EnableAmx() {
  constexpr unsigned kAmxFeatures = 1U << 22 | 3U << 24;  // bf16, the tiles and bytes.
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return (features & kAmxFeatures) == kAmxFeatures &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

}  // namespace

std::vector<Isa> SupportedIsas() {
  std::vector<Isa> isas;
#if defined(__x86_64__)
  // These also check that the operating system saves the registers.
  __builtin_cpu_init();
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid(1, &unused, &unused, &features, &unused);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      (features & bit_F16C) != 0) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
      if (EnableAmx()) isas.push_back({"amx", &avx512::amx::kKernels});
      isas.push_back({"avx512", &avx512::kKernels});
    }
    if (HasAvxVnni()) isas.push_back({"avx_vnni", &avx2::vnni::kKernels});
    isas.push_back({"avx2", &avx2::kKernels});
  }
#elif defined(__aarch64__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) {
    if ((getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0) isas.push_back({"i8mm", &neon::i8mm::kKernels});
    isas.push_back({"neon", &neon::kKernels});
  }
#endif
  isas.push_back({"scalar", &scalar::kKernels});
  return isas;
}

std::string ProcessorName() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("model name")) {
      return std::string(absl::StripAsciiWhitespace(line.substr(line.find(':') + 1)));
    }
  }
  return "CPU";
}

std::int64_t MemoryBytes(bool with_swap) {
  struct sysinfo memory = {};
  sysinfo(&memory);
  return static_cast<std::int64_t>(memory.totalram + (with_swap ? memory.totalswap : 0)) *
         memory.mem_unit;
}

std::int64_t AvailableBytes(const std::string& root) {
  std::int64_t bytes = 1024 * NumberIn(root + "/proc/meminfo", "MemAvailable:")
                                  .value_or(MemoryBytes(/*with_swap=*/false) / 1024);
  for (const std::string& folder : ControlGroups(root, "memory")) {
    // Cached files give way, so only the rest counts as used.
    for (const auto& [limit_file, used_name] :
         {std::pair("/memory.max", "anon"), {"/memory.limit_in_bytes", "total_rss"}}) {
      const std::optional<std::int64_t> limit = NumberIn(folder + limit_file);
      if (!limit) continue;
      bytes = std::min(bytes, *limit - NumberIn(folder + "/memory.stat", used_name).value_or(0));
    }
  }
  return std::max<std::int64_t>(bytes, 0);
}

int UsableCores() {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : static_cast<int>(std::thread::hardware_concurrency());
  return std::max(1, std::min(cores, QuotaCores("").value_or(cores)));
}

std::optional<int> QuotaCores(const std::string& root) {
  std::optional<int> least;
  for (const std::string& folder : ControlGroups(root, "cpu")) {
    const std::optional<int> quota = ReadQuota(folder);
    if (quota && (!least || *quota < *least)) least = quota;
  }
  return least;
}

}  // namespace nybble::cpu
