// Text for people: results on standard output, and messages and progress on standard error.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace billfish::cli {

// Each prints one line, as plain text.
void print_line(std::string_view line);
void print_message(std::string_view line);

// "12.8 MiB"
std::string readable_bytes(int64_t bytes);

// Silent until the work has taken a while. Then it redraws one line on a terminal, and erases it at the end;
// elsewhere it prints a line every few seconds.
class Progress {
 public:
  explicit Progress(std::string_view label);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void update(int64_t done, int64_t total);

 private:
  std::string label_;
  bool terminal_;
  bool drawn_ = false;
  std::chrono::steady_clock::time_point next_;
};

}  // namespace billfish::cli
