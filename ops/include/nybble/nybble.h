// All of Nybble but the test kit, which is in <nybble/testing/...>.

#ifndef NYBBLE_NYBBLE_H_
#define NYBBLE_NYBBLE_H_

// IWYU pragma: begin_exports
#include "nybble/activation.h"
#include "nybble/backend_factory.h"
#include "nybble/buffer.h"
#include "nybble/communicator.h"
#include "nybble/compute_backend.h"
#include "nybble/device.h"
#include "nybble/dtype.h"
#include "nybble/extensions.h"
#include "nybble/format.h"
#include "nybble/grouped_weights.h"
#include "nybble/layers.h"
#include "nybble/load_model.h"
#include "nybble/metadata.h"
#include "nybble/model_file.h"
#include "nybble/operation.h"
#include "nybble/operations.h"
#include "nybble/parallel.h"
#include "nybble/quantize.h"
#include "nybble/registry.h"
#include "nybble/sharding.h"
#include "nybble/stream.h"
#include "nybble/tensor_view.h"
#include "nybble/weights.h"
#include "nybble/weights_source.h"
// IWYU pragma: end_exports

#endif  // NYBBLE_NYBBLE_H_
