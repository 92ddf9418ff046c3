# The method of int4 on the grid of llama.cpp's Q4_K, which `export --format gguf` keeps exactly.
format_version: 1
scheme:
  bits: 4
  type: k-quant
embedding:
  bits: 4
  type: k-quant
head:
  bits: 6
  type: k-quant
passes:
  - compensate
  - equalize:
      refine: true
  - clip:
      signed: true
  - two_sided
