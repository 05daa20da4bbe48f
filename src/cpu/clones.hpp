#pragma once

// A copy for each vector width, chosen when the library loads. Only code inlined into it gets that width.
#if !defined(__x86_64__)
#define BILLFISH_FOR_EACH_WIDTH
#elif defined(__clang__)
#define BILLFISH_FOR_EACH_WIDTH __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define BILLFISH_FOR_EACH_WIDTH __attribute__((target_clones("avx512f", "avx2", "default"), flatten))
#endif
