#pragma once

#include "layer/direct.hpp"

namespace billfish::cpu {

void run_direct(const direct::Gemm& job);
void run_direct(const direct::Prenorm& job);
void run_direct(const direct::Indexer& job);

}  // namespace billfish::cpu
