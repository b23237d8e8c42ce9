#include "base/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <system_error>

#include "base/status.h"
#include "base/text.h"

namespace nybble {
namespace {

absl::Status SystemError(const std::string& path, int error) {
  const std::string cause = std::generic_category().message(error);
  if (error == EMFILE || error == ENFILE || error == ENOMEM) {
    return ResourceExhausted("%s: %s", Printable(path), cause);
  }
  if (error == EIO) return DataLoss("%s: %s", Printable(path), cause);
  std::error_code ignored;
  if (error == ENOENT && std::filesystem::is_symlink(path, ignored)) {
    return NotFound("%s: a link to a file that is missing; the download may not have finished",
                    Printable(path));
  }
  return NotFound("%s: %s", Printable(path, 4096), cause);
}

}  // namespace

absl::StatusOr<std::shared_ptr<InputFile>> InputFile::Open(const std::string& path) {
  if (path.find('\0') != std::string::npos) {
    return InvalidArgument("the path %s holds a zero byte", Quoted(path));
  }
  std::shared_ptr<InputFile> file(new InputFile(path));
  // Without O_NONBLOCK, a named pipe would wait for a writer.
  file->descriptor_ = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
  struct stat facts = {};
  if (file->descriptor_ < 0 || fstat(file->descriptor_, &facts) != 0) {
    return SystemError(path, errno);
  }
  if (!S_ISREG(facts.st_mode)) return InvalidArgument("%s: not a regular file", Printable(path));
  file->size_ = facts.st_size;
  file->inode_ = facts.st_ino;
  file->modified_ = facts.st_mtim;
  return file;
}

InputFile::~InputFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status InputFile::Read(std::int64_t offset, std::span<std::byte> bytes) const {
  std::shared_ptr<InputFile> reopened;
  if (descriptor_ < 0) {
    NYBBLE_ASSIGN_OR_RETURN(reopened, Open(absolute_path_));
    if (reopened->inode_ != inode_) return Damaged("it was replaced after it was opened");
  }
  const int descriptor = reopened ? reopened->descriptor_ : descriptor_;
  while (!bytes.empty()) {
    const ssize_t count = pread(descriptor, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return SystemError(path_, errno);
    if (count == 0) {
      NYBBLE_RETURN_IF_ERROR(CheckUnchanged(descriptor));
      return CutShort("what its size promises");
    }
    bytes = bytes.subspan(count);
    offset += count;
  }
  return CheckUnchanged(descriptor);
}

// A writer sets the time before it changes a byte, so this comes after the read.
absl::Status InputFile::CheckUnchanged(int descriptor) const {
  struct stat facts = {};
  if (fstat(descriptor, &facts) != 0) return SystemError(path_, errno);
  if (facts.st_size == size_ && facts.st_mtim.tv_sec == modified_.tv_sec &&
      facts.st_mtim.tv_nsec == modified_.tv_nsec) {
    return absl::OkStatus();
  }
  return Damaged(facts.st_size < size_
                     ? absl::StrFormat("it has shrunk from %d bytes since it was opened", size_)
                     : "it has changed since it was opened");
}

absl::StatusOr<std::string> InputFile::ReadText(std::int64_t offset, std::int64_t length) const {
  std::string text(std::clamp<std::int64_t>(size_ - offset, 0, length), '\0');
  NYBBLE_RETURN_IF_ERROR(Read(offset, std::as_writable_bytes(std::span(text))));
  return text;
}

void InputFile::CloseBetweenReads() {
  std::error_code error;
  absolute_path_ = std::filesystem::absolute(path_, error);
  if (!error) close(std::exchange(descriptor_, -1));
}

absl::Status InputFile::Damaged(const std::string& cause) const {
  return DataLoss("%s: %s", Printable(path_), cause);
}

absl::Status InputFile::CutShort(const std::string& what) const {
  return Damaged(absl::StrFormat(
      "truncated: the file ends at byte %d, before the end of %s; the download may not have "
      "finished",
      size_, what));
}

absl::Status ByteRange::Read(std::int64_t offset, std::span<std::byte> bytes) const {
  if (file_ != nullptr) return file_->Read(offset_ + offset, bytes);
  std::copy_n(memory_ + offset, bytes.size(), bytes.begin());
  return absl::OkStatus();
}

}  // namespace nybble
