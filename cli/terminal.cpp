#include "terminal.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <system_error>

namespace billfish::cli {
namespace {

using namespace std::chrono_literals;

constexpr auto kQuietTime = 1s;
constexpr auto kTerminalPeriod = 100ms;
constexpr auto kLogPeriod = 5s;
constexpr const char* kEraseLine = "\r\x1b[K";

struct Character {
  char32_t code = 0;
  size_t bytes = 0;  // 0 if the text does not begin with UTF-8
};

Character first_character(std::string_view text) {
  constexpr std::array<char32_t, 5> kSmallest{0, 0, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<uint8_t>(text[0]);
  const size_t bytes = std::countl_one(lead);
  if (bytes == 0) return {lead, 1};
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return {};
  char32_t code = lead & (0x7FU >> bytes);
  for (const char next : text.substr(1, bytes - 1)) {
    if ((next & 0xC0) != 0x80) return {};
    code = code << 6 | (next & 0x3F);
  }
  if (code < kSmallest[bytes] || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) return {};
  return {code, bytes};
}

bool steers_terminal(char32_t code) {
  const bool control = code < 0x20 || (code >= 0x7F && code <= 0x9F);
  const bool direction_or_break = code == 0x061C || code == 0x200E || code == 0x200F ||
                                  (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
  return control || direction_or_break;
}

}  // namespace

std::string plain_text(std::string_view text) {
  std::string plain;
  while (!text.empty()) {
    const Character character = first_character(text);
    if (character.bytes == 0) {
      plain += fmt::format("\\x{:02x}", static_cast<uint8_t>(text[0]));
    } else if (steers_terminal(character.code)) {
      plain += fmt::format("\\u{:04x}", static_cast<uint32_t>(character.code));
    } else {
      plain += text.substr(0, character.bytes);
    }
    text.remove_prefix(std::max<size_t>(character.bytes, 1));
  }
  return plain;
}

void print_line(std::string_view line) {
  if (std::puts(plain_text(line).c_str()) < 0 || std::fflush(stdout) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write to standard output");
  }
}

void print_message(std::string_view line) { std::fputs((plain_text(line) + '\n').c_str(), stderr); }

std::string readable_bytes(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double size = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; size >= 1023.95; ++unit) size /= 1024;  // from there on it would print as 1024.0
  return fmt::format("{:.1f} {}", size, kUnits.at(unit));
}

Progress::Progress(std::string_view label)
    : label_(plain_text(label)),
      terminal_(isatty(STDERR_FILENO) != 0),
      next_(std::chrono::steady_clock::now() + kQuietTime) {}

Progress::~Progress() {
  if (drawn_) std::fputs(kEraseLine, stderr);
}

void Progress::update(int64_t done, int64_t total) {
  const auto now = std::chrono::steady_clock::now();
  if (now < next_) return;
  next_ = now + (terminal_ ? kTerminalPeriod : kLogPeriod);
  const std::string text = fmt::format("{}: {} of {}", label_, done, total);
  std::fputs((terminal_ ? kEraseLine + text : text + '\n').c_str(), stderr);
  drawn_ = terminal_;
}

}  // namespace billfish::cli
