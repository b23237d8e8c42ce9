// A plug-in from some other build, whose factory must never be called.

#include "nybble/plugin.h"

const NybblePlugin* NybbleGetPlugin() {
  static constexpr NybblePlugin kPlugin = {"Nybble 0.0.0", nullptr};
  return &kPlugin;
}
