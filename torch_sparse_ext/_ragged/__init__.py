"""RaggedSparse."""
