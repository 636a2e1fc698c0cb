"""What results share: bandwidths, predictions, coefficient tables, tests, tables, plots."""
