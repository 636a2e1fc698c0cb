"""The trial is a command of its own, so pytest collects nothing here, not even doctests."""

collect_ignore_glob = ["*"]
