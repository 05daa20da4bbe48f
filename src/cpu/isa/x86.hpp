// The instructions of x86, and whether this machine has them. Tests put a model in this file's place.
#pragma once

// GCC 12 takes the deliberately undefined operands in its own header for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/isa/target.hpp"

#define BILLFISH_IN_REGISTER(vector) asm("" : "+v"(vector))

namespace billfish::cpu {

// As Kernel::missing.
const char* missing_for_avx2();
const char* missing_for_avx512();
const char* missing_for_avx512_bf16();
// Also asks Linux to let the process use tiles.
const char* missing_for_amx();

}  // namespace billfish::cpu
