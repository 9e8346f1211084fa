"""The retail domain of tau-bench (Yao et al., 2024)."""
