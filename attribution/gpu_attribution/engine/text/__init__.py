"""Works with raw text, and knows nothing of jobs: decoding, chunks, prefixes, timestamps, hostlists and masking."""
