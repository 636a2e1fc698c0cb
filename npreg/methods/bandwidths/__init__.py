"""How each variable is smoothed, and the one search and the rules that choose its bandwidth."""
