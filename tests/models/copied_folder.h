#ifndef NYBBLE_TESTS_MODELS_COPIED_FOLDER_H_
#define NYBBLE_TESTS_MODELS_COPIED_FOLDER_H_

#include <gtest/gtest.h>

#include <filesystem>
#include <string>
#include <string_view>

#include "tests/formats/test_files.h"

namespace nybble::testing {

// A folder of fixtures that a test may change.
class CopiedFolder : public TempFolder {
 public:
  explicit CopiedFolder(const std::string& fixture) {
    std::filesystem::copy(Fixture(fixture), path());
  }

  // Replaces the first `before`, which must be there.
  void Edit(std::string_view file, std::string_view before, std::string_view after) const {
    std::string text = ReadFile(*this / file);
    const std::size_t at = text.find(before);
    ASSERT_NE(at, std::string::npos) << before;
    Write(file, text.replace(at, before.size(), after));
  }
  // Gives the outermost object more members, which replace those of the same names.
  void Set(std::string_view file, const std::string& members) const {
    std::string text = ReadFile(*this / file);
    Write(file, text.insert(text.rfind('}'), "," + members));
  }
};

}  // namespace nybble::testing

#endif  // NYBBLE_TESTS_MODELS_COPIED_FOLDER_H_
