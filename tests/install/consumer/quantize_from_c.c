/* Quantises one block to FP8, then requantises it in place. */
#include <billfish/quantize.h>
#include <stdio.h>

int main(void) {
  const uint16_t weights[16] = {0x43A8}; /* 336 in bf16 */
  uint8_t codes[16];
  float scale = 0;
  const billfish_stack stack = {.struct_size = sizeof stack,
                                .device = {BILLFISH_CPU, 0},
                                .rows = 1,
                                .k = 16,
                                .encoding = {BILLFISH_FP8_BLOCK, 128, 128}};
  const billfish_unquantized from = {.struct_size = sizeof from, .values = weights, .dtype = BILLFISH_BF16};
  const billfish_quantized to = {
      .struct_size = sizeof to, .values = codes, .scales = &scale, .scales_dtype = BILLFISH_F32};

  if (billfish_quantize(&stack, &from, &to) != BILLFISH_OK) return 1;
  printf("%02X %g, ", codes[0], scale);
  if (billfish_requantize(&stack, &to, &to, NULL, NULL, 0) != BILLFISH_OK) return 1;
  printf("then %02X %g\n", codes[0], scale);
  return 0;
}
