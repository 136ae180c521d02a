"""Readers of images, sound and music."""
