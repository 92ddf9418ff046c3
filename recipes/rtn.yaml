# Plain rounding to 4 bits. It needs no data.
format_version: 1
scheme:
  bits: 4
  symmetric: false
  group_size: auto
passes:
  - rtn
