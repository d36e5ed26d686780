"""Huawei's Ascend toolchain."""
