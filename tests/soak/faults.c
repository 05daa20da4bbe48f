/* Preloaded, this gives the library the fault that $SOAK_FAULT names, to show that the soak finds it. */
#define _GNU_SOURCE
#include <billfish/direct.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

static int has_fault(const char* name) {
  const char* fault = getenv("SOAK_FAULT");
  return fault != NULL && strcmp(fault, name) == 0;
}

billfish_status billfish_experts_prepare(billfish_layer* layer, int32_t first, int32_t count,
                                         const billfish_matrix* gate, const billfish_matrix* up,
                                         const billfish_matrix* down, const billfish_transfer* transfer) {
  if (has_fault("lost_update") && first > 0) return BILLFISH_OK;
  return REAL(billfish_experts_prepare)(layer, first, count, gate, up, down, transfer);
}

billfish_status billfish_experts_run(const billfish_layer* layer, const billfish_call* call,
                                     const billfish_routing* routing) {
  static _Atomic int calls;
  const billfish_status status = REAL(billfish_experts_run)(layer, call, routing);
  if (++calls != 10) return status;
  if (has_fault("flipped_bit")) *(char*)call->output ^= 1;
  if (has_fault("hang")) pause();
  return status;
}

billfish_status billfish_gemm(const billfish_gemm_call* call, const billfish_operand* input,
                              const billfish_operand* weights) {
  billfish_operand changed = *weights;
  if (has_fault("stale_group")) changed.scales_group_stride = 0;
  return REAL(billfish_gemm)(call, input, &changed);
}

billfish_status billfish_indexer_logits(const billfish_indexer_call* call) {
  billfish_indexer_call changed = *call;
  if (has_fault("stale_page") && call->table != NULL) changed.queries_per_row = 2;
  return REAL(billfish_indexer_logits)(&changed);
}

void billfish_layer_destroy(billfish_layer* layer) {
  enum { kLeakedBytes = 2 << 20 };
  static _Thread_local void* volatile leaked;
  leaked = has_fault("leak") ? malloc(kLeakedBytes) : NULL;
  if (leaked != NULL) memset(leaked, 1, kLeakedBytes);
  REAL(billfish_layer_destroy)(layer);
}
