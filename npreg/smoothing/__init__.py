"""The linear smoothers: local polynomials, ratios of kernel means, and the penalised ridge."""
