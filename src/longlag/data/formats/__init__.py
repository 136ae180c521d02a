"""Readers of images, sound, music and labelled series."""
