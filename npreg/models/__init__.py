"""One public function and its results class per file."""
