/* The names of what a file defines when it is compiled for one instruction set. */
#ifndef UTILS_REDUCE_INSTRUCTION_SET_H
#define UTILS_REDUCE_INSTRUCTION_SET_H

#include "utils/reduce/reduce.h"

#if defined(REDUCE_FOR_AVX512)
#define REDUCE_SET reduce_set_avx512
#define REDUCE_COMPRESSED reduce_compressed_avx512
#define REDUCE_SET_NAME "AVX-512"
#elif defined(REDUCE_FOR_AVX2)
#define REDUCE_SET reduce_set_avx2
#define REDUCE_COMPRESSED reduce_compressed_avx2
#define REDUCE_SET_NAME "AVX2"
#else
#define REDUCE_SET reduce_set_baseline
#define REDUCE_COMPRESSED reduce_compressed_baseline
#if defined(__aarch64__)
#define REDUCE_SET_NAME "NEON"
#else
#define REDUCE_SET_NAME "portable"
#endif
#endif

extern const reduce_kernel_set_t REDUCE_SET;
reduce_kernel_t REDUCE_COMPRESSED;

#endif
