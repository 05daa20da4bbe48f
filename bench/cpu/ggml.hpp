// An installed ggml, opened at run time, so that building Billfish needs neither its headers nor its
// libraries.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace billfish::bench {

class Ggml {
 public:
  // `folder` has libggml-base and libggml-cpu. They stay loaded.
  explicit Ggml(const std::filesystem::path& folder);

  // Calls the C function of this name. The arguments must have exactly its types; a handle is a void*.
  template <typename Result = void*, typename... Arguments>
  Result call(const char* name, Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Arguments...)>(find(name))(arguments...);
  }

  // The number of a tensor type, such as "f32".
  [[nodiscard]] int type(const std::string& name) const;
  // The kind of buffer that repacks the weights put into it, or null if this build has none.
  [[nodiscard]] void* repacking_buffers() const;

 private:
  [[nodiscard]] void* find(const char* name) const;

  std::vector<void*> libraries_;
};

}  // namespace billfish::bench
