"""DeepSeek-V4 as a model class for LMDeploy.

model.py has what LMDeploy calls, layers.py the sublayers, weights.py the loading and settings.py the limits.
"""
