#pragma once

#include "cuda/queue.hpp"
#include "layer/direct.hpp"

namespace billfish::cuda {

void run_direct(const Queue& queue, const direct::Gemm& job);
void run_direct(const Queue& queue, const direct::Prenorm& job);
void run_direct(const Queue& queue, const direct::Indexer& job);

}  // namespace billfish::cuda
