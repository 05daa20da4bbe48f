/* Multiplies 32 ones by an MXFP4 row, on the CPU, and prints the result's bits. */
#include <billfish/billfish.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(billfish_status status) {
  if (status == BILLFISH_OK) return;
  fprintf(stderr, "%s\n", billfish_last_error());
  exit(1);
}

int main(void) {
  uint8_t values[16];
  const uint8_t scale = 128; /* 2 */
  uint16_t input[32];
  uint16_t output = 0;
  memset(values, 0x42, sizeof values);            /* 1, 2, 1, 2, ... */
  for (int i = 0; i < 32; ++i) input[i] = 0x3F80; /* 1 in bf16 */

  const billfish_linear_shape shape = {.struct_size = sizeof shape, .features = 1, .k = 32};
  const billfish_options options = {.struct_size = sizeof options, .device = {BILLFISH_CPU, 0}};
  const billfish_matrix weight = {.struct_size = sizeof weight,
                                  .features = 1,
                                  .k = 32,
                                  .values = values,
                                  .scales = &scale,
                                  .scales_dtype = BILLFISH_E8M0};
  billfish_layer* layer = NULL;
  check(billfish_linear_create(&shape, &options, &layer));
  check(billfish_linear_prepare(layer, &weight, NULL));

  billfish_call call = {.struct_size = sizeof call, .tokens = 1, .input = input, .output = &output};
  check(billfish_layer_workspace_bytes(layer, call.tokens, &call.workspace_bytes));
  char* memory = malloc(call.workspace_bytes + 255);
  if (memory == NULL) return 1;
  call.workspace = memory + (-(uintptr_t)memory & 255);
  check(billfish_linear_run(layer, &call));
  printf("%04X\n", (unsigned)output);
  free(memory);
  billfish_layer_destroy(layer);
  return 0;
}
