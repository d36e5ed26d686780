"""Intel's OpenVINO on the CPU."""
