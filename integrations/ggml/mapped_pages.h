#ifndef NYBBLE_INTEGRATIONS_GGML_MAPPED_PAGES_H_
#define NYBBLE_INTEGRATIONS_GGML_MAPPED_PAGES_H_

#include <cstddef>
#include <span>

namespace nybble::ggml {

// If `bytes` lie in a shared, read-only mapping of a file, takes their whole pages out of the
// process's resident memory. They read the same afterwards. Any other memory is left alone.
void ReleaseMappedPages(std::span<const std::byte> bytes);

}  // namespace nybble::ggml

#endif  // NYBBLE_INTEGRATIONS_GGML_MAPPED_PAGES_H_
