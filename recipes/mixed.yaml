# int4, with 8 bits at the sites where they help most.
format_version: 1
scheme:
  bits: 4
  symmetric: false
  group_size: auto
mean_bits: 4.5
passes:
  - compensate
  - equalize:
      refine: true
  - clip
  - two_sided
