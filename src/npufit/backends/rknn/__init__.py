"""Rockchip's rknn-toolkit2."""
