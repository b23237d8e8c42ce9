#ifndef NYBBLE_OPS_PACK_MODEL_H_
#define NYBBLE_OPS_PACK_MODEL_H_

#include <vector>

#include "absl/status/statusor.h"
#include "nybble/load_model.h"
#include "nybble/sharding.h"

namespace nybble {

// `PackModel` for a part of each tensor. An empty `choose` takes them whole.
absl::StatusOr<std::vector<Weights>> PackShards(ComputeBackend& backend, const ModelFile& model,
                                                const LoadOptions& options,
                                                const ShardChooser& choose);

}  // namespace nybble

#endif  // NYBBLE_OPS_PACK_MODEL_H_
