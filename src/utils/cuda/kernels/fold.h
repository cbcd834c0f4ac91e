/* The reduction kernel, callable from C. */
#ifndef UTILS_CUDA_KERNELS_FOLD_H
#define UTILS_CUDA_KERNELS_FOLD_H

#include <cuda_runtime_api.h>

#include "tutti_team_lib.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The pointers travel as kernel arguments, which are limited to 4 KiB. */
enum { CUDA_FOLD_MOST_BUFFERS = 64 };

/* For inputs and finished results only, not partials. */
cudaError_t cuda_fold_launch(const tutti_fold_t *fold, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
