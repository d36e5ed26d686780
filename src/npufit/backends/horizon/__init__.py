"""Horizon's and D-Robotics' hb_mapper."""
