#ifndef NYBBLE_MODELS_ENGINE_STEP_INPUTS_H_
#define NYBBLE_MODELS_ENGINE_STEP_INPUTS_H_

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "models/blocks/pass.h"
#include "models/checkpoints/config.h"
#include "models/engine/staging.h"
#include "models/engine/step_shape.h"

namespace nybble::models {

// A batch's tokens, positions and page tables, which go to the device in one copy. For one shape
// they always lie in the same place there, as a graph needs.
class StepInputs {
 public:
  struct Features {
    bool has_window_pages = false;
    bool has_states = false;
    std::optional<QueryTemperature> temperature = {};
  };

  // The options have their context filled in.
  absl::Status Allocate(ComputeBackend& backend, const EngineOptions& options,
                        const Features& features);

  // Lays a batch out on the host. The last one may still be on its way, but none before that.
  Pass Stage(const StepShape& shape, std::span<const Chunk> chunks);
  absl::Status Send(Stream& stream) const { return words_.Send(stream); }
  // The last pass, with its views on the host.
  Pass OnHost(Pass pass) const;

 private:
  std::array<StateRun, 2> StageStates(const StepShape& shape, std::span<const Chunk> chunks);
  void NoteWanted(std::int64_t first, std::int64_t count);

  Features features_;
  std::int64_t context_ = 0;
  Staging words_;
  std::vector<RowRun> wanted_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_STEP_INPUTS_H_
