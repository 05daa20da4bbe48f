// A checkpoint's layer as the C ABI shows it, for callers that prepare weights into memory of their own.
#pragma once

#include "checkpoint/layers.hpp"

namespace billfish::api {

// Fills in the counts of ranks that are 0.
billfish_share checked_share(billfish_share share);

// The public struct, and all that it points to but the mapped files.
class Source : public billfish_source {
 public:
  explicit Source(checkpoint::MoeLayer layer);
  explicit Source(const checkpoint::LinearLayer& layer);
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;

 private:
  checkpoint::MoeLayer moe_;
  checkpoint::LinearLayer linear_;
  Router router_{};
  std::vector<Matrix> gates_;
  std::vector<Matrix> ups_;
  std::vector<Matrix> downs_;
};

}  // namespace billfish::api
