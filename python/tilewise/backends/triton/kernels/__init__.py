"""Triton source. It knows tile lists and bits, and nothing of kinds of mask or of any maker's GPUs."""
