"""From a table and options to a `Fit`, which estimates at coded rows."""
