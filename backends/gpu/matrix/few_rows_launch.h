// One launch of a few-rows kernel, and the further work that it can take on.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_FEW_ROWS_LAUNCH_H_
#define NYBBLE_BACKENDS_GPU_MATRIX_FEW_ROWS_LAUNCH_H_

#include <optional>

#include "absl/status/status.h"
#include "backends/gpu/kernel_launcher.h"
#include "backends/gpu/matrix/plan.h"
#include "backends/gpu/matrix/tiles.h"

namespace nybble::gpu {

class FewRowsLaunch {
 public:
  // It borrows the chip. If the plan prepares x, the product is what that pass leaves.
  FewRowsLaunch(const Chip& chip, const TileKernel& kernel, const Plan& plan,
                const Product& product, bool is_dependent);

  // Each of these returns false, and changes nothing, if the kernel cannot do it. None changes a
  // result's bits.

  // Finds one token's experts from `route`'s inputs, and not from its outputs, which the product
  // has as its routing. Unless those inputs are settled it waits first, and stores the outputs too.
  bool RouteItself(const RouteArguments& route, bool is_settled);
  // After `RouteItself` with settled logits. Its x is the product's y, and its weights the route's.
  bool Combine(const CombineArguments& combine);
  // Computes another dense product of the same x at the same time.
  bool Join(const FewRowsLaunch& other);

  // Lets the next kernel start before this one has waited.
  void ReleaseEarly();

  absl::Status Run(KernelLauncher& launcher, void* stream) const;

 private:
  const Chip* chip_;
  TileKernel kernel_;
  Plan plan_;
  FewRowsArguments arguments_;
  std::optional<FewRowsArguments> joined_;
  Launch launch_;
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_FEW_ROWS_LAUNCH_H_
