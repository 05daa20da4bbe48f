#include "ggml.hpp"

#include <dlfcn.h>

#include <stdexcept>
#include <string_view>

namespace billfish::bench {

Ggml::Ggml(const std::filesystem::path& folder) {
  for (const char* name : {"libggml-base.so", "libggml-cpu.so"}) {
    libraries_.push_back(dlopen((folder / name).c_str(), RTLD_NOW | RTLD_GLOBAL));
    if (libraries_.back() == nullptr) throw std::runtime_error(dlerror());
  }
}

void* Ggml::find(const char* name) const {
  for (void* library : libraries_) {
    if (void* function = dlsym(library, name)) return function;
  }
  throw std::runtime_error(std::string("this ggml has no function ") + name);
}

// The numbers are those of GGUF files, which never change. Each is checked against the library's name for it.
int Ggml::type(const std::string& name) const {
  for (const auto& [known, number] : {std::pair{"f32", 0}, {"i32", 26}, {"mxfp4", 39}, {"nvfp4", 40}}) {
    if (name != known) continue;
    const char* found = call<const char*>("ggml_type_name", number);
    if (found != nullptr && name == found) return number;
  }
  throw std::runtime_error("this ggml has no type " + name);
}

void* Ggml::repacking_buffers() const {
  void* registry = call("ggml_backend_cpu_reg");
  void* list = call("ggml_backend_reg_get_proc_address", registry, "ggml_backend_dev_get_extra_bufts");
  if (list == nullptr) return nullptr;
  void* device = call("ggml_backend_reg_dev_get", registry, size_t{0});
  for (void** kind = reinterpret_cast<void** (*)(void*)>(list)(device); *kind != nullptr; ++kind) {
    if (std::string_view(call<const char*>("ggml_backend_buft_name", *kind)) == "CPU_REPACK") return *kind;
  }
  return nullptr;
}

}  // namespace billfish::bench
