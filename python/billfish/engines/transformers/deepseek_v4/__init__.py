"""DeepSeek-V4 on Billfish's operations.

The model keeps transformers' modules, so its state dicts, adapters and saved files keep their names. What is
replaced is the forward pass of DeepseekV4Model, which reads those modules' weights and calls the projections.

  runner.py    takes each call, or leaves it to transformers
  survey.py    what the modules allow, since a user may wrap, hook or move any of them
  batch.py     from a padded batch to chunks of real tokens
  layers.py    the arithmetic
  cache.py     the sequences' keys, entries and compressor states
  graphs.py    decode steps as CUDA graphs
"""

from .cache import Cache
from .runner import take_over

__all__ = ["Cache", "take_over"]
