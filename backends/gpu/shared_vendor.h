#ifndef NYBBLE_BACKENDS_GPU_SHARED_VENDOR_H_
#define NYBBLE_BACKENDS_GPU_SHARED_VENDOR_H_

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/gpu/float_plan.h"
#include "backends/gpu/float_tiles.h"
#include "backends/gpu/launches.h"
#include "backends/gpu/matrix/matrix_products.h"
#include "backends/gpu/runtime_vendor.h"
#include "backends/gpu/tile_formats.h"
#include "base/status.h"

namespace nybble::gpu {

// A vendor with no kernels of its own. Its products are the matrix kernels where the chip can run
// them, and otherwise those of float_tiles.h.
template <typename Api>
class SharedVendor : public RuntimeVendor<Api> {
 public:
  int multiprocessors() const override { return multiprocessors_; }

  std::vector<std::string> TunedKernelNames() const override {
    std::vector<std::string> names = matrices_->KernelNames();
    for (const FloatTile& tile : kFloatTiles) names.emplace_back(tile.name);
    std::erase_if(names, [&](const std::string& name) { return this->IsWithdrawn(name); });
    return names;
  }

  CommonKernels common_kernels() const override { return FloatCommonKernels(); }
  RecurrentKernels recurrent_kernels() const override { return RecurrentTable(); }
  FormatKernels format_kernels(Format format) const override { return TableOf(format).portable; }
  AttentionKernels attention_kernels() const override {
    AttentionKernels kernels = matrices_->attention_kernels();
    if (this->IsWithdrawn(kMatrixAttention)) kernels.tensor = {};
    return kernels;
  }

  std::optional<ProductChoice> ChooseTunedKernel(const ProductRequest& request) const override {
    if (const std::optional<ProductChoice> choice = ChooseMatrixKernel(request)) return choice;
    // Two matrix products and a pass that gates them beat one product in f32.
    ProductRequest ungated = request;
    ungated.product.gate = {};
    if (request.product.IsGated() && ChooseMatrixKernel(ungated)) return std::nullopt;
    const std::optional<FloatPlan> plan = ChooseFloatPlan(request, multiprocessors_);
    if (!plan || this->IsWithdrawn(kFloatTiles[plan->tile].name)) return std::nullopt;
    return ProductChoice{kFloatTiles[plan->tile].name};
  }

  absl::Status RunTunedKernel(const ProductRequest& request, std::span<std::byte> scratch,
                              void* stream) override {
    if (ChooseMatrixKernel(request)) return matrices_->Run(request, scratch, *this, stream);
    const std::optional<FloatPlan> plan = ChooseFloatPlan(request, multiprocessors_);
    if (!plan) return Unimplemented("only the portable kernel can compute this product");
    const Kernel<Product> kernel = TableOf(request.product.weights.info.format).tiles[plan->tile];
    Product product = request.product;
    product.block_strips = plan->block_strips;
    product.reads_whole_inputs = product.HasWholeInputs() && product.input_order == nullptr;
    return LaunchLooping(*this, {kernel, product}, {.blocks = plan->blocks}, stream);
  }

  const MatrixProducts* matrix_products() const override { return matrices_.get(); }

 protected:
  // It comes before all else.
  void UseChip(const Chip& chip, const MatrixKernels& kernels) {
    multiprocessors_ = chip.multiprocessors;
    matrices_ = std::make_unique<MatrixProducts>(chip, kernels);
  }

 private:
  static FloatTable TableOf(Format format) {
    FloatTable table = {};
    VisitFormat(format, [&]<Format kFormat>() { table = FloatTableFor<kFormat>(); });
    return table;
  }

  std::optional<ProductChoice> ChooseMatrixKernel(const ProductRequest& request) const {
    // These two give the same bits, which no other kernel does.
    if (request.batch_invariant &&
        (this->IsWithdrawn("in-order") || this->IsWithdrawn("many-rows")))
      return std::nullopt;
    const std::optional<ProductChoice> choice = matrices_->Choose(request);
    return choice && this->IsWithdrawn(choice->kernel) ? std::nullopt : choice;
  }

  int multiprocessors_ = 0;
  std::unique_ptr<const MatrixProducts> matrices_;
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_SHARED_VENDOR_H_
