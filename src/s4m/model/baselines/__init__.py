"""The networks that the S4M paper compares itself with."""
