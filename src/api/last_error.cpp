#include "api/last_error.hpp"

#include <new>
#include <string_view>

#include "layer/error.hpp"

namespace billfish::api {
namespace {

constexpr const char* kNoMemory = "out of host memory";

thread_local std::string message;
thread_local const char* current = "";

// Messages quote names from callers and files, and end up on terminals.
std::string plain_text(std::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<uint8_t>(text[i]);
    const auto next = static_cast<uint8_t>(i + 1 < text.size() ? text[i + 1] : 0);
    if (byte < 0x20 || byte == 0x7F) {
      plain += fmt::format("\\x{:02x}", byte);
    } else if (byte == 0xC2 && next >= 0x80 && next < 0xA0) {  // the C1 controls, in UTF-8
      plain += fmt::format("\\u{:04x}", next);
      ++i;
    } else {
      plain += text[i];
    }
  }
  return plain;
}

billfish_status record(billfish_status status, const char* text) noexcept {
  try {
    message = plain_text(text);
    current = message.c_str();
  } catch (const std::exception&) {
    current = kNoMemory;
  }
  return status;
}

}  // namespace

billfish_status record_exception() noexcept {
  try {
    throw;
  } catch (const Failure& failure) {
    return record(failure.status(), failure.what());
  } catch (const std::bad_alloc&) {
    current = kNoMemory;
    return BILLFISH_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    return record(BILLFISH_INTERNAL_ERROR, error.what());
  } catch (...) {
    return record(BILLFISH_INTERNAL_ERROR, "an exception of unknown type was thrown");
  }
}

const char* last_error() noexcept { return current; }

}  // namespace billfish::api
