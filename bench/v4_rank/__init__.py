"""Times one tensor-parallel rank of DeepSeek-V4 in LMDeploy, on one GPU."""
