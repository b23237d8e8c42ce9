#ifndef NYBBLE_MODELS_TEXT_NORMALIZER_H_
#define NYBBLE_MODELS_TEXT_NORMALIZER_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "nybble/metadata.h"

namespace nybble::models {

struct NormalizerSteps {
  bool adds_first_space = false;
  bool adds_later_spaces = false;   // After a special token.
  bool spares_spaced_text = false;  // A stretch that starts with a space gets no other.
  bool composes = false;            // Text is brought to Unicode's form NFC.
};

// What is done to each stretch of text between special tokens, before it is encoded.
class Normalizer {
 public:
  explicit Normalizer(NormalizerSteps steps) : steps_(steps) {}
  // `adds_space` holds where the file does not say.
  static absl::StatusOr<Normalizer> Read(const Metadata& metadata, bool adds_space);

  // `is_first` unless a special token comes before it.
  absl::StatusOr<std::string> Normalize(std::string_view plain, bool is_first) const;

 private:
  NormalizerSteps steps_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_TEXT_NORMALIZER_H_
