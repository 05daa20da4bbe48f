// Runs the built program, as a user would.
#pragma once

#include "checkpoint/tiny_model.hpp"

namespace billfish::testing {

struct Outcome {
  int code = -1;
  std::string out;
  std::string err;

  // The values of `out` as JSON, by their dotted paths. Text keeps its quotes.
  [[nodiscard]] std::map<std::string, std::string> json() const;
};

class Program : public ::testing::Test {
 protected:
  void SetUp() override { model_.write_sharded(folder_); }

  // With a `script`, the shell runs that, and the command is its "$@".
  [[nodiscard]] Outcome billfish(std::vector<std::string> arguments, const std::string& script = "") const;

  Scratch scratch_;
  std::filesystem::path folder_ = scratch_ / "model";
  TinyModel model_ = TinyModel::deepseek();
};

::testing::AssertionResult ends_with_code(const Outcome& outcome, int code,
                                          std::initializer_list<std::string_view> message_parts = {});

}  // namespace billfish::testing
