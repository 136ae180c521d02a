# @package _global_
defaults:
  - override /cell: deltanet
