#include "tools/cli/output.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "base/text.h"

namespace nybble::cli {
namespace {

std::size_t CountCharacters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

void PrintJson(const Json& json) {
  std::cout << json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) << '\n';
}

void PrintLine(std::string_view line) { std::cout << Printable(line) << '\n'; }

void Remark(std::string_view message) { std::cerr << "nybble: " << Printable(message) << '\n'; }

bool PrintText(std::string_view text) {
  while (!text.empty()) {
    const std::size_t end = std::min(text.find_first_of("\t\n"), text.size());
    std::cout << Printable(text.substr(0, end)) << text.substr(end, 1);
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return std::cout.flush().good();
}

void PrintTable(std::string_view alignment, const std::vector<std::vector<std::string>>& rows) {
  constexpr std::size_t kWidestColumn = 80;  // So that one long cell does not widen every line.
  std::vector<std::size_t> widths(alignment.size());
  for (const std::vector<std::string>& row : rows) {
    for (std::size_t i = 0; i < std::min(row.size(), widths.size()); ++i) {
      widths[i] = std::clamp(CountCharacters(Printable(row[i])), widths[i], kWidestColumn);
    }
  }
  for (const std::vector<std::string>& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < std::min(row.size(), widths.size()); ++i) {
      const std::string cell = Printable(row[i]);
      const std::string gap(widths[i] - std::min(widths[i], CountCharacters(cell)), ' ');
      line += alignment[i] == 'r' ? gap + cell : cell + gap;
      line += "  ";
    }
    line.erase(line.find_last_not_of(' ') + 1);
    std::cout << line << '\n';
  }
}

std::string HumanBytes(std::int64_t bytes) {
  if (bytes < 1024) return absl::StrFormat("%d B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double amount = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return absl::StrFormat("%.1f %s", amount, kUnits[unit]);
}

Progress::Progress() : on_terminal_(isatty(STDERR_FILENO) != 0) {}

void Progress::Show(std::int64_t done, std::int64_t total, std::string_view what) {
  if (!on_terminal_) return;
  const double share = total > 0 ? static_cast<double>(done) / static_cast<double>(total) : 0;
  std::cerr << absl::StrFormat("\r%3.0f%% %s\x1b[K", 100 * share, Printable(what, 68));
}

void Progress::Erase() {
  if (on_terminal_) std::cerr << "\r\x1b[K";
}

}  // namespace nybble::cli
