version: 1
source:
  text_lines: {path: data/a.txt}
ops:
- truncate: {length: 5, field: tokens}
