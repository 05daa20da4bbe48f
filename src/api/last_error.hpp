// The boundary of the C ABI: no exception crosses it.
#pragma once

#include <billfish/billfish.h>

namespace billfish::api {

// Call it in a catch block. Keeps the exception's message for last_error(), with control characters escaped.
billfish_status record_exception() noexcept;
const char* last_error() noexcept;

template <typename Body>
billfish_status guarded(const Body& body) noexcept {
  try {
    body();
    return BILLFISH_OK;
  } catch (...) {
    return record_exception();
  }
}

}  // namespace billfish::api
