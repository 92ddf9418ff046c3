# The method of int4 on the grid of llama.cpp's Q4_0, which holds it exactly.
format_version: 1
scheme:
  bits: 4
  symmetric: true
  group_size: 32
passes:
  - compensate
  - equalize:
      refine: true
  - clip:
      signed: true
  - two_sided
