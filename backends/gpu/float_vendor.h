#ifndef NYBBLE_BACKENDS_GPU_FLOAT_VENDOR_H_
#define NYBBLE_BACKENDS_GPU_FLOAT_VENDOR_H_

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/gpu/float_plan.h"
#include "backends/gpu/float_tiles.h"
#include "backends/gpu/launches.h"
#include "backends/gpu/runtime_vendor.h"
#include "backends/gpu/tile_formats.h"
#include "base/status.h"

namespace nybble::gpu {

// A vendor with no kernels of its own: it compiles the shared ones, and its products are those of
// float_tiles.h.
template <typename Api>
class FloatVendor : public RuntimeVendor<Api> {
 public:
  std::vector<std::string> TunedKernelNames() const override {
    std::vector<std::string> names;
    names.reserve(kFloatTiles.size());
    for (const FloatTile& tile : kFloatTiles) names.emplace_back(tile.name);
    return names;
  }

  CommonKernels common_kernels() const override { return FloatCommonKernels(); }
  FormatKernels format_kernels(Format format) const override { return TableOf(format).portable; }
  AttentionKernels attention_kernels() const override { return FloatAttentionKernels(); }

  std::optional<ProductChoice> ChooseTunedKernel(const ProductRequest& request) const override {
    const std::optional<FloatPlan> plan = ChooseFloatPlan(request, this->multiprocessors());
    if (!plan) return std::nullopt;
    return ProductChoice{kFloatTiles[plan->tile].name};
  }

  absl::Status RunTunedKernel(const ProductRequest& request, std::span<std::byte> /*scratch*/,
                              void* stream) override {
    const std::optional<FloatPlan> plan = ChooseFloatPlan(request, this->multiprocessors());
    if (!plan) return Unimplemented("only the portable kernel can compute this product");
    const Kernel<Product> kernel = TableOf(request.product.weights.info.format).tiles[plan->tile];
    Product product = request.product;
    product.block_strips = plan->block_strips;
    product.reads_whole_inputs = product.HasWholeInputs() && product.input_order == nullptr;
    return LaunchLooping(*this, {kernel, product}, {.blocks = plan->blocks}, stream);
  }

 protected:
  static FloatTable TableOf(Format format) {
    FloatTable table = {};
    VisitFormat(format, [&]<Format kFormat>() { table = FloatTableFor<kFormat>(); });
    return table;
  }
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_FLOAT_VENDOR_H_
