# @package _global_
defaults:
  - override /cell: deltanet

cell:
  negative_eigenvalues: true
