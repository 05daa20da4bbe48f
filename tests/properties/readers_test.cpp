// A little of what scripts/fuzz does at length.
#include "fuzz/readers.hpp"

#include <gtest/gtest.h>

#include "properties/property.hpp"

namespace billfish::testing {
namespace {

void expect_sound(const FuzzedReader& reader) {
  const std::vector<std::string> examples = reader.examples();
  for (const std::string& example : examples) EXPECT_TRUE(reader.read(example)) << example;
  check_property([&] {
    std::string bytes = examples[draw("example", 0, std::ssize(examples) - 1)];
    const int64_t at = draw("position", 1, std::ssize(bytes) - 1);
    const int64_t count = draw_one("bytes replaced", {0, 1, 2, 9, INT32_MAX});
    bytes.replace(
        at, count,
        draw_one("text", {"", "0", "1", "-", "99999999999999999999", "\"", "[", "/../", "\\u0000"}));
    reader.read(bytes);  // throws at a fault
  });
}

TEST(ReadersProperty, AChangedHeaderIsReadOrRefusedByName) { expect_sound(kFuzzedSafetensors); }
TEST(ReadersProperty, AChangedIndexIsReadOrRefusedByName) { expect_sound(kFuzzedIndex); }
TEST(ReadersProperty, AChangedConfigIsReadOrRefusedByName) { expect_sound(kFuzzedConfig); }

}  // namespace
}  // namespace billfish::testing
