"""What the public functions are built from: options, bandwidth choice, results and plots."""
