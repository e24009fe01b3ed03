"""Decoders refine what a signature matched by the codes in its line: an Xid, an error word, an exit status."""
