# @package _global_
defaults:
  - override /cell: lstm
