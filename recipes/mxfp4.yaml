# The method of int4 on MXFP4: 4-bit floats, with a power of two for every 32.
format_version: 1
scheme:
  bits: 4
  type: float
  group_size: 32
passes:
  - compensate
  - equalize:
      refine: true
  - clip
  - two_sided
