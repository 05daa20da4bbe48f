"""Times DeepGEMM's functions as Billfish provides them, beside an installed DeepGEMM."""
