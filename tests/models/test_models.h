// Small vocabularies and models, which tests change at will and then write as GGUF.

#ifndef NYBBLE_TESTS_MODELS_TEST_MODELS_H_
#define NYBBLE_TESTS_MODELS_TEST_MODELS_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "nybble/format.h"
#include "nybble/metadata.h"

namespace nybble::testing {

using Texts = std::vector<std::string>;
using Integers = std::vector<std::int64_t>;
using Reals = std::vector<double>;

struct TestModel {
  struct Tensor {
    std::vector<std::uint64_t> extents = {};  // Fastest first.
    std::vector<float> values = {};
    Format format = Format::kF32;  // Or F16.
  };

  // The values depend on the name alone.
  void AddRandom(const std::string& name, const std::vector<std::uint64_t>& extents,
                 float magnitude, float mean = 0);
  // `key` lacks the architecture's name.
  void Set(const std::string& key, const MetadataValue& value);
  std::string Gguf() const;

  Metadata::Entries keys = {};
  std::map<std::string, Tensor> tensors = {};
};

// <unk>, <s> and </s>; the 256 bytes; and from 259 on "▁", "a", "b", "ab", "ba", "▁ab", "aa", the
// user-defined "<u>" and "<u>>", and the control token "<|im_end|>".
TestModel SentencePieceVocabulary();
// "a", "b", "c", "Ġ", "ab", "bc", "Ġa", "abc" (which no merge makes), "Ã", "©", and the control
// token "<|endoftext|>".
TestModel BytePairVocabulary(const std::string& splitting_rule);

// Two layers of width 32, with four query heads, two key heads and the first vocabulary above.
TestModel RandomModel(const std::string& architecture);
// Its layers add nothing, and it follows each of these tokens with the next.
TestModel RecitingModel(const std::vector<int>& tokens);
// One of each architecture, and others with each feature that a file may have.
std::map<std::string, TestModel> ModelVariants();

}  // namespace nybble::testing

#endif  // NYBBLE_TESTS_MODELS_TEST_MODELS_H_
