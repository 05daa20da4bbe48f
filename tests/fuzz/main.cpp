// libFuzzer's entry points. The variable BILLFISH_FUZZ names the reader.
#include <cstdint>
#include <cstdlib>
#include <map>
#include <stdexcept>

#include "readers.hpp"

namespace {

using billfish::testing::FuzzedReader;

constexpr unsigned kExamplePeriod = 500;

const FuzzedReader& reader() {
  static const FuzzedReader chosen = [] {
    using namespace billfish::testing;
    const std::map<std::string, FuzzedReader> readers{
        {"safetensors", kFuzzedSafetensors}, {"index", kFuzzedIndex}, {"config", kFuzzedConfig}};
    const char* name = std::getenv("BILLFISH_FUZZ");
    const auto found = readers.find(name != nullptr ? name : "");
    if (found == readers.end())
      throw std::invalid_argument("BILLFISH_FUZZ must be safetensors, index or config");
    return found->second;
  }();
  return chosen;
}

}  // namespace

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

// Now and then it starts again from a sound file, so that no corpus has to be kept.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  static const std::vector<std::string> examples = reader().examples();
  if (seed % kExamplePeriod != 0) return LLVMFuzzerMutate(data, size, most);
  return examples[seed / kExamplePeriod % examples.size()].copy(reinterpret_cast<char*>(data), most);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  reader().read({reinterpret_cast<const char*>(data), size});
  return 0;
}
