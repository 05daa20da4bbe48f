// Published configs and weights, found through BILLFISH_TEST_DATA.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <vector>

namespace billfish::testing {

class RealDataTest : public ::testing::Test {
 protected:
  void SetUp() override {
    const char* folder = std::getenv("BILLFISH_TEST_DATA");
    if (folder == nullptr || *folder == '\0') GTEST_SKIP() << "BILLFISH_TEST_DATA is not set";
    folder_ = folder;
  }

  [[nodiscard]] std::filesystem::path data_path(const std::string& name) const { return folder_ / name; }

  template <typename T>
  [[nodiscard]] std::vector<T> read_data(const std::string& name) const {
    std::vector<T> contents(std::filesystem::file_size(data_path(name)) / sizeof(T));
    std::ifstream(data_path(name), std::ios::binary)
        .read(reinterpret_cast<char*>(contents.data()),
              static_cast<std::streamsize>(contents.size() * sizeof(T)));
    return contents;
  }

 private:
  std::filesystem::path folder_;
};

}  // namespace billfish::testing
