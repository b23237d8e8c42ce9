// Files are read with pread and never mapped, so that one that shrinks gives a status, not a
// signal. So does one that changes.

#ifndef NYBBLE_BASE_INPUT_FILE_H_
#define NYBBLE_BASE_INPUT_FILE_H_

#include <cstddef>
#include <cstdint>
#include <ctime>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace nybble {

// A regular file. Any number of threads may read at once, and failures name its path.
class InputFile {
 public:
  static absl::StatusOr<std::shared_ptr<InputFile>> Open(const std::string& path);

  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  const std::string& path() const { return path_; }
  std::int64_t size() const { return size_; }

  absl::Status Read(std::int64_t offset, std::span<std::byte> bytes) const;
  // Up to `length` bytes; fewer if the file ends first.
  absl::StatusOr<std::string> ReadText(std::int64_t offset, std::int64_t length) const;

  // From now on each read opens the file again, for models with more shards than a process may hold
  // open. No other thread may be reading.
  void CloseBetweenReads();

  // DataLoss that names the file.
  absl::Status Damaged(const std::string& cause) const;
  absl::Status CutShort(const std::string& what) const;

 private:
  explicit InputFile(std::string path) : path_(std::move(path)) {}

  absl::Status CheckUnchanged(int descriptor) const;

  std::string path_;
  std::string absolute_path_;  // Set once it is closed between reads.
  int descriptor_ = -1;
  std::int64_t size_ = 0;
  std::uint64_t inode_ = 0;
  std::timespec modified_ = {};
};

// Part of a file, or borrowed memory.
class ByteRange {
 public:
  ByteRange() = default;
  explicit ByteRange(std::span<const std::byte> memory)
      : memory_(memory.data()), size_(std::ssize(memory)) {}
  ByteRange(std::shared_ptr<const InputFile> file, std::int64_t offset, std::int64_t size)
      : file_(std::move(file)), offset_(offset), size_(size) {}

  std::int64_t offset() const { return offset_; }
  std::int64_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  // Null for part of a file.
  const std::byte* memory() const { return memory_; }

  // `bytes` lie within the range.
  absl::Status Read(std::int64_t offset, std::span<std::byte> bytes) const;

 private:
  const std::byte* memory_ = nullptr;
  std::shared_ptr<const InputFile> file_;
  std::int64_t offset_ = 0;
  std::int64_t size_ = 0;
};

}  // namespace nybble

#endif  // NYBBLE_BASE_INPUT_FILE_H_
