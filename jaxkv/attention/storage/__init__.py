"""The pool of K and V: what a page holds, in which order, and how blocks are moved."""
