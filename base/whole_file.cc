#include "base/whole_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <random>
#include <system_error>

#include "base/status.h"

namespace nybble {
namespace {

absl::Status Failure(std::string_view action, const std::string& path, int error) {
  return Unavailable("cannot %s %s: %s", action, path, std::generic_category().message(error));
}

// Closes `descriptor`, and returns an errno or zero.
int WriteAndClose(int descriptor, std::string_view contents) {
  if (descriptor < 0) return errno;
  int error = 0;
  while (error == 0 && !contents.empty()) {
    const ssize_t count = write(descriptor, contents.data(), contents.size());
    if (count >= 0) contents.remove_prefix(count);
    if (count < 0 && errno != EINTR) error = errno;
  }
  if (error == 0 && fsync(descriptor) != 0 && errno != EINVAL && errno != EROFS) error = errno;
  return close(descriptor) != 0 && error == 0 ? errno : error;
}

// While one exists, a signal that ends the process removes a file first.
class RemoveOnSignal {
 public:
  explicit RemoveOnSignal(const char* path) {
    doomed = path;
    for (std::size_t i = 0; i < kSignals.size(); ++i) {
      // With SIGXFSZ ignored, a write past the size limit fails like one to a full disk.
      earlier_[i] = std::signal(kSignals[i], kSignals[i] == SIGXFSZ ? SIG_IGN : Handle);
      if (earlier_[i] == SIG_IGN) std::signal(kSignals[i], SIG_IGN);
    }
  }
  RemoveOnSignal(const RemoveOnSignal&) = delete;
  RemoveOnSignal& operator=(const RemoveOnSignal&) = delete;
  ~RemoveOnSignal() {
    for (std::size_t i = 0; i < kSignals.size(); ++i) std::signal(kSignals[i], earlier_[i]);
  }

 private:
  static constexpr std::array kSignals = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGXFSZ};
  static inline std::atomic<const char*> doomed = nullptr;

  static void Handle(int signal) {
    unlink(doomed);
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }

  std::array<void (*)(int), kSignals.size()> earlier_ = {};
};

}  // namespace

absl::StatusOr<std::string> ReadWholeFile(const std::string& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return Failure("read", path, errno);
  std::string contents;
  std::array<char, 1 << 16> piece = {};
  ssize_t count = 0;
  while ((count = read(descriptor, piece.data(), piece.size())) > 0) {
    contents.append(piece.data(), count);
  }
  const int error = errno;
  close(descriptor);
  if (count < 0) return Failure("read", path, error);
  return contents;
}

absl::Status WriteWholeFile(const std::string& path, std::string_view contents) {
  struct stat earlier = {};
  const bool exists = stat(path.c_str(), &earlier) == 0;
  int error = 0;
  if (exists && !S_ISREG(earlier.st_mode)) {
    error = WriteAndClose(open(path.c_str(), O_WRONLY | O_CLOEXEC), contents);
  } else if (exists && access(path.c_str(), W_OK) != 0) {
    error = errno;
  } else {
    std::error_code unresolved;
    std::filesystem::path target = std::filesystem::canonical(path, unresolved);  // Keeps links.
    if (unresolved) target = path;
    const std::string partial =
        target.parent_path() / absl::StrFormat(".nybble-%d-%x", getpid(), std::random_device()());
    const RemoveOnSignal guard(partial.c_str());
    const int descriptor = open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor >= 0 && exists) fchmod(descriptor, earlier.st_mode & 0777);
    error = WriteAndClose(descriptor, contents);
    if (error == 0 && std::rename(partial.c_str(), target.c_str()) != 0) error = errno;
    if (error != 0 && descriptor >= 0) unlink(partial.c_str());
  }
  return error == 0 ? absl::OkStatus() : Failure("write", path, error);
}

}  // namespace nybble
