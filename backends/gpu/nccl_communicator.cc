#include "backends/gpu/nccl_communicator.h"

#include <dlfcn.h>

#include <cstddef>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/status.h"

namespace nybble::gpu {
namespace {

// The values of NCCL's enums, which its ABI fixes.
enum Result : int {
  kSuccess = 0,
  kSystemError = 2,
  kInvalidArgument = 4,
  kInvalidUsage = 5,
  kRemoteError = 6,
  kInProgress = 7,
};
enum ValueType : int { kUint8 = 1, kFloat16 = 6, kFloat32 = 7, kBfloat16 = 9 };
constexpr int kSum = 0;

struct Library {
  std::shared_ptr<void> handle;
  const char* (*error_string)(int result) = nullptr;
  int (*async_error)(void* communicator, int* result) = nullptr;
  int (*count)(void* communicator, int* ranks) = nullptr;
  int (*user_rank)(void* communicator, int* rank) = nullptr;
  int (*device)(void* communicator, int* index) = nullptr;
  int (*all_reduce)(const void* from, void* to, std::size_t count, int type, int operation,
                    void* communicator, void* stream) = nullptr;
  int (*all_gather)(const void* from, void* to, std::size_t count, int type, void* communicator,
                    void* stream) = nullptr;

  absl::Status Check(int result, std::string_view doing) const {
    if (result == kSuccess) return absl::OkStatus();
    absl::StatusCode code = absl::StatusCode::kInternal;
    if (result == kSystemError || result == kRemoteError) code = absl::StatusCode::kUnavailable;
    if (result == kInvalidArgument) code = absl::StatusCode::kInvalidArgument;
    if (result == kInvalidUsage) code = absl::StatusCode::kFailedPrecondition;
    return {code, absl::StrFormat("NCCL, %s: %s", doing, error_string(result))};
  }
};

// Only the copy that made a communicator can use it, so this never loads another. The last resort
// is one that is linked into the program.
absl::StatusOr<Library> FindLoadedLibrary(const std::vector<std::string>& names) {
  void* handle = nullptr;
  for (const std::string& name : names) {
    if (handle == nullptr) handle = dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD);
  }
  if (handle == nullptr) handle = dlopen(nullptr, RTLD_NOW);
  Library library = {.handle = {handle, dlclose}};
  const auto find = [&]<typename Function>(const char* symbol, Function& function) {
    function = reinterpret_cast<Function>(dlsym(handle, symbol));
    if (function != nullptr) return absl::OkStatus();
    return Unavailable("the application has not loaded %s, or another library with %s",
                       absl::StrJoin(names, " or "), symbol);
  };
  NYBBLE_RETURN_IF_ERROR(find("ncclAllReduce", library.all_reduce));
  NYBBLE_RETURN_IF_ERROR(find("ncclAllGather", library.all_gather));
  NYBBLE_RETURN_IF_ERROR(find("ncclGetErrorString", library.error_string));
  NYBBLE_RETURN_IF_ERROR(find("ncclCommGetAsyncError", library.async_error));
  NYBBLE_RETURN_IF_ERROR(find("ncclCommCount", library.count));
  NYBBLE_RETURN_IF_ERROR(find("ncclCommUserRank", library.user_rank));
  NYBBLE_RETURN_IF_ERROR(find("ncclCommCuDevice", library.device));
  return library;
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(Vendor& vendor, Library library, void* communicator)
      : vendor_(vendor), library_(std::move(library)), communicator_(communicator) {}

  absl::Status Open() {
    constexpr std::string_view kDoing = "adopting a communicator";
    int device = 0;
    NYBBLE_RETURN_IF_ERROR(Finish(kInProgress, kDoing));
    NYBBLE_RETURN_IF_ERROR(library_.Check(library_.count(communicator_, &ranks_), kDoing));
    NYBBLE_RETURN_IF_ERROR(library_.Check(library_.user_rank(communicator_, &rank_), kDoing));
    NYBBLE_RETURN_IF_ERROR(library_.Check(library_.device(communicator_, &device), kDoing));
    const int own = vendor_.Describe().index;
    if (device == own) return absl::OkStatus();
    return InvalidArgument("the communicator is on device %d, but the backend on %d", device, own);
  }

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }

  absl::Status AllReduce(Stream& stream, const TensorView& from, const TensorView& to) override {
    const ValueType type = from.dtype == DType::kF32   ? kFloat32
                           : from.dtype == DType::kF16 ? kFloat16
                                                       : kBfloat16;
    return OnDevice(vendor_, [&] {
      return Finish(library_.all_reduce(from.data, to.data, from.rows * from.columns, type, kSum,
                                        communicator_, stream.native_handle()),
                    "queueing a sum");
    });
  }

  absl::Status AllGather(Stream& stream, const TensorView& from, const TensorView& to) override {
    const std::size_t bytes = from.rows * from.columns * SizeOf(from.dtype);
    return OnDevice(vendor_, [&] {
      return Finish(library_.all_gather(from.data, to.data, bytes, kUint8, communicator_,
                                        stream.native_handle()),
                    "queueing a gather");
    });
  }

  absl::Status Health() const override {
    const int result = State();
    return library_.Check(result == kInProgress ? kSuccess : result, "an earlier collective");
  }

 private:
  int State() const {
    int state = kSuccess;
    const int result = library_.async_error(communicator_, &state);
    return result == kSuccess ? state : result;
  }

  // A non-blocking communicator returns before its kernel is on the stream, where later work would
  // overtake it.
  absl::Status Finish(int result, std::string_view doing) const {
    while (result == kInProgress) {
      result = State();
      if (result == kInProgress) std::this_thread::yield();
    }
    return library_.Check(result, doing);
  }

  Vendor& vendor_;
  const Library library_;
  void* const communicator_;
  int rank_ = 0;
  int ranks_ = 0;
};

}  // namespace

bool NcclCollectives::IsOffered() const {
#ifdef NYBBLE_WITHOUT_NCCL
  return false;
#else
  return !vendor_.CollectiveLibraries().empty();
#endif
}

absl::StatusOr<std::unique_ptr<Transport>> NcclCollectives::Adopt(void* communicator) {
  NYBBLE_ASSIGN_OR_RETURN(Library library, FindLoadedLibrary(vendor_.CollectiveLibraries()));
  auto transport = std::make_unique<NcclTransport>(vendor_, std::move(library), communicator);
  NYBBLE_RETURN_IF_ERROR(OnDevice(vendor_, [&] { return transport->Open(); }));
  return transport;
}

}  // namespace nybble::gpu
