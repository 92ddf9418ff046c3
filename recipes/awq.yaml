# AWQ: a search for channel scales and clipping, then plain rounding.
format_version: 1
scheme:
  bits: 4
  symmetric: false
  group_size: auto
passes:
  - awq
  - rtn
