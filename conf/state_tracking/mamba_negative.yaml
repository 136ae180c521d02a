# @package _global_
defaults:
  - override /cell: mamba

cell:
  negative_eigenvalues: true
