#include "integrations/ggml/plugin/buffers.h"

#include <cstring>
#include <map>
#include <memory>
#include <span>

#include "base/status.h"

namespace nybble::ggml {
namespace {

struct BufferContents {
  Buffer memory;
  std::map<const void*, StoredTensor> tensors;  // By address.
};

BufferTypes& TypesOf(ggml_backend_buffer_type_t type) {
  return *static_cast<BufferTypes*>(type->context);
}

BufferContents& ContentsOf(ggml_backend_buffer_t buffer) {
  return *static_cast<BufferContents*>(buffer->context);
}

// The memory that a tensor needs if it could be weights.
std::optional<std::int64_t> StoredBytes(const ComputeBackend& backend, const ggml_tensor& tensor) {
  if (tensor.op != GGML_OP_NONE || tensor.view_src != nullptr) return std::nullopt;
  const std::optional<Tensor> described = Describe(tensor);
  if (!described ||
      *described != Tensor::Dense(tensor.data, described->format, described->counts)) {
    return std::nullopt;
  }
  const absl::StatusOr<std::int64_t> bytes = StoredTensor::BytesFor(backend, *described);
  return bytes.ok() ? std::optional(*bytes) : std::nullopt;
}

ggml_status InitTensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor) {
  BufferTypes& types = TypesOf(buffer->buft);
  if (buffer->buft != &types.packed || tensor->view_src != nullptr) return GGML_STATUS_SUCCESS;
  const absl::Status status = CatchOutOfMemory([&] {
    auto& tensors = ContentsOf(buffer).tensors;
    tensors.erase(tensor->data);
    if (StoredBytes(types.backend, *tensor)) {
      tensors.try_emplace(tensor->data, types.backend, *Describe(*tensor));
    }
    return absl::OkStatus();
  });
  return Report(status) ? GGML_STATUS_SUCCESS : GGML_STATUS_ALLOC_FAILED;
}

// ggml has no way to hear of a failure here, so the tensor keeps it for the next product.
void SetTensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor, const void* data,
               std::size_t offset, std::size_t size) {
  std::byte* at = static_cast<std::byte*>(tensor->data) + offset;
  if (StoredTensor* stored = StorageOf(*tensor)) {
    Report(WithContext(tensor->name,
                       stored->Write(at, {static_cast<const std::byte*>(data), size},
                                     buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS)));
  } else {
    std::memcpy(at, data, size);
  }
}

void GetTensor(ggml_backend_buffer_t /*buffer*/, const ggml_tensor* tensor, void* data,
               std::size_t offset, std::size_t size) {
  const std::byte* at = static_cast<const std::byte*>(tensor->data) + offset;
  StoredTensor* stored = StorageOf(*tensor);
  if (stored == nullptr) {
    std::memcpy(data, at, size);
  } else if (!Report(WithContext(tensor->name,
                                 stored->Read(at, {static_cast<std::byte*>(data), size})))) {
    std::memset(data, 0xFF, size);  // NaN as a float or a scale, so that it is not taken for data.
  }
}

// llama.cpp clears the caches that its graphs write, and never its weights. So from here on the
// buffer is plain memory, which ggml's own operations can use.
void Clear(ggml_backend_buffer_t buffer, std::uint8_t value) {
  BufferContents& contents = ContentsOf(buffer);
  contents.tensors.clear();
  buffer->buft = &TypesOf(buffer->buft).plain;
  std::memset(contents.memory.data(), value, contents.memory.size());
}

void FreeBuffer(ggml_backend_buffer_t buffer) { delete &ContentsOf(buffer); }

ggml_backend_buffer_t AllocateBuffer(ggml_backend_buffer_type_t type, std::size_t size) {
  static constexpr ggml_backend_buffer_i kInterface = {
      .free_buffer = FreeBuffer,
      .get_base = [](ggml_backend_buffer_t buffer) -> void* {
        return ContentsOf(buffer).memory.data();
      },
      .init_tensor = InitTensor,
      .set_tensor = SetTensor,
      .get_tensor = GetTensor,
      .clear = Clear,
  };
  absl::StatusOr<Buffer> memory = TypesOf(type).backend.Allocate(static_cast<std::int64_t>(size));
  if (!Report(memory.status())) return nullptr;
  return ggml_backend_buffer_init(type, kInterface, new BufferContents{*std::move(memory)}, size);
}

std::size_t Alignment(ggml_backend_buffer_type_t /*type*/) { return Buffer::kAlignment; }

constexpr ggml_backend_buffer_type_i kPlainInterface = {
    .get_name = [](ggml_backend_buffer_type_t) { return "Nybble"; },
    .alloc_buffer = AllocateBuffer,
    .alloc_buffer_n =
        [](ggml_backend_buffer_type_t type, ggml_tensor** tensors, int count) {
          return ggml_backend_buft_alloc_buffer_n(&TypesOf(type).packed, tensors, count);
        },
    .get_alignment = Alignment,
    .get_alloc_size_n =
        [](ggml_backend_buffer_type_t type, ggml_tensor** tensors, int count) {
          return ggml_backend_buft_get_alloc_size_n(&TypesOf(type).packed, tensors, count);
        },
    .is_host = [](ggml_backend_buffer_type_t) { return true; },
};

constexpr ggml_backend_buffer_type_i kPackedInterface = {
    .get_name = [](ggml_backend_buffer_type_t) { return "Nybble_Packed"; },
    .alloc_buffer = AllocateBuffer,
    .get_alignment = Alignment,
    .get_alloc_size = [](ggml_backend_buffer_type_t type, const ggml_tensor* tensor) -> size_t {
      return StoredBytes(TypesOf(type).backend, *tensor).value_or(ggml_nbytes(tensor));
    },
};

}  // namespace

BufferTypes::BufferTypes(ComputeBackend& backend, ggml_backend_device& device)
    : backend(backend),
      plain{.iface = kPlainInterface, .device = &device, .context = this},
      packed{.iface = kPackedInterface, .device = &device, .context = this} {}

StoredTensor* StorageOf(const ggml_tensor& tensor) {
  const ggml_tensor& owner = *OwnerOf(&tensor);
  if (owner.buffer == nullptr || owner.buffer->iface.free_buffer != FreeBuffer) return nullptr;
  auto& tensors = ContentsOf(owner.buffer).tensors;
  const auto found = tensors.find(owner.data);
  return found != tensors.end() ? &found->second : nullptr;
}

}  // namespace nybble::ggml
