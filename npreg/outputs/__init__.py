"""What users are handed: bandwidths, predictions, margins, tests and summary tables."""
