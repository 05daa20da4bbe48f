"""DeepSeek-V4's attention on SM8x, where vLLM's needs FlashMLA, DeepGEMM and e4m3 in Triton."""
