# The method of int4 on NVFP4: 4-bit floats, with an FP8 scale for every 16.
format_version: 1
scheme:
  bits: 4
  type: float
  group_size: 16
passes:
  - compensate
  - equalize:
      refine: true
  - clip
  - two_sided
