#include <nybble/plugin.h>

#include "minimal_backend.h"

NYBBLE_PLUGIN(example::MinimalBackend)
