#include "formats/table.hpp"

#include "core/error.hpp"

namespace billfish {

// What table.hpp's geometry assumes.
static_assert(std::ranges::all_of(kFormats, [](const FormatInfo& info) {
  return &info == &kFormats[info.id] && (info.k_multiple == 16 || info.k_multiple == 32) &&
         (info.variable_rows || info.block_rows == 1) &&
         (info.variable_k || info.block_k == info.k_multiple || info.block_k == kWholeRow);
}));

void refuse_unknown_format(billfish_format id) {
  fail(BILLFISH_INVALID_ARGUMENT, "the format is {}, but must be from 0 to {}", static_cast<int32_t>(id),
       kFormats.size() - 1);
}

void refuse_format(billfish_format id, const char* what_it_lacks) {
  fail(BILLFISH_UNSUPPORTED, "{} has no {}", format_info(id).title, what_it_lacks);
}

}  // namespace billfish
