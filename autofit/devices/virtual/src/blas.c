/* cuBLAS: handles and answers only. torch allocates the workspaces itself. */
#include "runtime.h"

#include <string.h>

/* sizeof(cublasLtMatmulHeuristicResult_t) */
#define HEURISTIC_BYTES 96

/* torch keeps a workspace for each handle, so no two may be equal. */
static int new_handle(intptr_t *handle) {
  static intptr_t count;
  *handle = __sync_add_and_fetch(&count, 1);
  return SUCCESS;
}

int cublasCreate_v2(intptr_t *handle) { return new_handle(handle); }
int cublasLtCreate(intptr_t *handle) { return new_handle(handle); }
int cublasLtMatmulDescCreate(intptr_t *handle) { return new_handle(handle); }
int cublasLtMatrixLayoutCreate(intptr_t *handle) { return new_handle(handle); }
int cublasLtMatmulPreferenceCreate(intptr_t *handle) { return new_handle(handle); }
int cublasGetMathMode(void *handle, int *mode) { return ANSWER(mode, 0); }
int cublasGetPointerMode_v2(void *handle, int *mode) { return ANSWER(mode, 0); }

/* CUDA writes 13.1 as 13010, and cuBLAS as 130100. */
size_t cublasLtGetVersion(void) { return CUDA_VERSION * 10; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *count) {
  memset(results, 0, HEURISTIC_BYTES);
  *count = 1;
  return SUCCESS;
}
