/* A libcuda.so.1 that only tells its version, which is all that the CUDA runtime asks of one so old. */
int cuDriverGetVersion(int* version) {
  *version = 11080;
  return 0;
}
